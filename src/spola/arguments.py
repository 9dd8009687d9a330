"""Names an argument in a message as its caller spells it: `seq_len` from Python, and `--seq-len` under the command."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

_UNDER_THE_COMMAND = "SPOLA_COMMAND"  # In the environment, so that it reaches the ranks however they are started.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def argument(name: str) -> str:
    return flag(name) if _UNDER_THE_COMMAND in os.environ else name


@contextlib.contextmanager
def as_flags() -> Iterator[None]:
    os.environ[_UNDER_THE_COMMAND] = "1"
    try:
        yield
    finally:
        os.environ.pop(_UNDER_THE_COMMAND, None)


def template_arguments(text: str | None) -> dict[str, Any]:
    """The variables for a chat template, from the text of a JSON object."""
    given, example = f"{argument('template_args')} is {text!r}", """as in '{"enable_thinking": false}'"""
    try:
        arguments = json.loads("{}" if text is None else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{given}, which is not JSON ({error}). Quote it {example}.") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"{given}, but it must be a JSON object, {example}.")
    return arguments
