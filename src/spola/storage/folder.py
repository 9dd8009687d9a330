"""A folder on a disk or behind a URL, whose files are written whole and durably, and whose errors name the file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from spola.storage import atomic
from spola.storage.entry import Entry, PathLike, locate

_CHUNK_BYTES = 16 << 20


class CheckpointError(OSError):
    """A checkpoint or another stored file could not be written or read. It names the file.

    A collective call raises it on every rank.
    """


class DamageError(CheckpointError):
    """A file is missing or is not what was written. Unlike an outage, this is a reason to try an older checkpoint."""


FAILURES = (DamageError, ValueError, CheckpointError)
"""The kinds in which one rank's failure to save or load reaches the others. The last stands for any other error."""


class Folder:
    """A folder, by path or storage URL. It need not exist. Failures raise `CheckpointError` with the file's name.

    `before_change` is called before anything is written, moved or removed, and may raise to prevent that. It passes on
    to the folders inside, and to a `Folder` that is made from this one.
    """

    def __init__(self, path: PathLike, before_change: Callable[[], object] | None = None) -> None:
        self._url = os.fspath(path)
        inherited = path._before_change if isinstance(path, Folder) else lambda: None
        self._before_change: Callable[[], object] = before_change or inherited
        if not self._url:
            raise ValueError("The folder's path is empty. Give a path or a storage URL.")
        try:
            entry = locate(self._url)
        except ImportError as error:
            raise ValueError(f"{self._url} needs a package that is not installed: {error}") from error
        self.is_local = entry.is_local
        self.local_path = Path(entry.path) if entry.is_local else None

    def __str__(self) -> str:
        return self._url

    def __fspath__(self) -> str:
        return self._url

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.address(name), self._before_change)

    def address(self, name: str) -> str:
        """A file's path or URL."""
        return f"{self._url.rstrip('/')}/{name}"

    def _root(self) -> Entry:
        return locate(self.local_path or self._url)  # Looked up each time, since a client does not survive a fork.

    @contextmanager
    def _entry(self, name: str, verb: str) -> Iterator[Entry]:
        if verb not in ("read", "list"):
            self._before_change()
        entry = self._root() / name.lstrip("/")
        entry.fs.invalidate_cache()
        try:
            yield entry
        except CheckpointError:
            raise
        except Exception as error:  # Storage clients have errors of their own, not all of them OSErrors.
            if isinstance(error, FileNotFoundError) and verb == "read":
                raise DamageError(f"{self.address(name)} is missing.") from error
            reason = getattr(error, "strerror", None) or error
            raise CheckpointError(f"Cannot {verb} {self.address(name)}: {reason}") from error

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted."""
        with self._entry("", "list") as entry:
            return entry.names()

    def has(self, name: str) -> bool:
        with self._entry(name, "read") as entry:
            return entry.kind is not None

    def size(self, name: str) -> int:
        with self._entry(name, "read") as entry:
            return int(entry.fs.size(entry.path))

    def read(self, name: str) -> bytes:
        with self._entry(name, "read") as entry:
            return bytes(entry.fs.cat_file(entry.path))

    def read_into(self, name: str, start: int, target: memoryview) -> None:
        """Fills `target` with the file's bytes from `start` on."""
        with self._entry(name, "read") as entry:
            if self.is_local:
                with Path(entry.path).open("rb") as file:
                    file.seek(start)
                    count = file.readinto(target)
            else:
                data = entry.fs.cat_file(entry.path, start=start, end=start + len(target))
                target[: (count := len(data))] = data
        if count != len(target):
            raise DamageError(f"{self.address(name)} is damaged: it ends before byte {start + len(target)}.")

    def chunks(self, name: str) -> Iterator[bytearray]:
        """A file of any size, piece by piece."""
        size = self.size(name)
        for start in range(0, size, _CHUNK_BYTES):
            chunk = bytearray(min(_CHUNK_BYTES, size - start))
            self.read_into(name, start, memoryview(chunk))
            yield chunk

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A file to write. It takes its name when the block ends without an error, whole and durable.

        Each writer has a partial file of its own, so several may write one name at once, and the last to finish wins.
        """
        with self._entry(name, "write") as entry, atomic.create(entry, self._before_change) as file:
            yield file

    def write(self, name: str, data: bytes) -> None:
        """Makes or replaces a file, atomically and durably."""
        with self.create(name) as file:
            file.write(data)

    def touch(self, name: str, data: bytes = b"") -> None:
        """Writes a small file in place, without waiting for the disk. Its name is durable after a `write` here."""
        with self._entry(name, "write") as entry:
            entry.make_parent()
            entry.fs.pipe_file(entry.path, data)

    @contextmanager
    def modify(self, name: str) -> Iterator[IO[bytes]]:
        """A file of a local folder, to append to or to truncate. It is made if it is missing."""
        with self._entry(name, "write") as entry, Path(entry.path).open("ab") as file:
            yield file

    def sync(self) -> None:
        """Makes the folder's own name durable."""
        if self.is_local:
            with self._entry("", "write") as entry:
                for parent in Path(entry.path).parents[:3]:
                    with suppress(PermissionError):  # Then we did not make it.
                        atomic.sync(parent)

    def remove(self, name: str) -> None:
        """Removes a file or a whole folder, if it is there."""
        with self._entry(name, "remove") as entry:
            entry.remove()

    def remove_partials(self, is_ours: Callable[[str], object] = lambda name: True) -> None:
        """Removes the partial files and aborts the uploads of the files directly inside whose names pass `is_ours`.

        The caller must know that nobody is writing those.
        """
        with self._entry("", "clear") as entry:
            for name, partial in atomic.partial_files(entry):
                if is_ours(name):
                    partial.remove()
            atomic.abort_uploads(entry, lambda name: "/" not in name and is_ours(name))

    def move(self, name: str, new_name: str) -> None:
        """Moves a file or a whole folder to a name that is free. An object store copies, and then removes."""
        with self._entry(name, "move") as entry:
            target = self._root() / new_name
            if self.is_local:
                atomic.make_durably(Path(target.path).parent)
            target.make_parent()
            entry.rename(target)
