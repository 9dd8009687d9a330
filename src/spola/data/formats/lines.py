"""The lines of a text file."""

import io
import re
from collections.abc import Iterator
from typing import IO

# Undecodable bytes arrive as lone surrogates.
_UNDECODABLE = re.compile("[\ud800-\udfff]")


def read_lines(stream: IO[bytes], name: str, limit: int = -1) -> Iterator[tuple[int, str]]:
    """Numbered lines that end in \\n whatever the file uses. One longer than `limit` comes in parts.

    A line may hold bytes that are no UTF-8: `is_text` tells, so that the caller can give up one record and not all.
    """
    with io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape") as text:
        number = 1
        while line := text.readline(limit):
            if "\0" in line:
                raise ValueError(not_text(name, number, " (it holds a NUL byte, as binary files and UTF-16 do)"))
            yield number, line.removeprefix("\ufeff")  # Files that were joined with `cat` keep their marks.
            number += line.endswith("\n")


def is_text(line: str) -> bool:
    return line.isascii() or not _UNDECODABLE.search(line)


def not_text(name: str, number: int, sign: str = "") -> str:
    return f"{name}, line {number}: this is not UTF-8 text{sign}. Save it as UTF-8, or leave it out."
