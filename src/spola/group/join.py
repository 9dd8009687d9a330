"""Joins a job: for the commands and for Fleet alike."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from spola.group.launchers import Place, Role, address
from spola.group.rendezvous import fresh_store

ON_CPUS, ON_GPUS = "spola", "cpu:gloo,cuda:nccl"
"""Backends. Beside GPUs the group still takes CPU tensors, so small bookkeeping can stay on the host."""


def meet(place: Place, timeout: timedelta = dist.default_pg_timeout) -> dist.Store:
    """Collective: a store that all processes of the job share, and that none has used before."""
    if place.meeting is not None:
        return _meet_at(place, *address(place.meeting), timeout)
    store = next(rendezvous("env://", timeout=timeout))[0]  # It keeps the keys of an attempt before a restart.
    return fresh_store(store, place.rank, range(place.workers + place.servers), timeout.total_seconds())


def join(place: Place, store: dist.Store | None, backend: str, timeout: timedelta | None = None) -> None:
    """Takes this process's GPU, and makes the default group of its role. Collective; with no store there is none."""
    # MKL detects the CPU in its first vector function, with no lock. Threads that make that call together may get a
    # kernel of lower accuracy, once, and a resumed run would then differ from the unbroken one.
    torch.ones(1).exp()
    if "nccl" in backend:
        torch.cuda.set_device(own_gpu(place.local_rank, torch.cuda.device_count()))
    if store is not None:
        store = dist.PrefixStore(place.role.name, store)
        dist.init_process_group(backend, store=store, rank=place.index, world_size=place.peers, timeout=timeout)


def own_gpu(local: int, count: int) -> int:
    if count == 1 and "LOCAL_WORLD_SIZE" not in os.environ:  # Unlike torchrun, a launcher may show each task its own.
        return 0
    if local >= count:
        raise ValueError(
            f"Each rank needs a GPU, but local rank {local} has none: this host has {count}. Start fewer ranks a "
            "host, or set CUDA_VISIBLE_DEVICES to nothing to train on CPUs."
        )
    return local


def _meet_at(place: Place, host: str, port: int, timeout: timedelta) -> dist.Store:
    leads = place.index == 0 and (place.role == Role.SERVER or not place.servers)
    local = host in ("localhost", "::1") or host.startswith("127.")
    if local:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    listener = None
    if leads and local:  # Left to itself, the store listens on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family).detach()
    store = dist.TCPStore(host, port, None, leads, timeout, wait_for_workers=False, master_listen_fd=listener)

    # Either mistake would otherwise leave everybody waiting for a process that never comes.
    who, size = f"{place.role.name.lower()} {place.index}", f"{place.workers} workers and {place.servers} servers"
    if (first := store.compare_set("size", "", size).decode()) != size:
        raise ValueError(f"This process, {who}, counts {size}, but another one at {host}:{port} counts {first}.")
    if store.add(who, 1) > 1:
        raise ValueError(f"Two processes at {host}:{port} say that they are {who}: give each an id of its own.")
    return store
