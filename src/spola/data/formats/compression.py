"""Compressed files, and errors that name the file at fault."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from fsspec.compression import compr
from fsspec.utils import infer_compression

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.\w+)$", re.IGNORECASE)


@contextlib.contextmanager
def decompressed(raw: IO[bytes], path: str, name: str) -> Iterator[tuple[IO[bytes], str]]:
    """The content by the last suffix of `path`, which must be read to its end, and the suffix of its format."""
    if ARCHIVE.search(path):
        raise ValueError(f"{name} is an archive. Unpack it.")
    file_name = PurePosixPath(path.lower())
    compression = infer_compression(file_name.name)
    if compression is None and file_name.suffix in (".zst", ".lz4"):
        package = "backports.zstd" if file_name.suffix == ".zst" else "lz4"
        raise ValueError(f"{name} needs a package to decompress it: pip install {package}")
    suffix = (file_name.with_suffix("") if compression else file_name).suffix
    with compr[compression](raw, mode="rb") as stream:
        yield stream, suffix
        # gzip takes an empty file for an empty text, and bzip2 and xz stop without a word at a damaged later stream.
        if compression and suffix != ".parquet" and ((raw.seekable() and raw.tell() == 0) or raw.read(1)):
            raise ValueError(f"{name} cannot be decompressed to its end, so it is cut short or damaged. Copy it again.")


@contextlib.contextmanager
def naming_failures(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each storage client and each codec has errors of its own.
        if type(error) is ValueError and name in str(error):
            raise
        raise ValueError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error
