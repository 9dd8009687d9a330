"""All-to-all of packed rows, through a group's own backend or through shared memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllToAllOptions

from spola import _core
from spola.backend.group import Group
from spola.exchange.transports.communicator import Communicator
from spola.group.errors import PeerError
from spola.memory.tensors import empty_on, row_spans


class AllToAll(Protocol):
    name: str

    def all_to_all(self, call: str, packed: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """`packed` is contiguous, with `sent[r]` rows for each rank r in turn. Gives `received[r]` rows from each."""

    def in_background(
        self, call: str, header: Tensor, read: Callable[[Tensor], object]
    ) -> AbstractContextManager[object]:
        """See `Transport.in_background`. A call that takes another way than a blocking one is first compared on the
        usual way: `header` has a row for each rank, and `read` takes those that arrive."""


def _room(packed: Tensor, received: list[int]) -> Tensor:
    return empty_on((sum(received), *packed.shape[1:]), packed.dtype, packed.device)


@contextmanager
def _blaming_peers(call: str) -> Iterator[None]:
    try:
        yield
    except PeerError:
        raise
    except RuntimeError as error:
        raise PeerError(f"The group's all-to-all failed in {call}: {error}") from error


class GroupAllToAll:
    name = "collective"

    def __init__(self, group: dist.ProcessGroup | None, comm: Communicator) -> None:
        self._group, self._comm, self._in_background = group, comm, False

    def all_to_all(self, call: str, packed: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = _room(packed, received)
        with _blaming_peers(call):
            if self._in_background:
                options = AllToAllOptions()
                options.timeout = timedelta(seconds=self._comm.timeout())
                self._comm.background_group.alltoall_base(out, packed, received, sent, options).wait()
            elif isinstance(self._group, Group):
                self._group.all_to_all_for(" for a dispatch or combine", out, packed, received, sent)
            else:
                dist.all_to_all_single(out, packed, received, sent, self._group)
        return out

    def in_background(
        self, call: str, header: Tensor, read: Callable[[Tensor], object]
    ) -> AbstractContextManager[object]:
        if len(header) == 1:
            return nullcontext()
        headers, ones = _room(header, [len(header)]), [1] * len(header)
        work = dist.all_to_all_single(headers, header, ones, ones, self._group, async_op=True)

        @contextmanager
        def on_the_background_group() -> Iterator[None]:
            with _blaming_peers(call):
                work.wait()
            read(headers)
            self._in_background = True
            try:
                yield
            finally:
                self._in_background = False

        return on_the_background_group()


class SharedAllToAll:
    name = "shared"

    def __init__(self, connection: _core.Connection, timeout: Callable[[], float]) -> None:
        self._connection, self._timeout = connection, timeout

    def all_to_all(self, call: str, packed: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = _room(packed, received)
        # The transport compares the calls itself, with a header that can also carry a complaint.
        inputs, outputs = row_spans(packed, sent), row_spans(out, received)
        _core.all_to_all(self._connection, "an exchange", self._timeout(), inputs, outputs)
        return out

    def in_background(
        self, call: str, header: Tensor, read: Callable[[Tensor], object]
    ) -> AbstractContextManager[object]:
        return nullcontext()
