"""Ranks find each other in a store that may still hold the keys of an earlier attempt."""

import itertools
import secrets
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from spola.group.errors import PeerError
from spola.group.team import Team

Fault = Callable[[int], str]
"""Why the rank of that name will never come; empty if it may."""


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
