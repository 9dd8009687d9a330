"""Notices ranks that wait for each other in calls on different connections, as when one skips a layer.

Calls on one connection are compared when they meet, but a dispatch and an all-reduce never meet. So a thread watches
the main one. Once that has stood in one call for a while, the watcher writes to the default group's store which call it
is, and how many calls this rank has begun on its idle connections. A peer that has not begun that call holds this rank
up. If the peer is blocked too, and the chain leads back here, none can go on. The last rank to block sees the ring.
"""

import contextlib
import itertools
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple

from spola.group.team import team_of

_PERIOD = 0.2  # Seconds between two looks.
_FIRST_SEARCH = 2  # Looks at an unchanged wait. Later searches come ever more seldom.
_NEIGHBOURS = 16  # On either side. Only these are asked, so that a slow rank among many does not swamp the store.


@dataclass(eq=False)
class CallRecord:
    """One connection's calls, watched for as long as this lives."""

    key: str
    """The same on all its ranks."""
    names: Sequence[int]
    running_call: Callable[[], tuple[int, str, int]]
    """The number of calls begun, and the text and thread of the last one. The thread is 0 once it has ended."""
    leave: Callable[[str], None]
    is_awaited: bool = False
    backlog: Sized = ()
    """Work that other threads have yet to finish. They may begin more calls, so the connection is not idle."""

    def __post_init__(self) -> None:
        if len(self.names) > 1:
            with _lock:
                _records[self.key] = self
                if not _watchers:
                    _watchers.append(threading.Thread(target=_watch, name="spola deadlocks", daemon=True))
                    _watchers[0].start()

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """For a wait until another thread has ended a call."""
        self.is_awaited |= (is_main := threading.current_thread() is threading.main_thread())
        try:
            yield
        finally:
            self.is_awaited &= not is_main


class _Wait(NamedTuple):
    key: str
    number: int
    call: str
    peers: list[int]
    begun: dict[str, int]


_records: weakref.WeakValueDictionary[str, CallRecord] = weakref.WeakValueDictionary()
_watchers: list[threading.Thread] = []
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
os.register_at_fork(after_in_child=_records.clear)
os.register_at_fork(after_in_child=_watchers.clear)


def _watch() -> None:
    before, looks, due, suspects = None, 0, _FIRST_SEARCH, False
    while True:
        time.sleep(_PERIOD)
        with _lock:
            if not _records:
                return _watchers.clear()
            wait = _wait_of_main_thread()
        if wait is None or wait != before:
            before, looks, due, suspects = wait, 0, _FIRST_SEARCH, False
        elif (looks := looks + 1) == due:
            with contextlib.suppress(RuntimeError, ValueError):  # The store or the default group has gone.
                if (ring := _find_ring(wait)) and suspects:  # Twice, which gives a peer's other threads time to come.
                    _break_up(ring)
                due, suspects = 2 * due + 1, bool(ring)


def _wait_of_main_thread() -> _Wait | None:
    calls = {record: record.running_call() for record in list(_records.values())}
    for record, (number, call, thread) in calls.items():
        if thread == threading.main_thread().ident or (thread and record.is_awaited):
            begun = {other.key: count for other, (count, _, busy) in calls.items() if not (busy or other.backlog)}
            return _Wait(record.key, number, call, _neighbours(record.names), begun)
    return None


def _neighbours(names: Sequence[int]) -> list[int]:
    own = names.index(rank) if (rank := team_of().global_rank) in names else 0
    return sorted({names[(own + step) % len(names)] for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1)})


def _find_ring(ours: _Wait) -> dict[int, _Wait]:
    """Ranks of which each holds up the one before it, and the first the last; or none.

    An old entry does no harm: its call has ended, so no rank can have yet to begin it.
    """
    if (store := team_of().store) is None:
        return {}
    rank = team_of().global_rank
    store.set(f"spola/waits/{rank}", json.dumps(ours))
    chains, reached = [{rank: ours}], {rank}
    for chain in chains:
        *_, last = chain.values()
        if ours.begun.get(last.key, last.number) < last.number:
            return chain
        for peer in itertools.filterfalse(reached.__contains__, last.peers):
            if store.check([key := f"spola/waits/{peer}"]):
                theirs = _Wait(*json.loads(store.get(key)))
                if theirs.begun.get(last.key, last.number) < last.number:
                    reached.add(peer)
                    chains.append(chain | {peer: theirs})
    return {}


def _break_up(ring: dict[int, _Wait]) -> None:
    calls = ", but ".join(f"rank {rank} called {wait.call}" for rank, wait in sorted(ring.items()))
    for wait in ring.values():
        if (record := _records.get(wait.key)) is not None:
            record.leave(
                f"the ranks wait for each other, since {calls}. All must make the same calls in the same order, so "
                "none may skip a layer, even if it has no tokens."
            )
