"""Reads one file by its suffixes: archives, compression, plain text and token ids, and the formats of records."""

import contextlib
import math
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from spola.arguments import argument
from spola.data.formats.compression import ARCHIVE, decompressed
from spola.data.formats.csv_records import csv_records
from spola.data.formats.json_records import read_json
from spola.data.formats.lines import is_text, not_text, read_lines
from spola.data.formats.records import Found, Text, Tokens, read_records
from spola.data.sources.listing import is_data

TokenType = Literal["uint16", "uint32"]


class Reading(NamedTuple):
    """What the user says of the files: the column that holds the content, and the type of a .bin file's ids."""

    column: str | None
    token_type: TokenType | None


_LONGEST_PART = 1 << 16
_DEEPEST_ARCHIVE = 4  # An archive can hold itself.


def _plain_text(stream: IO[bytes], name: str) -> Iterator[str]:
    in_line = False
    for number, part in read_lines(stream, name, _LONGEST_PART):
        if not is_text(part):
            raise ValueError(not_text(name, number))
        if in_line or part.strip():
            yield part
            in_line = not part.endswith("\n")
    if in_line:
        yield "\n"


def _token_file(stream: IO[bytes], name: str, suffix: str, token_type: TokenType | None) -> Tokens:
    if suffix == ".npy":
        formats = np.lib.format
        read_header = (
            formats.read_array_header_1_0 if formats.read_magic(stream)[0] == 1 else formats.read_array_header_2_0
        )
        shape, by_columns, dtype = read_header(stream)
        if dtype.kind not in "iu" or by_columns:
            found = "is stored by columns" if by_columns else f"holds {dtype}"
            raise ValueError(f"{name} {found}, but token ids are integers, stored by rows. Save it so.")
    elif token_type is None:
        raise ValueError(
            f"{name} does not say how wide its token ids are. Give {argument('token_type')} uint16 or uint32."
        )
    else:
        shape, dtype = None, np.dtype(token_type).newbyteorder("<")

    def parts() -> Iterator[NDArray[Any]]:
        size = 0
        while data := stream.read(1 << 20):
            size += len(data)
            yield np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        if size % dtype.itemsize or (shape is not None and size != math.prod(shape) * dtype.itemsize):
            raise ValueError(f"{name} is cut short, or its ids are not {dtype.name}: they take {size} bytes.")

    return Tokens(name, parts(), "<u2" if dtype.itemsize <= 2 else "<u4")


def read_file(raw: IO[bytes], path: str, name: str, reading: Reading, depth: int = 0) -> Iterator[Found]:
    """The items of one file, which lies in `depth` archives. The suffixes of `path` give its compression and format."""
    if archive := ARCHIVE.search(path):
        if depth == _DEEPEST_ARCHIVE:
            raise ValueError(f"{name} lies in {depth} other archives, but that is one too many. Unpack it.")
        members = zip_members(raw, is_nested=depth > 0) if archive[1].lower() == "zip" else tar_members(raw)
        for member, content in members:
            if is_data(member):
                yield from read_file(content, member, f"{member} in {name}", reading, depth + 1)
        return
    with decompressed(raw, path, name) as (stream, suffix):
        yield from _read_format(stream, suffix, name, reading)


def _read_format(stream: IO[bytes], suffix: str, name: str, reading: Reading) -> Iterator[Found]:
    column = reading.column
    if suffix in (".jsonl", ".ndjson", ".json"):
        yield from read_json(stream, name, column)
    elif suffix in (".csv", ".tsv"):
        rows = csv_records(stream, name, column, "\t" if suffix == ".tsv" else ",;\t|")
        yield from read_records(rows, f"{name}, line", column)
    elif suffix == ".parquet":
        from spola.data.formats.arrow_records import read_parquet

        yield from read_parquet(stream, name, column)
    elif suffix in (".npy", ".bin"):
        yield _token_file(stream, name, suffix, reading.token_type)
    else:
        yield Text(name, _plain_text(stream, name))


def zip_members(stream: IO[bytes], *, is_nested: bool) -> Iterator[tuple[str, IO[bytes]]]:
    """In the order of their names."""
    with contextlib.ExitStack() as stack:
        if is_nested:  # A zip is read out of order, and each step back would decompress the outer archive again.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            stream = copy
        archive = stack.enter_context(zipfile.ZipFile(stream))
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if not member.is_dir():
                with archive.open(member) as content:
                    yield member.filename, content


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes any header that it cannot read for the archive's end. Only a block of zeros is that."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"the archive is cut short or damaged ({error})") from None


def tar_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    """In the order stored: in a compressed archive, each step back would decompress it from the start."""
    with tarfile.open(fileobj=stream, tarinfo=_StrictHeader) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
        # Reading on also brings gzip to its checksum.
        while archive.fileobj and (rest := archive.fileobj.read(1 << 20)):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("the archive goes on after its end, so it is damaged, or two were joined")
