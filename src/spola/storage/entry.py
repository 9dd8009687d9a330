"""A path on an fsspec file system, taken literally.

fsspec reads the argument of `rm`, `mv`, `copy`, `cat`, `get` and `put` as a glob, and parts of a URL as a query or as a
chain of file systems. Only its calls on one file or one listing take a name as it is, so all else is built from those.
"""

import contextlib
import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]

_CHAIN = re.compile(r"::[\w+.-]+://|^(zip|tar)://.*::")  # As in simplecache::s3://bucket and zip://member::archive.
_URL = re.compile(r"(?P<server>[\w+.-]+://(?:(?:(?!::)[^/])*(?:/|\Z))?)(?P<path>.*)", re.DOTALL)


def locate(path: PathLike, **options: Any) -> "Entry":
    """The entry at a local path or a storage URL. `options` go to fsspec."""
    if not (name := os.fspath(path)):
        raise ValueError("The path is empty. Give a path or a storage URL.")
    if _CHAIN.search(name) and "://" in name:
        fs, name = fsspec.url_to_fs(name, **options)
    elif url := _URL.fullmatch(name):
        if fsspec.get_filesystem_class(name.partition("://")[0]).async_impl:
            options = {"use_listings_cache": False} | options  # Other threads and ranks write too.
        # fsspec parses the server's part with a plain name in place of the path, and so never sees the real one.
        stand_in = "x" if url["path"] else ""
        fs, parsed = fsspec.url_to_fs(url["server"] + stand_in, **options)
        name = parsed.removesuffix(stand_in) + url["path"]
    else:
        fs, name = LocalFileSystem(), str(Path(name).expanduser().absolute())
    return Entry(fs, name.rstrip("/") or "/")


@dataclass(frozen=True)
class Entry:
    """A file, a directory or a free name. Failures raise the storage's own errors."""

    fs: Any
    path: str

    def __post_init__(self) -> None:
        if self.is_s3 and "?versionId=" in self.path:
            raise ValueError(f"{self.path} has ?versionId= in it, where s3fs would cut the name off. Use another name.")

    def __truediv__(self, name: str) -> "Entry":
        return Entry(self.fs, posixpath.join(self.path, name)) if name else self

    @property
    def parent(self) -> "Entry":
        return Entry(self.fs, posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_s3(self) -> bool:
        return "s3a" in self.fs.protocol

    @property
    def is_flat(self) -> bool:
        """An object store has no directories and no rename, and an object appears whole or not at all."""
        return bool(self.fs.async_impl)

    @property
    def kind(self) -> str | None:
        """fsspec's `exists` and `isdir` would take any error for absence."""
        self.fs.invalidate_cache()
        try:
            return str(self.fs.info(self.path)["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self) -> list[str]:
        """What lies directly inside, sorted. A file or a free name has nothing inside."""
        self.fs.invalidate_cache()
        try:
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        except FileNotFoundError:
            return []
        return sorted(map(posixpath.basename, paths - {self.path}))

    def children(self) -> dict[str, bool]:
        """Whether each is a directory, by name."""
        self.fs.invalidate_cache()
        found = {}
        for info in self.fs.ls(self.path, detail=True):
            if (path := info["name"].rstrip("/")) != self.path:
                kind = Entry(self.fs, path).kind if info.get("islink") else info["type"]
                found[posixpath.basename(path)] = kind == "directory"
        return dict(sorted(found.items()))

    def make_directory(self) -> None:
        if not self.is_flat:
            self.fs.makedirs(self.path, exist_ok=True)
        elif (kind := self.kind) is None:
            self.fs.pipe_file(f"{self.path}/", b"")  # The marker that Hadoop and the stores' consoles write too.
        elif kind != "directory":
            raise FileExistsError(f"{self.path} is a file, so it cannot be made a directory.")

    def make_parent(self) -> None:
        if not self.is_flat:
            self.parent.make_directory()

    def remove(self) -> None:
        """Removes a file or a whole directory, if it is there."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if isinstance(self.fs, LocalFileSystem | ArrowFSWrapper):  # Their `rm` is the system's, with no glob.
                self.fs.rm(self.path, recursive=True)
            elif self.kind != "directory" or self._is_link():
                self.fs.rm_file(self.path)
            elif self.is_flat:
                for path in self.fs.find(self.path):
                    self.fs.rm_file(path)
            else:
                for name in self.names():
                    (self / name).remove()
                self.fs.rmdir(self.path)

    def _is_link(self) -> bool:
        return not self.is_flat and bool(self.fs.info(self.path).get("islink"))

    def copy(self, target: "Entry") -> None:
        """Copies a file or a whole directory within its file system."""
        if self.kind != "directory":
            self.fs.cp_file(self.path, target.path)
        elif not self.is_flat:
            target.make_directory()
            for name in self.names():
                (self / name).copy(target / name)
        else:
            for path in self.fs.find(self.path):
                copy = target.path + path.removeprefix(self.path)
                if path.endswith("/"):  # A directory's marker, whose slash cp_file would drop.
                    self.fs.pipe_file(copy, b"")
                else:
                    self.fs.cp_file(path, copy)

    def rename(self, target: "Entry") -> None:
        """Where the storage cannot rename, everything is copied before anything is removed."""
        if self.is_flat or type(self.fs).mv is fsspec.AbstractFileSystem.mv:
            self.copy(target)
            self.remove()
        else:
            self.fs.mv(self.path, target.path, recursive=True)
