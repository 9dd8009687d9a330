"""Ordered frames between ranks on different hosts, with one TCP connection for each pair that talks.

A connection has a thread that reads, so a sender never waits for a receiver's call, and a death shows at once. Nothing
here times out: callers time their own waits.
"""

import contextlib
import secrets
import socket
import struct
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence

from spola.group import sockets
from spola.group.errors import PeerError
from spola.group.team import Team
from spola.memory.tensors import Span

Words = tuple[int, int, int]
"""What a frame says besides its payload. The first word is not negative."""
Receiver = Callable[[int, Words, int, Callable[[int], None]], None]
"""Called on a link's thread with the peer, the words, the payload's size, and `take(address)`, which lands it."""
EAGER_PEERS = 16
"""So few are connected from the start, so that one that goes before its first message can still say why."""

_HEADER, _HELLO = struct.Struct("4q"), struct.Struct("32sq")
_GOODBYE, _LONGEST_REASON = -1, 16 << 10
_TAKEN, _DECLINED = b"y", b"n"
_GRACE = 2.0  # Seconds that closing waits for a peer's thread to confirm that it has everything.
_HELLO_SECONDS = 60.0
_Sent = Callable[[], object] | None


def _start(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="spola link", daemon=True)
    thread.start()
    return thread


def _join(thread: threading.Thread | None, seconds: float) -> None:
    if thread is not None and thread is not threading.current_thread():
        thread.join(max(0, seconds))


class _Link:
    """The sending half. What the kernel does not take at once is left to a thread."""

    def __init__(self) -> None:
        self.socket: socket.socket | None = None
        self.reader: threading.Thread | None = None
        self._changed, self._is_over = threading.Condition(), False
        self._unsent: deque[tuple[list[memoryview], _Sent]] = deque()
        self._writer: threading.Thread | None = None

    def attach(self, connection: socket.socket) -> None:
        with self._changed:
            self.socket, self.reader = connection, threading.current_thread()
            self._changed.notify_all()
            if self._is_over:
                sockets.shut(connection)

    def await_socket(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.socket is not None or self._is_over, timeout)

    def send(self, views: list[memoryview], sent: _Sent) -> None:
        with self._changed:
            if self._is_over:
                return
            if self.socket is not None and not self._unsent:
                try:
                    views = sockets.send_some(self.socket, views, socket.MSG_DONTWAIT)
                except OSError:  # The reader reports a broken connection.
                    return
            if views:
                self._unsent.append((views, sent))
                self._writer = self._writer or _start(self._write)
                return self._changed.notify_all()
        if sent is not None:
            sent()

    def end(self) -> None:
        with self._changed:
            if self.socket is not None and not self._is_over:
                sockets.shut(self.socket)
            self._is_over = True
            self._changed.notify_all()
        _join(self._writer, _GRACE)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while self._write_one():
                pass
        with self._changed:
            self._changed.wait_for(lambda: self._is_over)
            self._unsent.clear()

    def _write_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_over or (self._unsent and self.socket))
            if self._is_over or self.socket is None:
                return False
            views, sent = self._unsent[0]
        while views:
            views = sockets.send_some(self.socket, views)
        with self._changed:
            self._unsent.popleft()
        if sent is not None:
            sent()
        return True


class Links:
    def __init__(self, team: Team, peers: Sequence[int], receive: Receiver, on_fault: Callable[[], None]) -> None:
        """Collective. `on_fault` is called after a peer has got an entry in `faults`.

        Unless the `peers` are few, each is connected only when it is first needed, and has no fault until then.
        """
        self.faults: dict[int, str] = {}
        """Why nothing more will come from a peer. It appears after all that the peer did send."""
        self._rank, self._names, self._timeout = team.rank, team.names, team.timeout()
        self._receive, self._on_fault = receive, on_fault
        self._links: dict[int, _Link] = {}
        self._lock, self._reason = threading.RLock(), ""
        self._listener = sockets.listen()
        self._cards = team.gather([*self._listener.getsockname()[:2], secrets.token_hex(16)])
        self._acceptor = _start(self._accept)
        if len(peers) <= EAGER_PEERS:
            self._connect_now(peers)

    def connect(self, peer: int) -> None:
        """Does not wait. Whoever waits for a peer calls this, and so hears of its death."""
        self._link(peer)

    def send(self, peer: int, words: Words, *payload: Span, sent: _Sent = None) -> None:
        """Starts a frame. `sent` is called once the payload's memory is free again, and keeps it alive till then.

        If the peer is gone, `sent` is never called, and `faults` says why.
        """
        header = memoryview(_HEADER.pack(*words, sum(nbytes for _, nbytes in payload)))
        self._link(peer).send([header, *(sockets.view(part) for part in payload if part[1])], sent)

    def close(self, reason: str) -> None:
        """Tells the peers why, and ends all threads. Afterwards no payload's memory is touched."""
        with self._lock:
            if self._reason:
                return
            self._reason, links = reason or "it gave no reason", dict(self._links)
        text = reason.encode(errors="replace")[:_LONGEST_REASON]
        for link in links.values():
            link.send([memoryview(_HEADER.pack(_GOODBYE, 0, 0, len(text)) + text)], None)
        deadline = time.monotonic() + _GRACE
        for link in links.values():  # A peer hangs up once it has read the goodbye.
            link.await_socket(deadline - time.monotonic())
            _join(link.reader, deadline - time.monotonic())
        sockets.shut(self._listener)
        for peer, link in links.items():
            link.end()
            _join(link.reader, _GRACE)
            self._lose(peer, link, "")
        _join(self._acceptor, _GRACE)
        self._listener.close()
        self._receive, self._on_fault = lambda *_: None, lambda: None  # They referred back to the owner.

    def _connect_now(self, peers: Sequence[int]) -> None:
        deadline = time.monotonic() + self._timeout
        for peer, link in {peer: self._link(peer) for peer in peers}.items():
            link.await_socket(deadline - time.monotonic())
            if link.socket is None:
                fault = self.faults.get(peer, f"Rank {self._names[peer]} cannot be reached")
                self.close(fault)
                raise PeerError(f"{fault}. Set GLOO_SOCKET_IFNAME to the interface that joins the hosts.")

    def _link(self, peer: int) -> _Link:
        with self._lock:
            if (link := self._links.get(peer)) is None:
                link = self._links[peer] = _Link()
                if self._reason:
                    self._lose(peer, link, "")
                else:
                    _start(self._call, peer, link)
            return link

    def _call(self, peer: int, link: _Link) -> None:
        """If two ranks call each other at once, the call of the lower stands."""
        host, port, token = self._cards[peer]
        try:
            while not link.await_socket(0):
                with sockets.call((host, port), self._timeout) as connection:
                    connection.sendall(_HELLO.pack(token.encode(), self._rank))
                    if sockets.fill(connection, memoryview(bytearray(1))) == _TAKEN:
                        link.attach(connection)
                        return self._read(peer, link, connection)
                link.await_socket(0.05)
        except OSError as error:
            with self._lock:
                if link.socket is None:
                    reason = error.strerror or "no answer"
                    self._lose(peer, link, f"has died, has left or cannot be reached at {host}:{port} ({reason})")

    def _accept(self) -> None:
        while True:
            try:
                _start(self._answer, sockets.accept(self._listener))
            except OSError as error:
                if self._reason:
                    return
                warnings.warn(f"Spola cannot take a peer's connection: {error.strerror}.", stacklevel=1)
                time.sleep(1)

    def _answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_HELLO_SECONDS)
            token, peer = _HELLO.unpack(sockets.fill(connection, memoryview(bytearray(_HELLO.size))))
            connection.settimeout(None)
            if not secrets.compare_digest(token, self._cards[self._rank][2].encode()):
                return  # Such as a rank of an earlier job that had this port.
            with self._lock:
                link = self._links.get(peer)
                if self._reason if link is None else (peer > self._rank or link.await_socket(0)):
                    return connection.sendall(_DECLINED)
                connection.sendall(_TAKEN)
                (link := self._links.setdefault(peer, _Link())).attach(connection)
            self._read(peer, link, connection)

    def _read(self, peer: int, link: _Link, connection: socket.socket) -> None:
        header = memoryview(bytearray(_HEADER.size))

        def take(address: int) -> None:
            if nbytes:
                sockets.fill(connection, sockets.view((address, nbytes)))

        try:
            while True:
                kind, first, second, nbytes = _HEADER.unpack(sockets.fill(connection, header))
                if kind == _GOODBYE:
                    break
                self._receive(peer, (kind, first, second), nbytes, take)
            reason = sockets.fill(connection, memoryview(bytearray(nbytes)))
            fault = "has left: " + bytes(reason).decode(errors="replace")
        except OSError as error:
            cause = "closed" if isinstance(error, ConnectionError) else f"broke ({error.strerror})"
            fault = "" if self._reason else f"died: its connection {cause}"
        except Exception as error:
            fault = f"cannot be heard ({error})"
        link.end()  # First, so that the last `sent` comes before the fault.
        self._lose(peer, link, fault)

    def _lose(self, peer: int, link: _Link, fault: str) -> None:
        """With no `fault`, it is this rank that goes."""
        own = f"Rank {self._names[self._rank]} has left: {self._reason}"
        self.faults.setdefault(peer, f"Rank {self._names[peer]} {fault}" if fault else own)
        link.end()
        self._on_fault()
