"""The ranks of one group, and the one way in which they tell each other things, agree, and fail together.

Only the calls that move tensors compare their texts by themselves, within their first round: the core's, the backend's
between hosts, the exchange's and reshard's.
"""

import hashlib
import json
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
import torch.distributed as dist

from spola.compat.distributed import store_of, timeout_of
from spola.group.errors import MismatchError, PeerError

NOTE_BYTES = 512
"""The size of a first message. It never changes, so that any two versions can tell each other that they differ."""
_SHOWN = 200  # Characters of a value in a message.

Kinds = Sequence[type[Exception]]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def write_note(text: str) -> bytes:
    """A text that does not fit ends in a digest of the whole, so equal notes mean equal texts."""
    data = text.encode(errors="replace")
    cut = data if len(data) <= NOTE_BYTES else data[: NOTE_BYTES - 21] + f"... #{digest(text)}".encode()
    return cut.ljust(NOTE_BYTES)


def read_note(note: bytes) -> str:
    return note.decode(errors="replace").rstrip()


def check_same(calls: Sequence[str], names: Sequence[int], number: int | None = None) -> None:
    for name, call in zip(names, calls, strict=True):
        if call != calls[0]:
            position = "" if number is None else f" as call {number} of its group"
            raise MismatchError(f"Rank {names[0]} called {calls[0]}{position}, but rank {name} called {call}.")


@dataclass(frozen=True, eq=False)
class Team:
    """`Team()` is this process alone. Every method is collective."""

    rank: int = 0
    names: Sequence[int] = (0,)
    """Each rank's number in the default group, by which messages and meshes call it."""
    timeout: Callable[[], float] = dist.default_pg_timeout.total_seconds
    """The group's, as `set_timeout` has left it."""
    all_gather: Callable[[bytes], list[bytes]] = lambda data: [data]
    """Every rank's bytes, which must be equally many."""
    store: dist.Store | None = None
    group: Callable[[], dist.ProcessGroup | None] = lambda: None
    """It is held weakly, since a group's team lasts as long as the group."""
    device: str = "cpu"
    """Where small tensors travel: on the GPUs only in a group with NCCL alone."""

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def global_rank(self) -> int:
        return self.names[self.rank]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, of any size, as JSON gives it back."""
        data = json.dumps(value).encode()
        notes = self.all_gather((data if len(data) <= NOTE_BYTES else b"#%d" % len(data)).ljust(NOTE_BYTES))
        if lengths := [int(note[1:]) for note in notes if note.startswith(b"#")]:
            notes = self.all_gather(data.ljust(max(lengths)))
        return list(map(json.loads, notes))

    def agree(self, call: str, terms: Mapping[str, object] = {}, advice: str = "") -> None:
        """Raises MismatchError on all unless all make the same call, with terms that print the same.

        A group with NCCL alone goes unchecked, since its ranks need not have chosen their GPUs yet.
        """
        ours = [call, {name: str(value) for name, value in terms.items()}]
        if self.device != "cpu" or len(set(self.gather(digest(json.dumps(ours, sort_keys=True))))) == 1:
            return
        calls, everyones = zip(*self.gather(ours), strict=True)
        check_same(calls, self.names)
        for name, theirs in zip(self.names, everyones, strict=True):
            if differences := list(_differences(everyones[0], theirs)):
                lines = [f"  {key}: {a} on rank {self.names[0]}, {b} on rank {name}" for key, a, b in differences[:8]]
                raise MismatchError("\n".join([f"The ranks called {call} differently:", *lines, advice]).rstrip())

    def share(self, value: Any, error: BaseException | None = None, kinds: Kinds = (ValueError,)) -> list[Any]:
        """Like `gather`, but if any rank brings an error, every rank raises the first.

        It keeps the first of `kinds` that it is of, and any other error becomes the last.
        """
        failure = None
        if error is not None:
            known = [[number, str(error)] for number, kind in enumerate(kinds) if isinstance(error, kind)]
            failure = known[0] if known else [-1, f"{type(error).__name__}: {error}"]
        values, failures = zip(*self.gather([value, failure]), strict=True)
        if first := next(filter(None, failures), None):
            where = "" if failures.count(first) == self.size else f"On rank {self.names[failures.index(first)]}: "
            raise kinds[first[0]](where + first[1]) from error
        return list(values)

    @contextmanager
    def together(self, kinds: Kinds = (ValueError,)) -> Iterator[list[Any]]:
        """If the body raises on any rank, it raises on all, as in `share`. The body must make no collective call.

        It is given a list. Afterwards that holds, on every rank, what all ranks have put into theirs.
        """
        said: list[Any] = []
        try:
            yield said
        except Exception as error:
            self.share([], error, kinds)
        said[:] = [word for words in self.share(said, None, kinds) for word in words]

    def by_first(self, function: Callable[[], Any], meanwhile: Callable[[], object] = lambda: None) -> Any:
        """Calls `function` on rank 0, and gives all its result or its error, however long that takes.

        It must make no collective call. Rank 0 says about once a second that it lives, and the others call `meanwhile`.
        """
        kinds = (ValueError, OSError, PeerError)
        if self.rank:
            while not (result := self.share([], None, kinds)[0]):
                meanwhile()
            return result[0]
        is_done = threading.Event()

        def say_alive() -> None:
            with suppress(dist.DistError):  # The last call meets it again.
                while not is_done.wait(min(1, self.timeout() / 4)):
                    self.share([])

        (thread := threading.Thread(target=say_alive, name="spola heartbeat", daemon=True)).start()
        try:
            try:
                result = function()
            finally:
                is_done.set()
                thread.join()
        except Exception as error:
            with suppress(*kinds):
                self.share([], error, kinds)
            raise
        return self.share([result])[0][0]

    def start_max(self, number: int) -> Callable[[], int]:
        """Starts finding the largest of the ranks' numbers. The result waits for it."""
        if self.size == 1:
            return lambda: number
        largest = torch.tensor([number], device=self.device)
        work = dist.all_reduce(largest, dist.ReduceOp.MAX, self.group(), async_op=True)

        def result() -> int:
            work.wait()
            return int(largest)

        return result


def _differences(first: Mapping[str, str], second: Mapping[str, str]) -> Iterator[tuple[str, ...]]:
    """Each key with its two values. Long ones are shown around the place where they part."""
    for key in {**first, **second}:
        if (pair := [terms.get(key, "none") for terms in (first, second)])[0] != pair[1]:
            start = max(0, sum(takewhile(bool, map(operator.eq, *pair))) - _SHOWN // 2)
            yield key, *("..." * (start > 0) + text[start : start + _SHOWN] for text in pair)


_teams: weakref.WeakKeyDictionary[dist.ProcessGroup, Team] = weakref.WeakKeyDictionary()


def team_of(group: dist.ProcessGroup | Team | None = None) -> Team:
    """The one team of a group. None stands for the default group, or without that for this process. Not collective."""
    if isinstance(group, Team):
        return group
    if group is None and (group := dist.group.WORLD) is None:
        return Team()
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group is {group!r}, but it must be a process group that this rank belongs to.")
    if group not in _teams:
        device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
        enrol(group, dist.get_process_group_ranks(group), store_of(group), device)
    return _teams[group]


def enrol(group: dist.ProcessGroup, names: Sequence[int], store: dist.Store | None, device: str = "cpu") -> None:
    """Gives a group its team. A group that torch has not made must do that itself."""
    reference, first_timeout = weakref.ref(group), timeout_of(group)

    def alive() -> dist.ProcessGroup:
        if (found := reference()) is None:
            raise dist.DistBackendError("This process group has been destroyed.")
        return found

    def all_gather(data: bytes) -> list[bytes]:
        ours = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
        everyone = ours.new_empty(len(names), len(data))
        try:
            dist.all_gather(list(everyone), ours, alive())
        except dist.DistBackendError:
            raise
        except RuntimeError as error:
            raise PeerError(f"A peer failed while the ranks were comparing notes: {error}") from error
        return [row.tobytes() for row in everyone.cpu().numpy()]

    def timeout() -> float:
        return first_timeout if reference() is None else timeout_of(alive())

    _teams[group] = Team(group.rank(), names, timeout, all_gather, store, alive, device)
