"""Reads --template-args, which training and generating share."""

import json
from typing import Any


def template_arguments(text: str | None) -> dict[str, Any]:
    """The variables in a --template-args."""
    example = """as in '{"enable_thinking": false}'"""
    try:
        arguments = json.loads("{}" if text is None else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--template-args is {text!r}, which is not JSON ({error}). Quote it {example}.") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"--template-args is {text!r}, but it must be a JSON object, {example}.")
    return arguments
