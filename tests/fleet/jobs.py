"""The variables that launchers give the processes of a job, on loopback."""

import contextlib
import os
import random
import socket
from unittest import mock

from spola.fleet import job


def free_ports(count):
    """Below the kernel's own range, from which any other socket could take one before a test binds it."""
    ports = []
    for port in random.Random().sample(range(20_000, 32_000), 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def server_variables(rank, workers, ports):
    """Ranks count the workers first."""
    own = {"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": rank}
    if rank >= workers:
        own = {"TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.0.1", "PADDLE_PORT": ports[rank - workers]}
    endpoints = ",".join(f"127.0.0.1:{port}" for port in ports)
    return {"PADDLE_PSERVERS_IP_PORT_LIST": endpoints, "PADDLE_TRAINERS_NUM": workers, **own}


@contextlib.contextmanager
def launched(variables):
    """Only these of the launchers' variables are set, and the process leaves its job afterwards."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("RANK", "WORLD_SIZE", "SLURM_", "MASTER_"))}
    with mock.patch.dict(os.environ, kept | {name: str(value) for name, value in variables.items()}, clear=True):
        try:
            yield
        finally:
            job.leave()
