"""The handle of a call that runs in the background."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spola.compat.compiler import never_compiled
from spola.group.errors import PeerError
from spola.tracing import trace_range

_UNSET = timedelta(0)


class CallbackThreads:
    """Threads that complete futures. A future's callbacks run there, so they may make calls and wait for them."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def send(self, deliver: Callable[[], None]) -> None:
        thread = threading.Thread(target=deliver, name="spola future", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def join(self) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(1)


@never_compiled
class Work(dist.Work):
    """Subclasses say in `_advance` how a waiting thread can help."""

    def __init__(self, what: str, results: Sequence[Tensor], callbacks: CallbackThreads) -> None:
        super().__init__()
        self._what, self._results, self._callbacks = what, list(results), callbacks
        self._done = False
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._promises: list[torch.futures.Future[None]] = []

    def __str__(self) -> str:
        return self._what

    def finish(self, error: BaseException | None = None) -> None:
        """The first outcome stands."""
        with self._lock:
            if self._done:
                return
            self._error, self._done = error, True
        for promise in self._promises:
            self._callbacks.send(lambda promise=promise: promise.set_result(None))  # type: ignore[misc]
        self._promises = []

    def _advance(self, timeout: float | None) -> None:
        """Returns once the work is done, or after `timeout` seconds."""

    def wait(self, timeout: timedelta | None = _UNSET) -> bool:
        """Running out of a `timeout` given here raises, but the call goes on and can be waited for again."""
        if not self._done:
            seconds = timeout.total_seconds() if timeout and timeout > _UNSET else None
            with trace_range("wait"):
                self._advance(seconds)
            if not self._done:
                raise PeerError(f"Timed out after {seconds:g} s waiting for {self}.")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done

    def is_success(self) -> bool:
        return self._done and self._error is None

    def exception(self) -> Any:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        # An exception that is set on a future is only a value to torch's C++ side, such as DDP's. One that a callback
        # raises is a real error there.
        promise: torch.futures.Future[None] = torch.futures.Future()
        future = promise.then(lambda _: self.result())
        with self._lock:
            if not self._done:
                self._promises.append(promise)
                return future
        promise.set_result(None)
        return future
