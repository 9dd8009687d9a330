"""Closes what is still open when the process exits.

A thread that is still inside native code when the interpreter ends aborts the process, and peers should hear that a
rank has left on purpose.
"""

import atexit
import os
import sys
from collections.abc import Callable
from multiprocessing.util import Finalize


def failure() -> str:
    """The exception with which this rank is on its way out, as a reason for its peers; empty if there is none."""
    error = sys.exception() or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        error = (error.__context__ or error) if error.code else None  # torch's spawn exits from an except block.
    return "" if error is None else f"it failed with {type(error).__name__}: {error}"


class AtExit:
    """Calls `close` at exit unless cancelled, and never in a forked child, whose copy has none of the threads."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._pending, self._owner = [close], os.getpid()
        atexit.register(self._run)
        # A process that multiprocessing has forked ends without atexit's functions.
        self._finalizer = Finalize(None, self._run, exitpriority=0)

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._owner

    def cancel(self) -> bool:
        """True the first time, in the process that made this: it is then up to the caller to close."""
        atexit.unregister(self._run)
        self._finalizer.cancel()
        pending, self._pending = self._pending, []
        return bool(pending) and not self.inherited

    def _run(self) -> None:
        for close in [] if self.inherited else self._pending:
            close()
