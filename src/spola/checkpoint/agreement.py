"""Keeps the ranks in step around work that can fail on one of them alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from spola.group.team import resolve, takes_cpu_tensors
from spola.storage import CheckpointError, DamageError

T = TypeVar("T")


class Failure(NamedTuple):
    """An exception in a form that can travel."""

    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        for kind in (DamageError, CheckpointError, ValueError):
            if isinstance(error, kind):
                return cls(kind, str(error))
        return cls(CheckpointError, f"{type(error).__name__}: {error}")


class Team:
    """The ranks that save or load together. With no process group it is a team of one."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = resolve(group)
        self.rank = 0 if self._group is None else self._group.rank()
        # As the default group numbers them, which is how meshes name ranks.
        self.members = [0] if self._group is None else dist.get_process_group_ranks(self._group)
        self.size = len(self.members)
        self.me = self.members[self.rank]

    def share(self, value: T, error: BaseException | None = None) -> list[T]:
        """Every rank's value. If any rank brings an error instead, every rank raises the first."""
        outcomes: list[Any] = [(value, error and Failure.of(error))] * self.size
        if self.size > 1:
            dist.all_gather_object(outcomes, outcomes[0], self._group)
        failed = [(rank, failure) for rank, (_, failure) in zip(self.members, outcomes, strict=True) if failure]
        if not failed:
            return [value for value, _ in outcomes]
        rank, first = failed[0]
        everywhere = [failure for _, failure in failed] == [first] * self.size
        raise first.kind(first.message if everywhere else f"On rank {rank}: {first.message}") from error

    def start_max(self, number: int) -> Callable[[], int]:
        """Starts finding the largest of the ranks' numbers. The result waits for it."""
        if self.size == 1:
            return lambda: number
        largest = torch.tensor([number], device="cpu" if takes_cpu_tensors(self._group) else "cuda")
        work = dist.all_reduce(largest, dist.ReduceOp.MAX, self._group, async_op=True)

        def result() -> int:
            work.wait()
            return int(largest)

        return result

    @contextmanager
    def together(self) -> Iterator[list[Any]]:
        """If the body raises on any rank, it raises on all. The body must make no collective call.

        It is given a list. Afterwards that holds, on every rank, what all ranks have put into theirs.
        """
        said: list[Any] = []
        try:
            yield said
        except Exception as error:
            self.share([], error)
        said[:] = [word for words in self.share(said) for word in words]
