"""Joins a job, for the commands and for Fleet alike: ranks find each other in a store, and make the default group."""

import itertools
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from spola.group.errors import PeerError
from spola.group.launchers import Place, Role, address
from spola.group.links import EAGER_PEERS
from spola.group.team import Team

ON_CPUS, ON_GPUS = "spola", "cpu:gloo,cuda:nccl"
"""Backends. Beside GPUs the group still takes CPU tensors, so small bookkeeping can stay on the host."""
Fault = Callable[[int], str]
"""Why the rank of that name will never come; empty if it may."""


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
    if place.peers > EAGER_PEERS:  # Or each of Gloo's groups would take a descriptor for every rank.
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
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


def _unknown(_name: int) -> str:
    return ""


def _poll(missing: Callable[[], list[int]], timeout: float, fault: Fault) -> None:
    """A store's own waits do not answer Ctrl-C, and do not say whose key is missing."""
    deadline, pause = time.monotonic() + timeout, 1e-4
    gone: dict[int, str] = {}
    while late := missing():
        for name in gone.keys() & late:  # Gone before this look, so it did not do its part just before it went.
            raise PeerError(f"{gone[name]}, before it joined the new group.")
        gone = {name: why for name in late if (why := fault(name))}
        if time.monotonic() > deadline:
            raise PeerError(f"Timed out after {timeout:g} s waiting for ranks {late} to join the group.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)


def fresh_store(
    store: dist.Store, rank: int, names: Sequence[int], timeout: float, fault: Fault = _unknown
) -> dist.Store:
    """Collective: a part of `store` that nobody has used before.

    torchrun keeps its store across restarts, and its count of restarts can differ by host. So each rank asks under a
    random key of its own, and rank 0 answers with a random prefix until all have confirmed it.
    """
    ours = secrets.token_hex(16)
    if rank != 0:
        store.set(f"spola/asks/{rank}", ours)
        _poll(lambda: [] if store.check([f"spola/answer/{ours}"]) else [names[0]], timeout, fault)
        fresh = dist.PrefixStore(store.get(f"spola/answer/{ours}").decode(), store)
        fresh.set(f"confirmed/{rank}", "")
        return fresh

    fresh, waiting = dist.PrefixStore(ours, store), list(range(1, len(names)))
    answered: set[str] = set()

    def answer() -> list[int]:
        waiting[:] = [peer for peer in waiting if not fresh.check([f"confirmed/{peer}"])]
        asks = {store.get(key).decode() for peer in waiting if store.check([key := f"spola/asks/{peer}"])}
        for ask in asks - answered:
            store.set(f"spola/answer/{ask}", ours)
        answered.update(asks)
        return [names[peer] for peer in waiting]

    _poll(answer, timeout, fault)
    return fresh


def team_from_store(
    store: dist.Store, rank: int, names: Sequence[int], timeout: float, fault: Fault = _unknown
) -> Team:
    """Collective: a team that has no process group yet, and talks through the store."""
    store, turns = fresh_store(store, rank, names, timeout, fault), itertools.count()

    def await_all(keys: list[str]) -> None:
        def missing() -> list[int]:
            return (
                [] if store.check(keys) else [n for n, key in zip(names, keys, strict=True) if not store.check([key])]
            )

        _poll(missing, timeout, fault)

    def all_gather(data: bytes) -> list[bytes]:
        turn = next(turns)
        keys = [f"{turn}/{peer}" for peer in range(len(names))]
        store.set(keys[rank], data)  # type: ignore[arg-type]  # It takes bytes too.
        await_all(keys)
        everyone = store.multi_get(keys)
        # The store may live in rank 0's process, which must not end while the others still read.
        store.set(f"{keys[rank]}/read", "")
        if rank == 0:
            await_all([f"{key}/read" for key in keys])
        return everyone

    return Team(rank, names, lambda: timeout, all_gather, store)
