"""Runs a group's collective calls one at a time, in the order in which they were made."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from spola.backend.work import CallbackThreads, Work

Job = Callable[[], None]


class CallQueue:
    """A blocking call runs on its caller's thread. Others wait in line for a thread of their own, or for a waiter."""

    def __init__(self, callbacks: CallbackThreads, awaited: Callable[[], AbstractContextManager[object]]) -> None:
        self._callbacks, self.awaited = callbacks, awaited
        self._turn = threading.Lock()
        self.waiting: deque[tuple[Job, _Queued]] = deque()
        """The calls in line, the one that runs included."""
        self._news: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._closed = False

    def run(self, job: Job) -> None:
        with self.awaited() if self.waiting else nullcontext(), self._turn:
            while self.waiting:
                self._run_next()
            job()

    def submit(self, job: Job, what: str, results: Sequence[Tensor]) -> Work:
        work = _Queued(what, results, self._callbacks, self)
        self.waiting.append((job, work))
        if self._closed:
            self.help(work)
        elif self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="spola collectives", daemon=True)
            self._thread.start()
        self._news.put(True)
        return work

    def help(self, work: Work) -> None:
        """Runs jobs up to `work` on this thread, unless another thread is at it. That saves two thread switches."""
        if self._turn.acquire(blocking=False):
            try:
                while self.waiting and not work.is_completed():
                    self._run_next()
            finally:
                self._turn.release()

    def settle(self, timeout: float) -> None:
        """Gives the calls in line `timeout` seconds to finish."""
        self._closed = True
        self._news.put(False)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _serve(self) -> None:
        while self._news.get():
            with self._turn:
                if self.waiting:
                    self._run_next()

    def _run_next(self) -> None:
        job, work = self.waiting[0]
        try:
            job()
        except BaseException as error:
            self.waiting.popleft()
            work.finish(error)
            if not isinstance(error, Exception):  # Ctrl-C belongs to the thread that got it.
                raise
        else:
            self.waiting.popleft()
            work.finish()


class _Queued(Work):
    def __init__(self, what: str, results: Sequence[Tensor], callbacks: CallbackThreads, calls: CallQueue) -> None:
        super().__init__(what, results, callbacks)
        self._queue, self._finished = calls, threading.Event()

    def finish(self, error: BaseException | None = None) -> None:
        super().finish(error)
        self._finished.set()

    def _advance(self, timeout: float | None) -> None:
        if timeout is None:
            self._queue.help(self)
        with self._queue.awaited() if timeout is None else nullcontext():
            self._finished.wait(timeout)
