"""Send and receive, through pipes within a host and links between hosts."""

import ctypes
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from spola import _core
from spola.backend.p2p.matching import USER, Envelope, Matcher, Message, Request
from spola.backend.work import CallbackThreads
from spola.group.errors import PeerError
from spola.group.hosts import Hosts
from spola.group.links import Links, Words
from spola.group.team import Team

_Header = ctypes.c_int64 * 4
_HEADER_BYTES = ctypes.sizeof(_Header)
CLOSED = "it closed the group"
"""The reason of a rank that leaves in good order."""

_POLL_INTERVAL = 0.05  # Seconds between looks for peers that are gone.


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


class Mailbox:
    """A thread that waits for a message moves the pipes itself. While none does, a thread of the mailbox's own does."""

    def __init__(self, team: Team, hosts: Hosts, callbacks: CallbackThreads) -> None:
        self.timeout, self._rank, self._names, self._callbacks = team.timeout(), team.rank, team.names, callbacks
        self._connection, self._matcher = hosts.connection, Matcher(list(team.names))
        self._pipes = {peer: Pipe(hosts.connection, at, peer, self._matcher) for at, peer in enumerate(hosts.here)}
        self._lock = threading.RLock()
        self._open: dict[Request, None] = {}
        """A request takes itself out when it finishes, on any thread, so loops go over a copy."""
        self._waiters = 0
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False
        far = [peer for peer in range(team.size) if peer not in self._pipes]
        self._links = Links(team, far, self._arrive, hosts.connection.poke) if far else None

    def send(self, tensor: Tensor, peer: int, tag: int, space: int = USER) -> Request:
        with self._lock:
            send = self._request("send", peer, space, tag, tensor)
            if fault := self.fault(peer):  # A short message would fit in the ring, and be lost without a word.
                send.finish(PeerError(fault))
            elif peer in self._pipes:
                self._pipes[peer].sends.append(send)
                self._pipes[peer].push()
            elif self._links is not None:
                payload = send.address, send.envelope.nbytes
                self._links.send(peer, send.envelope[:3], payload, sent=partial(self._sent, send))
            return self._watch(send)

    def receive(self, tensor: Tensor, peer: int | None, tag: int, space: int = USER) -> Request:
        with self._lock:
            receive = self._request("recv", peer, space, tag, tensor)
            self._matcher.expect(receive)
            if self._links is not None and peer is not None and peer not in self._pipes:
                self._links.connect(peer)
            return self._watch(receive)

    def fault(self, peer: int) -> str:
        """Why nothing more will come from `peer`; empty while it is well."""
        if peer in self._pipes:
            return self._connection.fault(self._pipes[peer].position)
        return self._links.faults.get(peer, "") if self._links else ""

    def close(self, reason: str) -> None:
        """Leaves the group. What is still open fails."""
        self._connection.leave(reason)
        self._closed = True
        self._wanted.set()
        self._connection.poke()
        if self._links is not None:
            self._links.close(reason)
        if self._thread is not None:
            self._thread.join(1)
        self._fail_all()

    def _request(self, what: str, peer: int | None, space: int, tag: int, tensor: Tensor) -> Request:
        if peer is not None and not 0 <= peer < len(self._names):
            raise ValueError(f"The peer of {what} is {peer}, but the group's ranks are 0 to {len(self._names) - 1}.")
        if not -(2**63) <= tag < 2**63:
            raise ValueError(f"The tag is {tag}, but it must fit in 64 bits.")
        self._connection.check_present()
        return Request(what, peer, space, tag, tensor, self._callbacks, self._wait, self._open)

    def _watch(self, request: Request) -> Request:
        # A collective always waits for its own messages.
        if not request.is_completed() and request.envelope.space == USER:
            request.stage.hold()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="spola messages", daemon=True)
                self._thread.start()
            self._wanted.set()
        return request

    def _sent(self, send: Request) -> None:
        with self._lock:
            send.finish()
        self._connection.poke()

    def _arrive(self, peer: int, words: Words, nbytes: int, take: Callable[[int], None]) -> None:
        with self._lock:
            message = self._matcher.begin(peer, Envelope(*words, nbytes))
        take(message.address)
        with self._lock:
            self._matcher.land(message)
        self._connection.poke()

    def _wait(self, request: Request, timeout: float | None) -> None:
        with self._lock:
            self._waiters += 1
        try:
            self._drive(request.is_completed, self.timeout if timeout is None else timeout)
        finally:
            with self._lock:
                self._waiters -= 1
        if timeout is None:
            self._time_out(request)

    def _serve(self) -> None:
        while self._wanted.wait() and not self._closed:
            # A caller that waits at once does the work itself, and does it faster alone.
            time.sleep(0.01 if self._waiters else 0.0005)
            self._drive(lambda: not self._open or self._waiters > 0, math.inf)
            with self._lock:
                if not self._open and not self._closed:
                    self._wanted.clear()

    def _drive(self, enough: Callable[[], bool], timeout: float) -> None:
        deadline, next_look = time.monotonic() + timeout, time.monotonic() + _POLL_INTERVAL
        while not self._closed:
            seen = self._connection.events()
            self._move()
            if (now := time.monotonic()) >= min(next_look, deadline):
                next_look = now + _POLL_INTERVAL
                self._fail_hopeless()
            if enough() or now >= deadline:
                return
            try:
                self._connection.await_event(seen, min(next_look, deadline) - now)
            except PeerError:  # This rank has left the group, on another thread.
                break
        self._fail_all()

    def _move(self) -> None:
        with self._lock:
            before = len(self._open)
            for pipe in self._pipes.values():
                pipe.push()
                pipe.pull()
            if len(self._open) < before and self._waiters > 1:
                self._connection.poke()

    def _fail_hopeless(self) -> None:
        with self._lock:
            others = [peer for peer in range(len(self._names)) if peer != self._rank]
            peers = {request.peer for request in list(self._open)}
            faults = {peer: self._hopeless([peer] if peer is not None else others) for peer in peers}
            own = self.fault(self._rank)
            self._move()  # What a peer sent before it went still counts.
            for request in list(self._open):
                if fault := faults.get(request.peer) or own:
                    self._fail(request, fault)
                elif request.future_since and time.monotonic() > request.future_since + self.timeout:
                    self._time_out(request)

    def _hopeless(self, sources: Sequence[int]) -> str:
        """Why not to wait for a message from one of `sources`: one has failed, or all have left."""
        faults = [self.fault(peer) for peer in sources]
        failed = [fault for fault in faults if fault and not fault.endswith(CLOSED)]
        return failed[0] if failed else faults[0] if faults and all(faults) else ""

    def _time_out(self, request: Request) -> None:
        if request.is_completed():
            return
        late = "no rank has sent it" if request.peer is None else f"rank {self._names[request.peer]} is late"
        if request.peer in self._pipes:
            late += f" ({self._connection.last_call(self._pipes[request.peer].position)})"
        message = f"Rank {self._names[self._rank]} timed out after {self.timeout:g} s in {request}; {late}"
        with self._lock:
            self._fail(request, message)

    def _fail_all(self) -> None:
        with self._lock:
            for request in list(self._open):
                self._fail(request, self.fault(self._rank))

    def _fail(self, request: Request, message: str) -> None:
        self._matcher.withdraw(request)
        request.finish(PeerError(message))
