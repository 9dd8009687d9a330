"""The cache's files while they are written. Each writer has its own, so that none depends on a lock."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from spola.storage.writers import WRITER, has_ended, new_writer

_ABANDONED_AFTER = 3600  # Seconds in which a writer has written to none of its files.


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
    """Removes the files of writers that have died on this host, or have long been silent on any."""
    writers = defaultdict(list)
    for path in folder.glob("*.partial"):
        writers[path.name.partition(".")[0]].append(path)
    for writer, paths in writers.items():
        with contextlib.suppress(OSError):  # The writer has just finished, or the files are another user's.
            is_silent = time.time() - max(path.stat().st_mtime for path in paths) > _ABANDONED_AFTER
            if is_silent or (re.fullmatch(WRITER, writer) and has_ended(writer)):
                for path in paths:
                    path.unlink()
