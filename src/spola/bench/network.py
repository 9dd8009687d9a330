"""Puts two ranks on hosts of their own: network namespaces, joined by a link of a given rate that reaches nothing else.

The namespaces have no names, so they end with their processes.
"""

import ctypes
import os
import shutil
import subprocess
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from spola.group.team import team_of

_WIRE = "wire"
_CLONE_NEWNET = 0x40000000
_BURST_SECONDS, _LEAST_BURST = 1e-3, 72 << 10  # The bucket must hold the 64 KiB that TCP hands over at once.


def become_hosts(gigabits: float, backend: str) -> None:
    """Collective over two local ranks. Their default group, which is of `backend`, is made anew over the link."""
    team = team_of()
    with team.together():
        if missing := [tool for tool in ("ip", "tc") if not shutil.which(tool)]:
            raise ValueError(f"Making the link needs `{missing[0]}`, from the package iproute2.")
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise ValueError(
                f"This process may not make a network namespace ({os.strerror(ctypes.get_errno())}). Run the benchmark "
                "as root, or under `unshare -rn`."
            )
    processes = team.gather(os.getpid())
    with team.together():
        if team.rank == 0:
            _run(f"ip link add {_WIRE} type veth peer name {_WIRE} netns {processes[1]}")
    with team.together():
        _run(f"ip address add 192.0.2.{team.rank + 1}/30 dev {_WIRE}")
        _run(f"ip link set {_WIRE} up")
        _run("ip link set lo up")
        burst = max(_LEAST_BURST, round(gigabits * 1e9 / 8 * _BURST_SECONDS))
        _run(f"tc qdisc add dev {_WIRE} root tbf rate {gigabits * 1e9:.0f}bit burst {burst} latency 50ms")
    assert team.store is not None
    store, timeout = dist.PrefixStore("hosts", team.store), timedelta(seconds=team.timeout())
    dist.destroy_process_group()
    os.environ.update(SPOLA_HOST_ID=str(team.rank), GLOO_SOCKET_IFNAME=_WIRE)
    dist.init_process_group(backend, store=store, rank=team.rank, world_size=team.size, timeout=timeout)


def bytes_sent() -> int:
    """By this host so far, or 0 if it has no such link."""
    lines = (line.split(":") for line in Path("/proc/thread-self/net/dev").read_text().splitlines())
    return next((int(figures[0].split()[8]) for name, *figures in lines if name.strip() == _WIRE), 0)


def _run(command: str) -> None:
    if (done := subprocess.run(command.split(), capture_output=True, text=True, check=False)).returncode:
        raise ValueError(f"The link cannot be made: `{command}` says {done.stderr.strip()}")
