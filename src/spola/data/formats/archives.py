"""The files in zip and tar archives. Each must be used up before the next is asked for."""

import contextlib
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Self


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
