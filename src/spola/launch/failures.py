"""Turns the error or the death of a rank into one message."""

import contextlib
import dataclasses
import os
import re
import signal
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from spola.arguments import flag
from spola.terminal import printable

# Errors that a user can mend, shown without a traceback unless SPOLA_TRACEBACK is set.
_PLAIN_ERRORS = (ValueError, OSError, FloatingPointError, SystemExit)
# On CPUs a failed allocation has no type of its own, and a peer's arrives as text. These are the words of torch's
# allocator, of the C library for ENOMEM, of C++, of CUDA's libraries, and of Python when a thread gets no stack.
_NO_MEMORY = ("can't allocate memory", "Cannot allocate memory", "bad_alloc", "_ALLOC_FAILED", "can't start new thread")


class Cause(IntEnum):
    """Why a rank failed. When several fail, the lowest is the likeliest to have brought down the others."""

    DEATH = 0
    MEMORY = 1
    PLAIN = 2
    BUG = 3
    PEER = 4


@dataclass(frozen=True, order=True)
class Failure:
    cause: Cause
    rank: int
    message: str


class RanksFailed(SystemExit):
    """Ends a command with the failure's message."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.cause = failure.cause


@contextlib.contextmanager
def as_python_errors(options: Any) -> Iterator[None]:
    """For a command that Python calls: it must not end the process, and its `options` have no dashes there."""
    flags = {flag(field.name): field.name for field in dataclasses.fields(options)}
    flags |= {flag(f"no_{name}"): f"{name}=False" for name in flags.values()}
    try:
        yield
    except (SystemExit, ValueError) as error:
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            raise KeyboardInterrupt if error.code == 128 + signal.SIGINT else error from None
        kinds = {Cause.PLAIN: ValueError, Cause.MEMORY: MemoryError}
        message = re.sub(r"(?<![\w/'-])--[a-z-]*[a-z]", lambda found: flags.get(found[0], found[0]), str(error))
        raise kinds.get(getattr(error, "cause", Cause.PLAIN), RuntimeError)(printable(message)) from None


def describe_error(error: BaseException, rank: int, memory_advice: str) -> Failure:
    if not os.environ.get("SPOLA_TRACEBACK"):
        if any(map(is_out_of_memory, _chain(error))):
            reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            return Failure(Cause.MEMORY, rank, f"Rank {rank} ran out of memory ({reason}). {memory_advice}".rstrip())
        if isinstance(error, _PLAIN_ERRORS):
            return Failure(Cause.PLAIN, rank, str(error))
        if isinstance(error, dist.DistError):
            return Failure(Cause.PEER, rank, str(error))
    return Failure(Cause.BUG, rank, f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}")


def describe_death(exit_code: int, rank: int, memory_advice: str) -> Failure:
    """`exit_code` is a process's: its status, or the negative of the signal that killed it."""
    if exit_code >= 0:
        return Failure(Cause.DEATH, rank, f"Rank {rank} left with status {exit_code}.")
    message = f"Rank {rank} was killed by {signal.Signals(-exit_code).name}."
    if exit_code == -signal.SIGKILL:
        message += f" The kernel does that when memory runs out. {memory_advice}"
    return Failure(Cause.DEATH, rank, message.rstrip())


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return not isinstance(error, ValueError) and any(words in str(error) for words in _NO_MEMORY)  # It may quote data.
