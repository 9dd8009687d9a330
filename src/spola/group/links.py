"""Ordered frames between ranks on different hosts, over a private Gloo group.

Gloo's receives set the shape of this. One that names no source misses a dead peer, so each peer has a thread with a
standing receive. One that times out closes every connection, so these never do, and callers time their own waits.
"""

import contextlib
import ctypes
import os
import queue
import secrets
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from spola import _core
from spola.group.team import Team
from spola.memory.tensors import Span, bytes_at

Words = tuple[int, int, int]
"""What a frame says besides its payload. The first word is not negative."""
Receiver = Callable[[int, Words, int, Callable[[int], None]], None]
"""Called on a link's thread with the peer, the words, the payload's size, and `take(address)`, which lands it."""

_HEADER = struct.Struct("4q")
_INLINE = 16 << 10  # A payload up to this size travels in its header's message.
_GOODBYE = -1
_FOREVER = timedelta(days=3650)
_GRACE = 2.0  # Seconds that closing waits for a peer's thread to confirm that it has everything.
_FRAMES, _SILENCE = 0, 1  # Gloo tags


def _sockets() -> set[tuple[int, str]]:
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (target := str(entry.readlink())).startswith("socket:"):
                found.add((int(entry.name), target))
    return found


class Links:
    def __init__(self, team: Team, peers: Iterable[int], receive: Receiver, on_fault: Callable[[], None]) -> None:
        """Collective. `on_fault` is called after a peer has got an entry in `faults`."""
        assert team.store is not None
        self.faults: dict[int, str] = {}
        """Why nothing more will come from a peer. It appears after all that the peer did send."""
        self._names, self._receive, self._on_fault = team.names, receive, on_fault
        store = dist.PrefixStore(team.gather(secrets.token_hex(16))[0], team.store)
        before = _sockets()
        self._gloo: Any = dist.ProcessGroupGloo(store, team.rank, team.size, timedelta(seconds=team.timeout()))
        self._own_sockets = _sockets() - before
        _OPEN.add(self)
        self._lock = threading.Lock()
        self._closed = False
        self._unsent: dict[int, queue.SimpleQueue[tuple[list[dist.Work], Callable[[], object] | None] | None]] = {}
        self._senders: list[threading.Thread] = []
        self._listeners = {peer: self._start(self._listen, peer) for peer in peers}

    def send(self, peer: int, words: Words, payload: Span = (0, 0), sent: Callable[[], object] | None = None) -> None:
        """Starts a frame. `sent` is called once the payload's memory is free again, and keeps it alive till then.

        If the peer is gone, `sent` is never called, and `faults` says why.
        """
        address, nbytes = payload
        inline = nbytes if nbytes <= _INLINE else 0
        head = torch.frombuffer(bytearray(_HEADER.pack(*words, nbytes)) + bytes(inline), dtype=torch.uint8)
        _core.copy(head.data_ptr() + _HEADER.size, address, inline)
        parts = [head] if inline == nbytes else [head, bytes_at(payload)]
        with self._lock, contextlib.suppress(RuntimeError):  # The listener reports a broken connection.
            if self._closed:
                return
            if peer not in self._unsent:
                self._unsent[peer] = queue.SimpleQueue()
                self._senders.append(self._start(self._finish_sends, peer))
            self._unsent[peer].put(([self._gloo.send([part], peer, _FRAMES) for part in parts], sent))

    def close(self, reason: str) -> None:
        """Tells the peers why, and ends all threads. Afterwards no payload's memory is touched."""
        if self._closed:
            return
        words = torch.frombuffer(bytearray(reason.encode()[:_INLINE]), dtype=torch.uint8)
        for peer in self._listeners.keys() - self.faults.keys():
            self.send(peer, (_GOODBYE, 0, 0), (words.data_ptr(), words.nbytes))
        deadline = time.monotonic() + _GRACE
        for listener in self._listeners.values():
            listener.join(max(0, deadline - time.monotonic()))
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for peer in self._listeners:
            # A receive that times out is the only way to make Gloo give up the standing ones.
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.empty(1, device="cpu")], peer, _SILENCE).wait(timedelta(milliseconds=1))
        for unsent in self._unsent.values():
            unsent.put(None)
        for thread in (*self._listeners.values(), *self._senders):
            thread.join(_GRACE)
        del self._gloo, self._receive, self._on_fault  # They refer back to the owner, which can now be freed.

    def _start(self, loop: Callable[[int], None], peer: int) -> threading.Thread:
        thread = threading.Thread(target=loop, args=(peer,), name=f"spola link {self._names[peer]}", daemon=True)
        thread.start()
        return thread

    def _finish_sends(self, peer: int) -> None:
        for works, sent in iter(self._unsent[peer].get, None):
            with contextlib.suppress(RuntimeError):
                for work in works:
                    work.wait(_FOREVER)
                if sent is not None:
                    sent()
            del works, sent

    def _listen(self, peer: int) -> None:
        frame = bytearray(_HEADER.size + _INLINE)
        buffer = torch.frombuffer(frame, dtype=torch.uint8)

        def take(address: int) -> None:
            if nbytes <= _INLINE:
                _core.copy(address, buffer.data_ptr() + _HEADER.size, nbytes)
            else:
                self._gloo.recv([bytes_at((address, nbytes))], peer, _FRAMES).wait(_FOREVER)

        try:
            while True:
                self._gloo.recv([buffer], peer, _FRAMES).wait(_FOREVER)
                kind, first, second, nbytes = _HEADER.unpack_from(frame)
                if kind == _GOODBYE:
                    break
                self._receive(peer, (kind, first, second), nbytes, take)
            fault = "has left: " + frame[_HEADER.size : _HEADER.size + nbytes].decode(errors="replace")
            if nbytes:  # The answer has no reason, and gets none in turn.
                self.send(peer, (_GOODBYE, 0, 0))
        except Exception as error:
            lost = "died: its connection closed" if "gloo" in str(error) else "cannot be heard"
            fault = f"{lost} ({str(error).partition('. This is')[0]})"
        self.faults[peer] = f"Rank {self._names[peer]} {fault}"
        self._on_fault()


_OPEN: weakref.WeakSet[Links] = weakref.WeakSet()


def _drop_inherited_sockets() -> None:
    """Otherwise a forked child would hold its parent's connections open, and the parent would look alive when dead."""
    inherited = {socket for links in _OPEN for socket in links._own_sockets}
    for links in _OPEN:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(links))  # For good: freeing Gloo here would abort the child.
    if inherited:
        with Path(os.devnull).open("rb") as nothing:
            for descriptor, _ in inherited & _sockets():
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_drop_inherited_sockets)
