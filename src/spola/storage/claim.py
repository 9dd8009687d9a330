"""Keeps a folder for one live process, on any storage that lists what was just written. No lock or clock is shared.

Each process that wants the folder writes a file of its own there, and then lists the folder. Of two that do so, one at
least sees the other, so the folder belongs to whoever finds its own file alone. The holder rewrites its file every few
seconds. A rival removes a file whose process has ended on its host, or that it has watched stay the same for too long.
"""

import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

from spola.storage.folder import CheckpointError, DamageError, Folder
from spola.storage.writers import WRITER, has_ended, is_on_this_host, new_writer

EXPIRY_SECONDS = 30.0
"""How long a claim outlives its process, where nobody can see that it has ended."""

_RENEWALS = 6  # Within the expiry.
_LOOKS = 30  # Within the expiry, while there is a rival. Some object stores take one write a second to a name.
_CLAIM = re.compile(rf"claim-(?P<writer>{WRITER})")
_EXPIRY = re.compile(rb"\nfor (\d{1,9}\.\d+) s\n")
_ASKED, _HELD = b"asked for", b"held"


class _Sighting(NamedTuple):
    content: bytes
    since: float
    has_changed: bool


def is_claim(name: str) -> bool:
    return _CLAIM.fullmatch(name) is not None


class Claim:
    """Holds `folder` within a `with` block. Entering raises ValueError if a live process holds it.

    `notify` is told when entering has to wait. A shorter `expiry` than the usual one is stated in the claim's file.
    Call `require` before each change, or give it to a `Folder`.
    """

    def __init__(self, folder: Folder, notify: Callable[[str], object], expiry: float | None = None) -> None:
        self._folder, self._notify, self._expiry = folder, notify, min(expiry or EXPIRY_SECONDS, EXPIRY_SECONDS)
        self.name = f"claim-{new_writer()}"
        self._is_held, self._loss = False, ""
        self._renewed, self._writes = 0.0, 0
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="spola-claim", daemon=True)

    def __enter__(self) -> Self:
        try:
            self._outlast_rivals()
            self._is_held = True
            self._write()
        except BaseException:
            self._withdraw()
            raise
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._thread.join()
        self._withdraw()

    def require(self) -> None:
        """Raises CheckpointError unless the claim is sure to stand for a while yet. This seldom asks the storage."""
        if self._loss or self._is_overdue():
            self._renew()

    def _is_overdue(self) -> bool:
        return _now() - self._renewed > self._expiry / 2

    def _keep(self) -> None:
        while not self._released.wait(self._expiry / _RENEWALS):
            with suppress(CheckpointError):  # An outage may pass. If it does not, `require` meets it.
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            try:
                if not self._loss:
                    self._outlast_rivals()
            except ValueError as error:
                self._loss = f"This run has lost its claim, and writes nothing more. {error}"
                self._withdraw()
            if self._loss:
                raise CheckpointError(self._loss)

    def _outlast_rivals(self) -> None:
        """Returns once no other claim is left. Raises ValueError if one has the better right."""
        seen: dict[str, _Sighting] = {}
        while not self._released.is_set():
            began = _now()
            if self._is_held and self._is_overdue() and not self._folder.has(self.name):
                raise ValueError(f"It stood still for {began - self._renewed:.0f} s, and another took {self._folder}.")
            self._write()
            rivals = [name for name in self._folder.names() if is_claim(name) and name != self.name]
            if not rivals:
                self._renewed = began
                return
            if sum(self._still_stands(name, seen) for name in rivals):
                time.sleep(EXPIRY_SECONDS / _LOOKS)

    def _still_stands(self, name: str, seen: dict[str, _Sighting]) -> bool:
        """Looks at a rival's claim, and removes it if it is dead."""
        writer, looked = name.removeprefix("claim-"), _now()
        try:
            content = self._folder.read(name)
        except DamageError:  # It was withdrawn.
            return False
        is_new = name not in seen
        if is_new or seen[name].content != content:
            seen[name] = _Sighting(content, _now(), not is_new)
        expiry = min(float(stated[1]), EXPIRY_SECONDS) if (stated := _EXPIRY.search(content)) else EXPIRY_SECONDS
        if has_ended(writer) or looked - seen[name].since > expiry:
            self._folder.remove(name)
            return False
        owner = content.partition(b" by ")[2].partition(b"\n")[0].decode(errors="replace")[:200] or name
        if seen[name].has_changed or is_on_this_host(writer):
            if content.startswith(_HELD) or (name < self.name and not self._is_held):
                raise ValueError(
                    f"{self._folder} is in use by another run ({owner}). Stop that one, or use another folder."
                )
        elif is_new and content.startswith(_HELD):
            self._notify(f"Waiting up to {expiry:g} s to see whether {owner} still uses {self._folder}.")
        return True

    def _write(self) -> None:
        self._writes += 1
        owner = os.fsencode(f"process {os.getpid()} on {socket.gethostname()}")
        state = _HELD if self._is_held else _ASKED
        self._folder.touch(self.name, b"%s by %s\n%d\nfor %.3f s\n" % (state, owner, self._writes, self._expiry))

    def _withdraw(self) -> None:
        with suppress(CheckpointError):  # Then it expires.
            self._folder.remove(self.name)


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # Unlike the monotonic clock, it runs while the host is suspended.
