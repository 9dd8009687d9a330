"""Quantises a saved model's plain weights once, into files that every rank and every later run maps."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
import transformers
from torch import Tensor

from spola.data.cache import Facts, cache_folder, cached
from spola.kernels.quantised.codes import Part
from spola.kernels.quantised.rounding import Scheme, as_part, quantise, shapes_of

_VERSION = 1  # Rises whenever a weight gets other codes.
_EXPERTS = 8  # In a file. The files do not follow the layout, so any number of ranks finds them.
_CHECKED_BYTES = 1 << 22

Read = Callable[[slice], Tensor]
"""Gives some of a weight's plain matrices, as [matrices, outputs, inputs]."""


class QuantisedCache:
    def __init__(self, files: Sequence[str], scheme: Scheme, on_miss: Callable[[Path], object]) -> None:
        """`scheme` is what the run asks for. `on_miss` is told the cache's folder before the first piece of work."""
        stamps = [(os.path.realpath(file), (stat := os.stat(file)).st_size, stat.st_mtime_ns) for file in sorted(files)]  # noqa: PTH116
        digest = hashlib.sha256(repr((_VERSION, transformers.__version__, stamps)).encode()).hexdigest()[:32]
        self.folder = cache_folder(None).with_name("quantised") / digest
        self.scheme, self._on_miss, self.has_missed = scheme, on_miss, False

    def parts(self, name: str, shape: Sequence[int], scheme: Scheme, wanted: range, read: Read) -> list[Part]:
        """The `wanted` matrices of the weight `name`, whose `shape` is [matrices, outputs, inputs]."""
        (total, rows, columns), parts, start = shape, [], wanted.start // _EXPERTS * _EXPERTS
        of_codes, of_scales = shapes_of(rows, columns, scheme)
        for first in range(start, wanted.stop, _EXPERTS):
            count = min(_EXPERTS, total - first)
            data = self._mapped(
                [name, list(shape), scheme, first], partial(self._write, scheme, read, slice(first, first + count))
            )
            split = count * math.prod(of_codes)
            codes, scales = (
                data[:split].view(count, *of_codes),
                data[split:].view(torch.bfloat16).view(count, *of_scales),
            )
            parts += [as_part(*pair, columns, scheme) for pair in zip(codes, scales, strict=True)]
        return parts[wanted.start - start : wanted.stop - start]

    def _mapped(self, key: object, build: Callable[[Sequence[IO[bytes]]], Facts]) -> Tensor:
        (file,), _ = cached(self.folder, key, [".bin"], build)
        for start in range(0, file.size, _CHECKED_BYTES):  # This builds a damaged file again.
            file.read(np.dtype(np.uint8), start, _CHECKED_BYTES)
        return torch.from_file(file.path, shared=False, size=file.size, dtype=torch.uint8)

    def _write(self, scheme: Scheme, read: Read, matrices: slice, files: Sequence[IO[bytes]]) -> Facts:
        """All the codes, then all the scales."""
        if not self.has_missed:
            self.has_missed = True
            self._on_miss(self.folder)
        scales = []
        for matrix in read(matrices):
            files[0].write((part := quantise(matrix, scheme)).codes.numpy().data)
            scales.append(part.scales.view(torch.uint8).numpy().data)
        files[0].writelines(scales)
        return {}
