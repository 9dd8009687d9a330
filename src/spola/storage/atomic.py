"""Writes a file so that it appears whole or not at all, and clears away what killed writers have left."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

from spola.storage.entry import Entry
from spola.storage.writers import WRITER, is_abandoned, new_writer

_PARTIAL = re.compile(rf"(?P<name>.+?)(\.(?P<writer>{WRITER}))?\.partial", re.DOTALL)


def create(entry: Entry, before_commit: Callable[[], object]) -> AbstractContextManager[IO[bytes]]:
    """A file to write. It takes its name after the block and `before_commit`, unless one of them raises."""
    if entry.is_flat:
        return _upload(entry, before_commit)
    partial = Entry(entry.fs, f"{entry.path}.{new_writer()}.partial")
    return (_write_to_disk if entry.is_local else _write_and_rename)(entry, partial, before_commit)


@contextmanager
def _upload(entry: Entry, before_commit: Callable[[], object]) -> Iterator[IO[bytes]]:
    file = entry.fs.open(entry.path, "wb")
    try:
        yield file
        before_commit()
        file.close()
    except BaseException:
        file.closed = True  # Closing would send what is left in the buffer.
        with suppress(Exception):  # The first error says more.
            file.discard()
        raise


@contextmanager
def _write_and_rename(entry: Entry, partial: Entry, before_commit: Callable[[], object]) -> Iterator[IO[bytes]]:
    partial.make_parent()
    try:
        with entry.fs.open(partial.path, "wb") as file:
            yield file
        before_commit()
        partial.rename(entry)
    finally:
        partial.remove()


@contextmanager
def _write_to_disk(entry: Entry, partial: Entry, before_commit: Callable[[], object]) -> Iterator[IO[bytes]]:
    target, path = Path(entry.path), Path(partial.path)
    make_durably(path.parent)
    try:
        with path.open("xb") as file:
            _remove_abandoned(target, now=os.fstat(file.fileno()).st_mtime)
            yield file
            file.flush()
            os.fsync(file.fileno())
        before_commit()
        path.replace(target)
    finally:
        path.unlink(missing_ok=True)
    sync(path.parent)


def _remove_abandoned(target: Path, now: float) -> None:
    """Removes the partial files of `target` that nobody writes any more. `now` is by the file system's own clock."""
    with suppress(OSError):  # Their writer or another may be quicker, or they may be another user's.
        for name in os.listdir(target.parent):  # noqa: PTH208
            if name.startswith(target.name) and (match := _PARTIAL.fullmatch(name)) and match["name"] == target.name:
                path = target.with_name(name)
                if is_abandoned(match["writer"] or "", now - path.stat().st_mtime):
                    path.unlink()


def partial_files(folder: Entry) -> Iterator[tuple[str, Entry]]:
    """The partial files directly in `folder`, each after the name that it was to take."""
    for name in () if folder.is_flat else folder.names():
        if match := _PARTIAL.fullmatch(name):
            yield match["name"], folder / name


def abort_uploads(folder: Entry, is_wanted: Callable[[str], object]) -> None:
    """Aborts S3's unfinished multipart uploads, which no listing shows, by their names relative to `folder`."""
    if not folder.is_s3:
        return
    bucket, key, _ = folder.fs.split_path(folder.path)
    prefix = posixpath.join(key, "")
    page: dict[str, str] = {}
    with suppress(OSError):  # Keys that may write need not have the right to list or abort uploads.
        while True:
            reply = folder.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **page)
            for upload in reply.get("Uploads", ()):
                if upload["Key"].startswith(prefix) and is_wanted(upload["Key"].removeprefix(prefix)):
                    folder.fs.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
            if not reply.get("IsTruncated"):
                return
            page = {"KeyMarker": reply["NextKeyMarker"], "UploadIdMarker": reply["NextUploadIdMarker"]}


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_durably(folder: Path) -> None:
    if not folder.is_dir():
        make_durably(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)
