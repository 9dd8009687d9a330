"""Who is in a group, and a slow but sure way to tell them all something while they connect."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from spola.compat.distributed import store_of, timeout_of
from spola.group.errors import MismatchError, PeerError

NOTE_BYTES = 512
"""The size of the notes that `Roster.tell` sends. It never changes, so that any two versions can talk."""


def write_note(text: str) -> bytes:
    return text.encode()[:NOTE_BYTES].ljust(NOTE_BYTES)


def read_note(note: bytes) -> str:
    return note.decode(errors="replace").rstrip()


@dataclass(frozen=True)
class Roster:
    rank: int
    names: Sequence[int]
    """Each rank's number in the default group, by which messages call it."""
    timeout: float
    share: Callable[[bytes], list[bytes]]
    """Collective: every rank's bytes, which must be equally many."""
    store: dist.Store | None = None
    """None in a group of one."""

    @property
    def size(self) -> int:
        return len(self.names)

    def tell(self, note: str) -> list[str]:
        """Collective: every rank's note."""
        return [read_note(theirs) for theirs in self.share(write_note(note))]

    def agree(self, call: str) -> None:
        """Collective: raises on every rank unless all make the same call."""
        check_same(self.tell(call), self.names)


def check_same(calls: Sequence[str], names: Sequence[int], number: int | None = None) -> None:
    for name, call in zip(names, calls, strict=True):
        if call != calls[0]:
            position = "" if number is None else f" as call {number} of its group"
            raise MismatchError(f"Rank {names[0]} called {calls[0]}{position}, but rank {name} called {call}.")


def resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The default group in place of None, which remains only where there is no process group."""
    if group is None:
        return dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group is {group!r}, but it must be a process group that this rank belongs to.")
    return group


def takes_cpu_tensors(group: dist.ProcessGroup | None) -> bool:
    return group is None or "cpu:" in dist.get_backend_config(group)


def roster_of(group: dist.ProcessGroup | None) -> Roster:
    """The roster of a resolved group; None is a group of one."""
    if group is None:
        return Roster(0, [0], dist.default_pg_timeout.total_seconds(), lambda data: [data])

    def share(data: bytes) -> list[bytes]:
        ours = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        everyone = [torch.empty_like(ours) for _ in range(group.size())]
        try:
            dist.all_gather(everyone, ours, group)
        except PeerError:
            raise
        except RuntimeError as error:
            raise PeerError(f"A peer failed while the ranks were connecting: {error}") from error
        return [theirs.numpy().tobytes() for theirs in everyone]

    store = store_of(group)
    return Roster(group.rank(), dist.get_process_group_ranks(group), timeout_of(group), share, store)


def live_timeout(group: dist.ProcessGroup | None) -> Callable[[], float]:
    """A function that gives the group's timeout as `set_timeout` has left it. It does not keep the group alive."""
    if group is None:
        return dist.default_pg_timeout.total_seconds
    reference, first = weakref.ref(group), timeout_of(group)
    return lambda: first if (alive := reference()) is None else timeout_of(alive)
