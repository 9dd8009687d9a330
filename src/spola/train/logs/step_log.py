"""A log of JSON lines that has no step twice, however often the run is killed and resumed."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from spola.storage import Folder

NAME, EXCHANGE = "metrics.jsonl", "exchange.jsonl"

_AS_WRITTEN = re.compile(rb'\{"step": (\d{1,19}),')  # Spares parsing a long run's every line.


class _Survey(NamedTuple):
    """Where the last line up to some step ends, and its step. Before it: unreadable lines, and missing steps."""

    end: int
    last_step: int
    unreadable: list[int]
    gaps: list[range]


class StepLog:
    """The log `name`, cut back to `step`. `due` is the step of the last line that it should then have, if known.

    Damage is told to `notify`, and stops nothing: no training depends on a log. On a disk each line is appended as its
    step ends, for whoever follows the file. Object stores cannot append, so there `persist` replaces the file.
    """

    def __init__(self, folder: Folder, name: str, step: int, due: int | None, notify: Callable[[str], object]) -> None:
        self._folder, self._name = folder, name
        address, size = folder.address(name), folder.size(name) if folder.has(name) else 0
        end, self.last_step, unreadable, gaps = _survey(folder, name, step) if size else _Survey(0, 0, [], [])
        if unreadable:
            more = f", nor are {len(unreadable) - 1:,} more" if len(unreadable) > 1 else ""
            notify(f"Line {unreadable[0]} of {address} is not a step's line{more}. Mend or delete it.")
        elif gaps and name == NAME:
            notify(f"{address} has no sound line for {sum(map(len, gaps)):,} of its steps, from step {gaps[0][0]} on.")
        if due is not None and self.last_step < due:
            kept = f" What it had after that is in {self._set_aside(end, size)}." if end < size else ""
            notify(f"{address} should reach step {due}, but is sound only up to step {self.last_step}.{kept}")
        self._lines = None if folder.is_local else self._read(0, end)
        if self._lines is None:
            with folder.modify(name) as file:
                file.truncate(end)
        elif end < size:
            self.persist()
        if end and self._read(end - 1, end) not in b"\r\n":  # An editor has dropped the last line's end.
            self._add(b"\n")

    def append(self, record: Mapping[str, Any]) -> None:
        self._add(json.dumps(record).encode() + b"\n")
        self.last_step = record["step"]

    def persist(self) -> None:
        if self._lines is None:
            with self._folder.modify(self._name) as file:
                os.fsync(file.fileno())
        else:
            self._folder.write(self._name, bytes(self._lines))

    def _add(self, data: bytes) -> None:
        if self._lines is None:
            with self._folder.modify(self._name) as file:
                file.write(data)
        else:
            self._lines += data

    def _read(self, start: int, end: int) -> bytearray:
        data = bytearray(end - start)
        if data:
            self._folder.read_into(self._name, start, memoryview(data))
        return data

    def _set_aside(self, start: int, end: int) -> str:
        name = f"{self._name}.after-{self.last_step}"
        self._folder.write(name, bytes(self._read(start, end)))
        return self._folder.address(name)


def read_lines(folder: Folder, name: str) -> Iterator[bytearray]:
    """With their ends, which the last may lack."""
    rest = bytearray()
    for chunk in folder.chunks(name):
        *lines, rest = (rest + chunk).splitlines(keepends=True)
        yield from lines
    if rest:
        yield rest


def _survey(folder: Folder, name: str, step: int) -> _Survey:
    offset = end = last = previous = last_number = 0
    unreadable, gaps = [], []
    for number, line in enumerate(read_lines(folder, name), 1):
        offset += len(line)
        if (found := _step_of(line)) is not None:
            # A later line whose step has been changed to an earlier one must not keep the lines before it.
            if last < found <= step and (found > previous or found == number):
                if found > last + 1:
                    gaps.append(range(last + 1, found))
                end, last, last_number = offset, found, number
            previous = found
        elif line.strip():
            unreadable.append(number)
    return _Survey(end, last, [number for number in unreadable if number < last_number], gaps)


def _step_of(line: bytearray) -> int | None:
    if line.endswith(b"}\n") and b"\0" not in line and (match := _AS_WRITTEN.match(line)):
        return int(match[1])
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"step": int(step)}:
                return step
    return None
