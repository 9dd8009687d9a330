"""From what the user typed to the files, or the Hub data set, that it stands for."""

import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from spola.data.formats.readers import Reading, read_file
from spola.data.formats.records import Found
from spola.data.sources.hub import HubDataset, parse_hub_name
from spola.data.sources.listing import list_files

_VALIDATORS = ("ETag", "Content-MD5", "Digest", "Last-Modified")


@dataclass(frozen=True)
class File:
    """A file on any storage. `stamp` changes whenever its content may have."""

    name: str
    stamp: str
    size: int
    fs: Any
    path: str

    @property
    def key(self) -> tuple[str, ...]:
        return self.name, self.stamp

    def items(self, reading: Reading) -> Iterator[Found]:
        file_name = self.path.partition("?")[0] if "://" in self.path else self.path  # Less a web address's query.
        # A network client does not survive a fork. fsspec gives the same object again, or a new one in a new process.
        fs = type(self.fs)(*self.fs.storage_args, **self.fs.storage_options)
        with fs.open(self.path, "rb") as stream:
            yield from read_file(stream, file_name, self.name, reading)


Source = File | HubDataset


def _stamp(info: dict[str, Any]) -> str:
    """An HTTP file's `url` is the one after redirects, which may be signed anew each time."""
    stable = {key: value for key, value in info.items() if key != "url"}
    if "url" in info and not any(key in info for key in _VALIDATORS):
        stable["url"] = str(info["url"]).partition("?")[0]
    return repr(sorted(stable.items()))


def _find_files(source: str, exclude: Sequence[str]) -> list[File]:
    fs, path = (LocalFileSystem(), os.path.abspath(source)) if os.path.exists(source) else fsspec.url_to_fs(source)  # noqa: PTH100, PTH110
    fs.invalidate_cache()
    paths = list_files(fs, path, exclude)
    if paths is None:
        raise ValueError(f"The data {source} does not exist. Give a file, a folder, a glob, a URL or a Hub data set.")
    if not paths:
        raise ValueError(f"The data {source} holds no files, other than hidden ones and those of runs and caches.")
    files = []
    for found in paths:
        local = isinstance(fs, LocalFileSystem)
        info = fs.info(os.path.realpath(found) if local else found)
        name = found if local else fs.unstrip_protocol(found)
        files.append(File(name, _stamp(info), info["size"] or 0, fs, found))
    return files


def find(source: str, exclude: Sequence[str] = ()) -> list[Source]:
    """What a path, folder, glob, URL or Hub name stands for, in the order of the names. `exclude` lists folders."""
    if not source:
        raise ValueError("The data's path is empty. Give a file, a folder, a glob, a URL or a Hub data set.")
    if hub := parse_hub_name(source):
        return [hub]
    try:
        return [*_find_files(source, exclude)]
    except (OSError, ImportError) as error:
        raise ValueError(f"The data {source} cannot be read: {error}") from error


def standard_library() -> list[str]:
    """The .py files of this Python's standard library, less its tests: a corpus that needs no download."""
    files = []
    for folder, children, names in os.walk(sysconfig.get_path("stdlib")):
        children[:] = [c for c in children if c.isidentifier() and c not in ("test", "tests", "idle_test")]
        files += [f"{folder}/{name}" for name in names if name.endswith(".py") and not name.startswith("_sysconfig")]
    return sorted(files)
