"""Reads JSON: an object on each line, objects that each span lines, or one array of objects."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

from spola.data.formats.lines import is_text, not_text, read_lines
from spola.data.formats.records import Found, RecordError, read_records

_DECODER = json.JSONDecoder(strict=False)  # A tab may stand in a string as it is.
_SPACE = re.compile(r"\s*")


def read_json(stream: IO[bytes], name: str, column: str | None) -> Iterator[Found]:
    return read_records(*read_values(stream, name), column)


def read_values(stream: IO[bytes], name: str) -> tuple[Iterator[tuple[int, object]], str]:
    """Numbered values, and what goes before a number in a message. A line that is no JSON gives a RecordError."""
    lines = ((number, line) for number, line in read_lines(stream, name) if line.strip())
    opening = list(itertools.islice(lines, 2))
    every = itertools.chain(opening, lines)
    if opening and re.match(r"\s*\[\s*(\{|\]|$)", opening[0][1]):
        values = _values(every, name)
        records = itertools.chain.from_iterable(value if isinstance(value, list) else [value] for _, value in values)
        return enumerate(records, 1), f"{name}, record"
    # A second object at the margin shows that the first line was cut, unless it stops where an entry is due.
    goes_on = len(opening) == 2 and (opening[0][1].rstrip().endswith(("[", ",")) or not opening[1][1].startswith("{"))
    if goes_on and _is_unfinished(opening[0][1]):
        return _values(every, name), f"{name}, line"
    return ((number, _parse_line(line, name, number)) for number, line in every), f"{name}, line"


def _is_unfinished(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and error.pos == len(line)
    return False


def _parse_line(line: str, name: str, number: int) -> object:
    if not is_text(line):
        return RecordError(not_text(name, number))
    try:
        return _DECODER.decode(line.rstrip())
    except (ValueError, RecursionError) as error:
        return RecordError(f"{_invalid(name, number, error)} Each line must be one object.")


def _values(lines: Iterable[tuple[int, str]], name: str) -> Iterator[tuple[int, object]]:
    """Each value with the line that it starts on. An error is fatal, as nothing says where the next starts."""
    numbers, texts = zip(*lines, strict=True)
    for number, line in zip(numbers, texts, strict=True):
        if not is_text(line):
            raise ValueError(not_text(name, number))
    text = "".join(texts).rstrip()
    del texts
    place = end = previous = 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        place += text.count("\n", previous, start)
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place = error.lineno - 1 if isinstance(error, json.JSONDecodeError) else place
            raise ValueError(_invalid(name, numbers[place], error)) from None
        yield numbers[place], value
        previous = start


def _invalid(name: str, number: int, error: Exception) -> str:
    reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return f"{name}, line {number}: this is not valid JSON ({reason})."
