"""Point-to-point messages, and how they find their receives."""

import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from spola import _core
from spola.backend.collectives.staging import Staging
from spola.backend.work import CallbackThreads, Work
from spola.compat.compiler import never_compiled
from spola.group.errors import MismatchError
from spola.memory import pool
from spola.memory.tensors import NAMES

USER, COLLECTIVE = 0, 1
"""Two spaces of tags."""
CODES = {dtype: zlib.crc32(name.encode()) for dtype, name in NAMES.items()}
"""A type travels as a number that does not depend on torch's version."""
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_Key = tuple[int, int]  # The space and the tag.
_Item = TypeVar("_Item")


class Envelope(NamedTuple):
    space: int
    tag: int
    dtype: int
    nbytes: int

    def __str__(self) -> str:
        dtype = _DTYPES[self.dtype]
        return f"{NAMES[dtype]}[{self.nbytes // dtype.itemsize}], tag={self.tag}"


@never_compiled
class Request(Work):
    """A send or a receive. `peer` is None while a receive takes any source."""

    def __init__(
        self,
        what: str,
        peer: int | None,
        space: int,
        tag: int,
        tensor: torch.Tensor,
        callbacks: CallbackThreads,
        advance: Callable[["Request", float | None], None],
        unfinished: dict["Request", None],
    ) -> None:
        super().__init__(what, [tensor], callbacks)
        self.stage, sends = Staging(), what == "send"
        self.address, nbytes = self.stage(tensor, read=sends, write=not sends)
        self.stage.fill()
        self.peer, self.envelope = peer, Envelope(space, tag, CODES[tensor.dtype], nbytes)
        self.future_since: float | None = None
        """When somebody began to wait for the future, which has no timeout of its own."""
        self._drive, self._unfinished = advance, unfinished
        unfinished[self] = None

    def __str__(self) -> str:
        return f"{self._what}({self.envelope})"

    def finish(self, error: BaseException | None = None) -> None:
        """A request that fails midway keeps its hold on the tensor's memory, which the rest of its bytes still use."""
        if error is None:
            self.stage.release()
        super().finish(error)
        self._unfinished.pop(self, None)

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.future_since = self.future_since or time.monotonic()
        return super().get_future()

    def _advance(self, timeout: float | None) -> None:
        self._drive(self, timeout)

    def _source_rank(self) -> int:
        self.wait()
        assert self.peer is not None
        return self.peer

    source_rank = _source_rank


@dataclass(eq=False)
class Message:
    """A message on its way in. If no fitting receive was posted when it began to arrive, it lands in `spare`."""

    peer: int
    envelope: Envelope
    receive: Request | None = None
    spare: torch.Tensor | None = None
    landed: bool = False

    @property
    def address(self) -> int:
        if self.spare is not None:
            return self.spare.data_ptr()
        assert self.receive is not None
        return self.receive.address


class Matcher:
    """Pairs messages with receives by source and tag, each in order. The caller holds a lock."""

    def __init__(self, names: list[int]) -> None:
        self._names = names
        self.awaited: Counter[int | None] = Counter()
        """How many receives without a message name each source."""
        self._receives: dict[_Key, list[Request]] = {}
        self._messages: dict[_Key, list[Message]] = {}

    def expect(self, receive: Request) -> None:
        message = _take(self._messages, receive.envelope, lambda message: receive.peer in (None, message.peer))
        if message is None:
            self.awaited[receive.peer] += 1
            return self._receives.setdefault(receive.envelope[:2], []).append(receive)
        message.receive, receive.peer = receive, message.peer
        if message.landed:
            self.land(message)

    def withdraw(self, receive: Request) -> None:
        if _take(self._receives, receive.envelope, lambda other: other is receive):
            self.awaited[receive.peer] -= 1
            receive.stage.release()

    def begin(self, peer: int, envelope: Envelope) -> Message:
        message = Message(peer, envelope, _take(self._receives, envelope, lambda receive: receive.peer in (None, peer)))
        if message.receive is None:
            self._messages.setdefault(envelope[:2], []).append(message)
        else:
            self.awaited[message.receive.peer] -= 1
            message.receive.peer = peer
        if message.receive is None or message.receive.envelope != envelope:
            message.spare = pool.empty((envelope.nbytes,), torch.uint8)
        return message

    def land(self, message: Message) -> None:
        message.landed = True
        if (receive := message.receive) is not None:
            error = None if receive.is_completed() else self._deliver(message, receive)
            receive.stage.release()
            receive.finish(error)

    def _deliver(self, message: Message, receive: Request) -> Exception | None:
        if receive.envelope != message.envelope:
            sent = f"rank {self._names[message.peer]} called send({message.envelope})"
            return MismatchError(f"This rank called {receive}, but {sent}.")
        try:
            _core.copy(receive.address, message.address, message.envelope.nbytes)
            receive.stage.deliver()
        except Exception as error:  # Such as from a tensor subclass's own code.
            return error
        return None


def _take(queues: dict[_Key, list[_Item]], envelope: Envelope, fits: Callable[[_Item], bool]) -> _Item | None:
    """Removes the oldest item under the envelope's tag that fits."""
    queue = queues.get(envelope[:2], [])
    for position, item in enumerate(queue):
        if fits(item):
            del queue[position]
            if not queue:
                del queues[envelope[:2]]
            return item
    return None
