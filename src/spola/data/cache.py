"""Files that are worked out once, whoever asks and however many ask at once, and again when they are found damaged.

A second file has a checksum for each block and then the digest of the whole, so any part can be checked by itself.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from spola.storage import DamageError
from spola.storage.writers import is_abandoned, new_writer
from spola.terminal import say

SUFFIX = ".sums"

_BLOCK = 1 << 14
_SUM = 8  # Bytes.
Facts = dict[str, Any]
Build = Callable[[Sequence[IO[bytes]]], Facts]
"""Fills the files, alike each time, and gives some facts."""

READING_VERSION = 3
"""Rises whenever some data gets other tokens, or the files another layout, so that no older entry is served."""

TAG = "CACHEDIR.TAG"
"""The conventional mark of a cache's folder, which backup tools know too."""


def write_checksums(data: IO[bytes], sums: IO[bytes]) -> str:
    """Reads `data` from its start, and gives the digest of its content."""
    data.seek(0)
    whole = xxhash.xxh3_128()
    for number, block in enumerate(iter(lambda: data.read(_BLOCK), b"")):
        whole.update(block)
        sums.write(xxhash.xxh3_64_digest(block, number))
    sums.write(whole.hexdigest().encode())
    return whole.hexdigest()


class CheckedReader:
    """Reads a file of `size` bytes whose content has the given `digest`. Threads and forked processes may share it.

    It copies rather than maps, so the bytes that it gives are the ones that it checked, and a file that is cut while
    it is open gives an error, not SIGBUS.
    """

    def __init__(self, path: str, size: int, digest: str) -> None:
        self._size = size
        self._data, self._sums = self._open(path), self._open(path + SUFFIX)
        if os.pread(self._sums, len(digest), -(-size // _BLOCK) * _SUM) != digest.encode():
            raise DamageError("its checksums are cut short, or are those of another file")

    def _open(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def read(self, start: int, size: int) -> memoryview:
        """Fewer bytes only at the end of the file."""
        blocks = range(start // _BLOCK, -(-min(start + size, self._size) // _BLOCK))
        data = memoryview(os.pread(self._data, len(blocks) * _BLOCK, blocks.start * _BLOCK))
        sums = os.pread(self._sums, len(blocks) * _SUM, blocks.start * _SUM)
        for place, number in enumerate(blocks):
            found = xxhash.xxh3_64_digest(data[place * _BLOCK : (place + 1) * _BLOCK], number)
            if found != sums[place * _SUM : (place + 1) * _SUM]:
                raise DamageError(f"the block at byte {number * _BLOCK:,} does not match its checksum")
        return data[start % _BLOCK : start % _BLOCK + size]


def cache_folder(cache: str | os.PathLike[str] | None) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "spola")
    return Path(cache or os.environ.get("SPOLA_CACHE") or home).expanduser().absolute() / "corpora"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


class Record:
    """A small JSON value, stored under a JSON-able key with a checksum of both."""

    def __init__(self, folder: Path, key: object) -> None:
        self.path = folder / f"{_digest([READING_VERSION, key])}.json"

    def read(self) -> Any:
        """None if it is missing or damaged."""
        try:
            stored = json.loads(self.path.read_bytes())
            return stored["value"] if stored["checksum"] == _digest([self.path.name, stored["value"]]) else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def write(self, value: object) -> None:
        with partial_files(self.path.parent, 1) as [file]:
            file.write(json.dumps({"value": value, "checksum": _digest([self.path.name, value])}).encode())
            publish(file, self.path)


@dataclass(frozen=True)
class _Entry:
    """The files of one key, and how to make them. The record lists their names and sizes, and the facts."""

    record: Record
    suffixes: Sequence[str]
    build: Build | None

    @property
    def folder(self) -> Path:
        return self.record.path.parent

    def stored(self) -> Facts | None:
        """The record, if its files are there with the right sizes. Their content is checked when it is read."""
        stored: Facts | None = self.record.read()
        with contextlib.suppress(FileNotFoundError):
            if stored and all((self.folder / name).stat().st_size == size for name, size in stored["files"] if size):
                return stored
        return None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Saves work, and no more: on many cluster file systems the lock holds within a host only, or not at all."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not (self.folder / TAG).exists():
                (self.folder / TAG).write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
            with self.record.path.with_suffix(".lock").open("w") as lock:
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel frees it if its holder is killed.
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would leave it to a process forked meanwhile.
        except OSError as error:
            raise ValueError(
                f"The cache {self.folder} cannot be used: {error}. Set SPOLA_CACHE to another folder."
            ) from error

    def write_files(self) -> Facts:
        try:
            return self._write_files()
        except FileNotFoundError:  # This process was suspended for so long that another took its files for abandoned.
            return self._write_files()

    def _write_files(self) -> Facts:
        if self.build is None:
            raise ValueError("This process has only a copy of the samples. Load them again, which rebuilds the file.")
        count, listed = len(self.suffixes), []
        with partial_files(self.folder, 2 * count) as files:
            facts = self.build(files[:count])
            for file, sums, suffix in zip(files[:count], files[count:], self.suffixes, strict=True):
                # Named by content: a corpus that was moved does not take up the space twice, and of two writers
                # either may come last.
                name = write_checksums(file, sums) + suffix
                if file.tell():
                    publish(sums, self.folder / (name + SUFFIX))
                    publish(file, self.folder / name)
                listed.append([name, file.tell()])
        return {"files": listed, "facts": facts}


@dataclass(unsafe_hash=True)
class CachedFile:
    """A file of the cache. All that is read from it is checked, and it is built again if that fails."""

    path: str
    size: int
    _entry: _Entry = field(compare=False, repr=False)
    _reader: CheckedReader | None = field(default=None, compare=False, repr=False)

    def read(self, dtype: np.dtype[Any], start: int, count: int) -> NDArray[Any]:
        """`count` elements from element `start` on, or as many as are left. The array is read-only."""
        span = start * dtype.itemsize, count * dtype.itemsize
        try:
            data = (self._reader or self._open()).read(*span) if span[0] < self.size else b""
        except OSError:
            data = self._repair(*span)
        return np.frombuffer(data, dtype)

    def __getstate__(self) -> dict[str, Any]:
        # Another process opens the file for itself, and gets neither the tokenizer nor the storage's keys.
        return vars(replace(self, _reader=None, _entry=replace(self._entry, build=None)))

    def _open(self) -> CheckedReader:
        self._reader = reader = CheckedReader(self.path, self.size, Path(self.path).stem)
        return reader

    def _repair(self, start: int, size: int) -> memoryview:
        with self._entry.locked():
            try:
                return self._open().read(start, size)  # Another process may have rebuilt it.
            except OSError as error:
                damage = f"The cached file {self.path} is damaged: {error.strerror or error}."
            say(f"{damage} It is being built again.")
            self._entry.record.path.unlink(missing_ok=True)  # If this is cut short, the next start builds it.
            try:
                stored = self._entry.write_files()
            except ValueError as error:
                raise ValueError(f"{damage} It cannot be built again. {error}") from error
            if Path(self.path).name not in dict(stored["files"]):
                raise ValueError(
                    f"{damage} It cannot be built again, since the data or the tokenizer has changed since it was "
                    "loaded. Put back what was there, and start again."
                )
            self._entry.record.write(stored)
            return self._open().read(start, size)


def cached(folder: Path, key: object, suffixes: Sequence[str], build: Build) -> tuple[list[CachedFile], Facts]:
    """The files, one for each suffix, and the facts that `build` gave for a JSON-able `key`."""
    entry = _Entry(Record(folder, key), suffixes, build)
    remove_abandoned(folder)
    if (stored := entry.stored()) is None:
        with entry.locked():
            if (stored := entry.stored()) is None:
                remove_abandoned(folder)  # The writer that was waited for may have been killed.
                entry.record.write(stored := entry.write_files())
    return [CachedFile(str(folder / name), size, entry) for name, size in stored["files"]], stored["facts"]


@contextlib.contextmanager
def partial_files(folder: Path, count: int) -> Iterator[list[IO[bytes]]]:
    """New files to write and read, which are named when their content is known. Those left over are removed."""
    writer = new_writer()
    paths = [folder / f"{writer}.{number}.partial" for number in range(count)]
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.callback(path.unlink, missing_ok=True)
        yield [stack.enter_context(path.open("x+b")) for path in paths]


def publish(file: IO[bytes], path: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    Path(file.name).replace(path)


def remove_abandoned(folder: Path) -> None:
    writers = defaultdict(list)
    for path in folder.glob("*.partial"):
        writers[path.name.partition(".")[0]].append(path)
    for writer, paths in writers.items():
        with contextlib.suppress(OSError):  # The writer has just finished, or the files are another user's.
            if is_abandoned(writer, time.time() - max(path.stat().st_mtime for path in paths)):
                for path in paths:
                    path.unlink()
