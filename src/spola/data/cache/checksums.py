"""Files with a checksum for each block, so that any part can be read and checked without reading the rest.

The checksums lie in a second file, and are followed there by the digest of the whole content.
"""

import os
import weakref
from typing import IO

import xxhash

from spola.storage import DamageError

SUFFIX = ".sums"

_BLOCK = 1 << 14
_SUM = 8  # Bytes.


def write_checksums(data: IO[bytes], sums: IO[bytes]) -> str:
    """Reads `data` from its start, and gives the digest of its content."""
    data.seek(0)
    whole = xxhash.xxh3_128()
    for number, block in enumerate(iter(lambda: data.read(_BLOCK), b"")):
        whole.update(block)
        sums.write(xxhash.xxh3_64_digest(block, number))
    sums.write(whole.hexdigest().encode())
    return whole.hexdigest()


class CheckedReader:
    """Reads a file of `size` bytes whose content has the given `digest`. Threads and forked processes may share it.

    It copies rather than maps, so the bytes that it gives are the ones that it checked, and a file that is cut while
    it is open gives an error, not SIGBUS.
    """

    def __init__(self, path: str, size: int, digest: str) -> None:
        self._size = size
        self._data, self._sums = self._open(path), self._open(path + SUFFIX)
        if os.pread(self._sums, len(digest), -(-size // _BLOCK) * _SUM) != digest.encode():
            raise DamageError("its checksums are cut short, or are those of another file")

    def _open(self, path: str) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def read(self, start: int, size: int) -> memoryview:
        """Fewer bytes only at the end of the file."""
        blocks = range(start // _BLOCK, -(-min(start + size, self._size) // _BLOCK))
        data = memoryview(os.pread(self._data, len(blocks) * _BLOCK, blocks.start * _BLOCK))
        sums = os.pread(self._sums, len(blocks) * _SUM, blocks.start * _SUM)
        for place, number in enumerate(blocks):
            found = xxhash.xxh3_64_digest(data[place * _BLOCK : (place + 1) * _BLOCK], number)
            if found != sums[place * _SUM : (place + 1) * _SUM]:
                raise DamageError(f"the block at byte {number * _BLOCK:,} does not match its checksum")
        return data[start % _BLOCK : start % _BLOCK + size]
