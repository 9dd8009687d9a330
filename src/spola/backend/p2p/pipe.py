"""Messages to and from one rank of the same host, through the core's ring buffers."""

import ctypes
from collections import deque

from spola import _core
from spola.backend.p2p.matching import Envelope, Matcher, Message, Request

_Header = ctypes.c_int64 * 4
_HEADER_BYTES = ctypes.sizeof(_Header)


class Pipe:
    """Each message is a header and its bytes. No method waits, and the caller holds a lock."""

    def __init__(self, connection: _core.Connection, position: int, peer: int, matcher: Matcher) -> None:
        self._connection, self.position, self._peer, self._matcher = connection, position, peer, matcher
        self.sends: deque[Request] = deque()
        self._pushed = 0
        self._header = _Header()
        self._message: Message | None = None
        self._pulled = 0

    def push(self) -> None:
        while self.sends:
            send = self.sends[0]
            if send.is_completed() and not self._pushed:  # It has failed, and its tensor is the caller's again.
                self.sends.popleft().stage.release()
                continue
            if self._pushed < _HEADER_BYTES:
                header = _Header(*send.envelope)
                self._pushed += self._push(ctypes.addressof(header), _HEADER_BYTES, self._pushed)
            if self._pushed >= _HEADER_BYTES:
                self._pushed += self._push(send.address, send.envelope.nbytes, self._pushed - _HEADER_BYTES)
            if self._pushed < _HEADER_BYTES + send.envelope.nbytes:
                return
            self._pushed = 0
            self.sends.popleft().finish()

    def pull(self) -> None:
        while self._message is not None or self._wanted():
            if self._message is None:
                if not self._pull(ctypes.addressof(self._header), _HEADER_BYTES):
                    return
                self._message = self._matcher.begin(self._peer, Envelope(*self._header))
            if not self._pull(self._message.address, self._message.envelope.nbytes):
                return
            message, self._message = self._message, None
            self._matcher.land(message)

    def _wanted(self) -> bool:
        """A message stays in the ring, holding its sender back, until a receive may be behind it.

        Or until this rank is held back itself: two ranks that both send first must not wait for each other.
        """
        return bool(self.sends or self._matcher.awaited.get(self._peer) or self._matcher.awaited.get(None))

    def _push(self, address: int, nbytes: int, done: int) -> int:
        return self._connection.push(self.position, (address + done, nbytes - done))

    def _pull(self, address: int, nbytes: int) -> bool:
        self._pulled += self._connection.pull(self.position, (address + self._pulled, nbytes - self._pulled))
        if self._pulled < nbytes:
            return False
        self._pulled = 0
        return True
