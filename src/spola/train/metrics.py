"""A log of JSON lines that has no step twice, however often the run is killed and resumed."""

import contextlib
import json
import mmap
import os
from collections.abc import Mapping
from pathlib import Path

from spola.storage import Folder

NAME, EXCHANGE = "metrics.jsonl", "exchange.jsonl"


class LocalMetrics:
    """Appends each line as its step ends, for whoever follows the file."""

    def __init__(self, folder: Path, name: str, step: int) -> None:
        self._path = folder / name
        with self._path.open("a+b") as file:
            if file.tell():
                with mmap.mmap(file.fileno(), 0) as lines:
                    end = _end_of_step(lines, step)
                file.truncate(end)

    def append(self, record: Mapping[str, object]) -> None:
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def persist(self) -> None:
        with self._path.open("a") as file:
            os.fsync(file.fileno())


class RemoteMetrics:
    """Object stores cannot append, so the file is replaced at each checkpoint."""

    def __init__(self, folder: Folder, name: str, step: int) -> None:
        self._folder, self._name = folder, name
        self._lines = bytearray(folder.read(name) if name in folder.names() else b"")
        if (end := _end_of_step(self._lines, step)) < len(self._lines):
            del self._lines[end:]
            self.persist()

    def append(self, record: Mapping[str, object]) -> None:
        self._lines += json.dumps(record).encode() + b"\n"

    def persist(self) -> None:
        self._folder.write(self._name, bytes(self._lines))


def _end_of_step(lines: bytearray | mmap.mmap, step: int) -> int:
    """Where the last whole line up to `step` ends. Searching from the back keeps a long run's resume quick."""
    end = lines.rfind(b"\n") + 1
    while end:
        start = lines.rfind(b"\n", 0, end - 1) + 1
        with contextlib.suppress(ValueError):  # A crash can leave a torn line.
            if json.loads(lines[start:end])["step"] <= step:
                break
        end = start
    return end
