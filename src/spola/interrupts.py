"""Makes Ctrl-C end a process quietly and for certain."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from spola.terminal import show_cursor

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_STATUS = 128 + signal.SIGINT
_SECONDS_TO_CLEAN_UP = 2


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Within it, SIGINT ends the process with status 130 and no traceback.

    A KeyboardInterrupt alone does not: Python drops one that is raised in a finaliser, libraries catch it or turn it
    into another error, and an extension that is being imported may abort. So it is raised only for `finally` blocks to
    run, and the process ends a moment later whatever became of it. A SIGINT that is ignored or handled stays so.
    """
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    deadline = threading.Timer(_SECONDS_TO_CLEAN_UP, _leave)
    deadline.daemon = True
    interrupted = False

    def interrupt(_number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if interrupted:  # A rank gets Ctrl-C twice: from the terminal, and from the command.
            return
        interrupted = True
        if _is_importing(frame):
            _leave()
        sys.unraisablehook = lambda _: None
        deadline.start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except KeyboardInterrupt:  # Extensions that take over the signal raise it themselves.
        _leave()
    finally:
        if interrupted:
            _leave()
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _leave() -> NoReturn:
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # A stream may be closed, or in mid-write.
        sys.stdout.flush()
        show_cursor()
    os._exit(_STATUS)


@contextlib.contextmanager
def handling_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()  # Only that one may.
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
