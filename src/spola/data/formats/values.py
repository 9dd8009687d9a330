"""Checks the values in a record's fields. Errors name the field, and the caller adds the file and the line."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def as_text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} holds {reprlib.repr(value)}, but must be a string.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{what} holds half of a surrogate pair, which is no text.") from None
    return value.replace("\r\n", "\n")


def from_json(value: object) -> Any:
    """What a string spells as JSON, which is how a table's cell holds a list or an object. Else the value itself."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_list(what: str, value: object) -> list[Any]:
    if not isinstance(parsed := from_json(value), list):
        raise ValueError(f"{what} holds {reprlib.repr(value)}, but must be a list, or one written as JSON.")
    return parsed


def as_object(what: str, value: object) -> dict[str, Any]:
    if not isinstance(parsed := from_json(value), Mapping):
        raise ValueError(f"{what} holds {reprlib.repr(value)}, but must be an object, or one written as JSON.")
    return dict(parsed)


def spells_messages(value: object) -> bool:
    """Whether a string starts as a list of messages does, in JSON or as Python prints one."""
    return isinstance(value, str) and _MESSAGES.match(value) is not None
