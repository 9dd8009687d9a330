"""Calls with `async_op=True`: a group's calls run one after another, in the order in which they were made."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, Protocol, TypeVar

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


class _UnderWay(Protocol):
    def join(self) -> None: ...


class Background:
    def __init__(
        self,
        lock: _Context,
        interrupt: Callable[[], None] = lambda: None,
        awaited: Callable[[], _Context] = nullcontext,
    ) -> None:
        """Whoever starts a call holds `lock`. `interrupt` ends a call that is still waiting when the process exits."""
        self._interrupt, self._lock, self._awaited = interrupt, lock, awaited
        self.last: _UnderWay | None = None

    def start(self, move: Callable[[], Any], finish: Callable[[Any], T]) -> Pending[T]:
        pending, before = Pending(finish, self._awaited), self.last

        def run() -> None:
            if before is not None:
                before.join()
            pending._run(move)
            at_exit.cancel()

        def stop() -> None:
            self._interrupt()
            thread.join(1)

        at_exit = AtExit(stop)
        self.last = thread = threading.Thread(target=run, name="spola exchange", daemon=True)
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
