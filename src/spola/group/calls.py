"""The count of a rank's collective calls among hosts, and what becomes of one that it does not finish."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from spola import _core
from spola.group.errors import PeerError


class CallCounter:
    def __init__(self, host: _core.Connection) -> None:
        self.count, self._host, self._running = 0, host, ("", 0)

    def running_call(self) -> tuple[int, str, int]:
        """As `CallRecord` takes it."""
        return self.count, *self._running

    @contextlib.contextmanager
    def making(self, call: str, leave: Callable[[str], None], detail: Callable[[], str] = str) -> Iterator[None]:
        """A rank that drops out midway is out of step for good, so it leaves. A ValueError is raised by all alike."""
        self._host.check_present()  # Outside the `try`: a forked child must not close its parent's links.
        self.count, self._running = self.count + 1, (call, threading.get_ident())
        try:
            yield
        except ValueError:
            raise
        except PeerError as error:
            leave(str(error))
            raise PeerError(f"{error} [in {call}{detail()}]") from None
        except BaseException:
            leave(f"it was interrupted in {call}")
            raise
        finally:
            self._running = "", 0
