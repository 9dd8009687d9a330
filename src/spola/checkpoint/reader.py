"""Reads any part of a saved tensor, whatever the layout that wrote it."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from spola.checkpoint.local_blocks import LocalPart, whole
from spola.checkpoint.manifest import MANIFEST, Box, read_manifest, tiles
from spola.checkpoint.tensorfile import CHUNK, DTYPES, bytes_of, check_file, read_chunks
from spola.resharding import Block
from spola.storage import DamageError, Folder

_REQUESTS_AT_ONCE = 16


class Reader:
    """A complete checkpoint. Every byte that it gives has matched its checksum."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.tensors: dict[str, Any] = self.manifest["tensors"]

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.tensors[key]["shape"])

    def dtype(self, key: str) -> torch.dtype:
        return DTYPES[self.tensors[key]["dtype"]]

    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of what loading the model and optimizer would leave unread."""
        for name, entry in list(self.manifest["files"].items())[rank::ranks]:
            check_file(self.folder, name, entry)
        for key in [key for key in self.tensors if key.startswith(("file/", "random/"))][rank::ranks]:
            self.read(key)

    def read(self, key: str, share: LocalPart | None = None) -> torch.Tensor:
        """A rank's share of a tensor, or all of it, on the CPU."""
        share = share or whole(self.shape(key))
        local = torch.empty(share.local_shape, dtype=self.dtype(key), device="cpu")
        for block in share.blocks:
            self._fill(key, block, local[block.local_slices])
        return local

    def read_or_meta(self, key: str, meta: bool) -> torch.Tensor:
        """A whole tensor, or with `meta` only its shape and type."""
        return torch.empty(self.shape(key), dtype=self.dtype(key), device="meta") if meta else self.read(key)

    def files(self) -> dict[str, bytes]:
        """The config's and the tokenizer's files, by name."""
        files = {key.removeprefix("file/"): key for key in self.tensors if key.startswith("file/")}
        if outside := [name for name in files if ".." in name.split("/")]:
            raise ValueError(f"{self.folder} holds a file named {outside[0]}, which would lie outside an export.")
        return {name: bytes(bytes_of(self.read(key))) for name, key in files.items()}

    def read_many(self, wanted: Sequence[tuple[str, LocalPart | None]]) -> list[torch.Tensor]:
        if self.folder.is_local:
            return [self.read(key, share) for key, share in wanted]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(lambda item: self.read(*item), wanted))

    def _fill(self, key: str, wanted: Block, target: torch.Tensor) -> None:
        filled: list[Box] = []
        for saved in self.tensors[key]["blocks"]:
            low = list(map(max, wanted.offset, saved["offset"]))
            ends = zip(wanted.offset, wanted.size, saved["offset"], saved["size"], low, strict=True)
            size = tuple(min(a + n, b + m) - start for a, n, b, m, start in ends)
            if min(size, default=1) > 0:
                there = tuple(start - at for start, at in zip(low, saved["offset"], strict=True))
                here = tuple(start - at for start, at in zip(low, wanted.offset, strict=True))
                overlap = Block(there, size, here)
                self._copy(saved, overlap, target[overlap.local_slices])
                filled.append((here, size))
        if not tiles(filled, wanted.size):
            raise DamageError(
                f"{self.folder.address(MANIFEST)} is damaged: its blocks do not fill every element of {key} once."
            )

    def _copy(self, saved: Mapping[str, Any], part: Block, target: torch.Tensor) -> None:
        """Copies `part` of a saved block, reading only the chunks that its rows touch."""
        if list(part.size) == saved["size"] and target.is_contiguous():
            read_chunks(self.folder, saved["file"], saved["start"], saved["checksums"], bytes_of(target))
            return
        rows, *rest = saved["size"]
        row_bytes = math.prod(rest) * target.itemsize
        start, end = part.offset[0] * row_bytes, (part.offset[0] + part.size[0]) * row_bytes
        first, last = start - start % CHUNK, min(end + -end % CHUNK, rows * row_bytes)
        chunks = torch.empty(last - first, dtype=torch.uint8, device="cpu")
        checksums = saved["checksums"][first // CHUNK :]
        read_chunks(self.folder, saved["file"], saved["start"] + first, checksums, bytes_of(chunks))
        values = chunks[start - first : end - first].view(target.dtype).view(part.size[0], *rest)
        target.copy_(values[(slice(None), *part.slices[1:])])
