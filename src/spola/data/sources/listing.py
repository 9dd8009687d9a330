"""Which files a folder or a glob stands for."""

import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from spola.compat.filesystems import path_on
from spola.data.cache import TAG
from spola.storage.claim import is_claim

_CLUTTER = {"__pycache__", "__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini"}
_DESCRIPTIONS = {"README.md", "dataset_info.json", "dataset_infos.json"}
# What `spola train` leaves in its folder.
_OF_A_RUN = {
    *("lock", "metrics.jsonl", "exchange.jsonl", "checkpoints", "model", "model.step", "adapter", "report.html"),
    *("tensorboard", "wandb", "wandb.id"),
}


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _CLUTTER  # Office marks an open file with ~$.


def is_data(relative_path: str) -> bool:
    """Whether a file at this path below a folder, or in an archive, is read."""
    parts = PurePosixPath(relative_path).parts
    return not any(map(_is_hidden, parts)) and parts[-1] not in _DESCRIPTIONS


def list_files(fs: Any, path: str, exclude: Sequence[str]) -> list[str] | None:
    """The files that a file's path, a folder or a glob stands for, by name. None if it is none of these."""
    if fs.isfile(path):
        return [path]
    root, pattern = (path, []) if fs.isdir(path) else _split_glob(fs, path)
    if root is None:
        return None
    return sorted(_Search(fs, root.rstrip("/"), pattern, exclude).files())


def _split_glob(fs: Any, path: str) -> tuple[str | None, list[str]]:
    """The folder that a glob starts in, and the rest. A folder that exists is no pattern, whatever its name."""
    parts = path.split("/")
    for place, part in enumerate(parts):
        if glob.has_magic(part) and (place == len(parts) - 1 or not fs.isdir("/".join(parts[: place + 1]))):
            return "/".join(parts[:place]), parts[place:]
    return None, []


class _Search:
    """A search below `root`: for all data, or for what the names in `pattern` match one after the other."""

    def __init__(self, fs: Any, root: str, pattern: list[str], exclude: Sequence[str]) -> None:
        self._fs, self._root, self._pattern = fs, root, pattern
        self._is_local = isinstance(fs, LocalFileSystem)
        self._resolved = functools.cache(self._resolve)
        self._excluded = {self._resolved(path_on(fs, folder)) for folder in exclude}
        self._names = functools.cache(self._list)
        self._enters = functools.cache(self._may_enter)
        self._root_is_a_run = self._resolved(root) in self._excluded or self._is_a_run(root)

    def files(self) -> Iterable[str]:
        matches = re.compile(glob_translate("/".join(self._pattern or ["**"]))).match
        files: dict[tuple[str, str], str] = {}
        for path in sorted(self._walk(self._root, ()) if self._is_local else self._remote_files()):
            relative = path.removeprefix(f"{self._root}/")
            if matches(relative) and (self._pattern or is_data(relative)):
                # A folder that links lead to as well counts once, and under its own name if it has one here.
                folder, _, name = path.rpartition("/")
                real = self._resolved(folder)
                if (real, name) not in files or f"{real}/{name}" == f"{self._resolved(self._root)}/{relative}":
                    files[real, name] = path
        return files.values()

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        """The local files below a folder, also through links. `above` has the real folders that lead to it."""
        real = self._resolved(folder)
        if real in above:
            return
        for name in self._names(folder):
            path = Path(folder or "/", name)
            if not self._takes(folder, name):
                continue
            if path.is_dir():
                if self._may_match(len(above), name) and self._enters(f"{folder}/{name}"):
                    yield from self._walk(f"{folder}/{name}", (*above, real))
            elif path.is_file() or not path.exists():  # A broken link stands for data that is missing, which is said.
                yield f"{folder}/{name}"

    def _remote_files(self) -> Iterator[str]:
        if self._pattern:
            found = self._fs.glob("/".join([glob.escape(self._root), *self._pattern]), detail=True)
        else:
            found = self._fs.find(self._root, detail=True)
        for path, info in found.items():
            names = path.removeprefix(f"{self._root}/").split("/")
            folders = ["/".join([self._root, *names[:depth]]) for depth in range(len(names))]
            is_file = info["type"] == "file" and names[-1]
            if is_file and all(map(self._takes, folders, names)) and all(map(self._enters, folders[1:])):
                yield path

    def _may_match(self, depth: int, name: str) -> bool:
        """Whether anything in the folder `name`, `depth` folders below the root, could match."""
        if not self._pattern or "**" in self._pattern[: depth + 1]:
            return True
        return depth + 1 < len(self._pattern) and fnmatchcase(name, self._pattern[depth])

    def _takes(self, folder: str, name: str) -> bool:
        is_top_of_a_run = folder == self._root and self._root_is_a_run
        if is_top_of_a_run and (name.partition(".after-")[0] in _OF_A_RUN or is_claim(name)):
            return False
        # As in a shell, a pattern finds a hidden name only if it spells out how that starts.
        return not _is_hidden(name) or any(part[:1] == name[0] and fnmatchcase(name, part) for part in self._pattern)

    def _may_enter(self, folder: str) -> bool:
        if self._resolved(folder) in self._excluded:
            return False
        return TAG not in self._names(folder) and not self._is_a_run(folder)

    def _is_a_run(self, folder: str) -> bool:
        """By what only `spola train` writes: the names alone could be those of anyone's data."""
        names = self._names(folder)
        if "checkpoints" in names and {"metrics.jsonl", "exchange.jsonl"} <= set(names):
            return True
        if self._is_local and "lock" in names and (lock := Path(folder or "/", "lock")).is_file():
            with lock.open("rb") as file:
                return re.fullmatch(rb"process \d+ on \S*", file.read(300)) is not None
        return any(map(is_claim, names))

    def _list(self, folder: str) -> list[str]:
        try:
            if self._is_local:
                return os.listdir(folder or "/")  # noqa: PTH208
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(folder, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _resolve(self, folder: str) -> str:
        return (os.path.realpath(folder or "/") if self._is_local else folder).rstrip("/")
