"""Calls with `async_op=True`: a group's calls run one after another, in the order in which they were made.

On a CPU they run on a thread, and on a GPU on a second stream. No tensor needs `record_stream`: a call's inputs are
kept until the caller's stream has waited for it, and the memory of its results can be taken again only by a later call,
which first waits for the caller's stream.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import torch

from spola.group.deadlock import CallRecord
from spola.group.lifetime import AtExit

T = TypeVar("T")
_Context = AbstractContextManager[object]


class Pending(Generic[T]):
    """A dispatch or combine that is under way. Its inputs must not change until `wait` returns.

    Example:
        exchange = spola.Exchange(num_experts=4)
        x = torch.randn(3, 16)
        pending = exchange.dispatch(x, torch.randint(4, (3, 2)), async_op=True)
        other_work = x @ x.T
        routed = pending.wait()
    """

    def __init__(self, finish: Callable[[Any], T], awaited: Callable[[], _Context] = nullcontext) -> None:
        self._finish: Callable[[Any], T] | None = finish
        self._awaited = awaited
        self._moved, self._finishing = threading.Event(), threading.Lock()
        self._value: Any = None
        self._error: Exception | None = None

    def is_completed(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._moved.is_set()

    def wait(self) -> T:
        """The call's result, the same each time, or its error."""
        with self._awaited():
            self._moved.wait()
        if self._error is not None:
            raise self._error
        with self._finishing:
            if self._finish is not None:  # On this thread, whose autograd state is the caller's.
                self._value, self._finish = self._finish(self._value), None
        result: T = self._value
        return result

    def _run(self, move: Callable[[], Any]) -> None:
        try:
            self._value = move()
        except Exception as error:
            self._error = error
        finally:
            self._moved.set()


class Background:
    def __init__(self, lock: _Context, record: CallRecord | None) -> None:
        """Whoever starts a call holds `lock`. `record` is that of the connection, if the calls use one."""
        self._lock, self._record, self._awaited = lock, record, record.awaited if record else nullcontext
        self.last: threading.Thread | _OnStream[Any] | None = None
        self._backlog: set[Pending[Any]] = set()
        if record:
            record.backlog = self._backlog

    def start(self, move: Callable[[], Any], finish: Callable[[Any], T]) -> Pending[T]:
        pending, before = Pending(finish, self._awaited), self.last

        def run() -> None:
            if before is not None:
                before.join()
            pending._run(move)
            self._backlog.remove(pending)
            at_exit.cancel()

        def stop() -> None:
            if self._record:
                self._record.leave("it exited while an exchange was under way")
            thread.join(1)

        at_exit = AtExit(stop)
        self.last = thread = threading.Thread(target=run, name="spola exchange", daemon=True)
        self._backlog.add(pending)
        thread.start()
        return pending

    def settle(self) -> None:
        """Waits for the calls that are under way. Every blocking call starts with this."""
        if (last := self.last) is not None:
            with self._awaited():
                last.join()
            with self._lock:
                if self.last is last:
                    self.last = None


def completed(value: Any, finish: Callable[[Any], T]) -> Pending[T]:
    pending = Pending(finish)
    pending._run(lambda: value)
    return pending


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _follow(device: torch.device, event: torch.cuda.Event, _inputs: object) -> None:
    """Has the caller's stream wait. The host goes on."""
    torch.cuda.current_stream(device).wait_event(event)


class _OnStream(Pending[T]):
    def __init__(self, finish: Callable[[Any], T], move: Callable[[], Any], device: torch.device) -> None:
        super().__init__(finish)
        side = _side_stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            self._run(move)
        self._event = side.record_event()
        # It holds the inputs, and runs once: at `join`, or when a caller drops the call without waiting.
        self._join = weakref.finalize(self, _follow, device, self._event, move)
        self._join.atexit = False

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> T:
        self.join()
        return super().wait()

    def join(self) -> None:
        self._join()


def start_on_stream(
    background: Background, device: torch.device, move: Callable[[], Any], finish: Callable[[Any], T]
) -> Pending[T]:
    if not isinstance(background.last, _OnStream):
        background.settle()
    background.last = pending = _OnStream(finish, move, device)
    return pending
