"""Fleet's file systems, on the storage layer."""

import os
import posixpath
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from spola.storage import PathLike
from spola.storage.entry import Entry, locate
from spola.storage.writers import new_writer


class FileSystem:
    """Fleet's file operations on any storage that fsspec knows. `options` go to fsspec, such as credentials.

    A path is a whole URL, or lies under `url`, or with no `url` on this machine. Names are never patterns. Failures
    raise OSError, or the storage's own error; none is taken for a missing file.

    Example:
        from spola import fleet

        fs = fleet.FileSystem(f"memory://bucket-{dist.get_rank()}")
        fs.mkdirs("logs/today")
        fs.touch("logs/done")
        assert fs.ls_dir("logs") == (["today"], ["done"])
    """

    def __init__(self, url: str = "", **options: Any) -> None:
        if url and "://" not in url:
            raise ValueError(f"url is {url!r}, but it must start with a protocol, as s3://bucket and file:///data do.")
        self._url, self._options = url, options

    def ls_dir(self, path: PathLike) -> tuple[list[str], list[str]]:
        """The names of the directories and of the files in `path`, sorted. Two empty lists if it is missing."""
        if (kind := (entry := self._entry(path)).kind) not in (None, "directory"):
            raise NotADirectoryError(f"{path} is a file, so it cannot be listed.")
        children = entry.children() if kind else {}
        return [name for name in children if children[name]], [name for name in children if not children[name]]

    def list_dirs(self, path: PathLike) -> list[str]:
        """The names of the directories in `path`."""
        return self.ls_dir(path)[0]

    def is_exist(self, path: PathLike) -> bool:
        """Whether anything is at `path`."""
        return self._entry(path).kind is not None

    def is_file(self, path: PathLike) -> bool:
        """Whether a file is at `path`."""
        return self._entry(path).kind == "file"

    def is_dir(self, path: PathLike) -> bool:
        """Whether a directory is at `path`."""
        return self._entry(path).kind == "directory"

    def mkdirs(self, path: PathLike) -> None:
        """Makes a directory with its parents, unless it is there."""
        self._entry(path).make_directory()

    def delete(self, path: PathLike) -> None:
        """Removes a file or a whole directory, if it is there."""
        self._entry(path).remove()

    def touch(self, path: PathLike, exist_ok: bool = True) -> None:
        """Makes an empty file. One that exists keeps its contents."""
        if (entry := self._entry(path)).kind is None:
            entry.make_parent()
            entry.fs.pipe_file(entry.path, b"")
        elif not exist_ok:
            raise FileExistsError(f"{path} exists already.")

    def mv(self, src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
        """Gives a file or directory the new path `dst`, on the same storage."""
        source, target = self._entry(src), self._entry(dst)
        if source.fs != target.fs:
            raise ValueError(f"{src} and {dst} are on different storage: use download and upload.")
        _check(source, target, overwrite)
        _replace(source, target)

    def upload(self, local_path: PathLike, fs_path: PathLike, *, overwrite: bool = False) -> None:
        """Copies a file or directory to `fs_path`, or into it if that is a directory. A failure changes nothing."""
        source, target = FileSystem()._entry(local_path), self._entry(fs_path)
        _copy(source, target, target.fs.put_file, overwrite)

    def download(self, fs_path: PathLike, local_path: PathLike, *, overwrite: bool = False) -> None:
        """The reverse of `upload`."""
        source, target = self._entry(fs_path), FileSystem()._entry(local_path)
        _copy(source, target, source.fs.get_file, overwrite)

    def cat(self, path: PathLike) -> str:
        """A file's text, as UTF-8."""
        with self.open(path) as file:
            return file.read().decode("utf-8-sig")

    def open(self, path: PathLike) -> IO[bytes]:
        """A file, to read its bytes."""
        entry = self._entry(path)
        entry.fs.invalidate_cache()
        return Path(entry.path).open("rb") if entry.is_local else entry.fs.open(entry.path, "rb")

    def need_upload_download(self) -> bool:
        """Whether its files are elsewhere than on this machine's disks."""
        return self._url.partition("://")[0] not in ("", "file", "local")

    def _entry(self, path: PathLike) -> Entry:
        if "://" in (name := os.fspath(path)):
            return self._connect(name)
        if name and self._url:
            return self._connect(self._url) / name.strip("/")
        return locate(name)

    def _connect(self, url: str) -> Entry:
        ours = not self._url or url.partition("://")[0] == self._url.partition("://")[0]
        return locate(url, **self._options if ours else {})


class LocalFS(FileSystem):
    """The disks of this machine; see `FileSystem`."""

    def __init__(self) -> None:
        super().__init__()


class HDFSClient(FileSystem):
    """HDFS through Arrow's libhdfs, which needs Java and the Hadoop installation at `hadoop_home`; see `FileSystem`.

    In `configs`, "fs.default.name" is the file system's URL, by default that of Hadoop's own settings, and
    "hadoop.job.ugi" is "user,password". All of them reach Hadoop as settings. It connects on first use.
    """

    def __init__(self, hadoop_home: PathLike | None = None, configs: Mapping[str, object] | None = None) -> None:
        settings = {key: str(value) for key, value in (configs or {}).items()}
        url = settings.get("fs.default.name") or settings.get("fs.defaultFS") or "hdfs://"
        user = settings.get("hadoop.job.ugi", "").partition(",")[0].strip()
        options: dict[str, Any] = {"extra_conf": settings} | ({"user": user} if user else {})
        options["replication"] = int(settings.get("dfs.replication", 0))  # Or Arrow asks for 3; 0 is Hadoop's setting.
        super().__init__(url, **options if url.startswith("hdfs://") else {})
        self._home = Path(hadoop_home).expanduser() if hadoop_home else None

    def _connect(self, url: str) -> Entry:
        if url.startswith("hdfs://") and self._home:
            # Arrow finds libhdfs by the first variable, and Java by the second.
            os.environ["HADOOP_HOME"] = str(self._home)
            if "hadoop-common" not in (known := os.environ.get("CLASSPATH", "")):
                jars = subprocess.check_output([self._home / "bin/hadoop", "classpath", "--glob"], text=True).strip()
                os.environ["CLASSPATH"] = f"{jars}:{known}".rstrip(":")
        return super()._connect(url)


def _check(source: Entry, target: Entry, overwrite: bool) -> None:
    if source.kind is None:
        raise FileNotFoundError(f"{source.path} does not exist.")
    settle = os.path.realpath if source.is_local else posixpath.normpath
    first, second = (settle(entry.path).rstrip("/") + "/" for entry in (source, target))
    if source.fs == target.fs and (first.startswith(second) or second.startswith(first)):
        raise ValueError(f"{source.path} cannot take the place of {target.path}, since one holds or is the other.")
    if not overwrite and target.kind is not None:
        raise FileExistsError(f"{target.path} exists already. Pass overwrite=True to replace it.")


def _beside(entry: Entry, suffix: str) -> Entry:
    return entry.parent / f".{new_writer()}.{suffix}"


def _replace(source: Entry, target: Entry) -> None:
    """What the target held is removed only once the source is in its place."""
    target.make_parent()
    if target.kind is None:
        return source.rename(target)
    target.rename(old := _beside(target, "old"))
    try:
        source.rename(target)
    except BaseException:
        old.rename(target)
        raise
    old.remove()


def _copy(source: Entry, target: Entry, copy_file: Callable[[str, str], object], overwrite: bool) -> None:
    if target.kind == "directory":
        target /= posixpath.basename(source.path)
    _check(source, target, overwrite)
    if target.is_flat and source.kind == "file" and target.kind != "directory":
        copy_file(source.path, target.path)  # An object appears whole or not at all.
        return
    (partial := _beside(target, "partial")).make_parent()
    try:
        for one, other in _files(source, partial):
            copy_file(one.path, other.path)
        _replace(partial, target)
    finally:
        partial.remove()


def _files(source: Entry, target: Entry) -> Iterator[tuple[Entry, Entry]]:
    """Each file under `source` with its place under `target`, whose directories this makes."""
    if source.kind != "directory":
        yield source, target
        return
    target.make_directory()
    for name in source.children():
        yield from _files(source / name, target / name)
