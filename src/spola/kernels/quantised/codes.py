"""Matrices of codes with a scale for each block, as csrc/quantised reads them, and the reference for their values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from spola import _core
from spola.kernels.native import stack
from spola.memory.tensors import TYPES

Code = Literal["int8", "int4", "e2m1", "e4m3"]
BITS: dict[Code, int] = {"int8": 8, "int4": 4, "e2m1": 4, "e4m3": 8}
RUN = 32
"""Weights of a row that the core widens at once. Blocks and slices that cut a run are read an element at a time."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)


@dataclass(frozen=True, eq=False)
class Part:
    """Some `rows` and `columns` of one saved matrix. A weight is the float32 product of its code's value and its scale.

    Of two codes in a byte, the lower bits come first. int4 stands for its code minus 8.
    """

    code: Code
    codes: Tensor
    """uint8 [rows, bytes]."""
    scales: Tensor
    """[blocks down, blocks across]. uint8 is e8m0: two to the power of itself minus 127."""
    block: tuple[int, int]
    rows: range
    columns: range

    def __post_init__(self) -> None:
        needed = self.rows.stop, -(-self.columns.stop * BITS[self.code] // 8)
        blocks = -(-self.rows.stop // self.block[0]), -(-self.columns.stop // self.block[1])
        for tensor, types, shape in ((self.codes, (torch.uint8,), needed), (self.scales, _SCALE_TYPES, blocks)):
            is_whole = tensor.ndim == 2 and tensor.shape[0] >= shape[0] and tensor.shape[1] >= shape[1]
            if tensor.dtype not in types or not is_whole or (tensor.stride(1) != 1 and tensor.shape[1] > 1):
                raise ValueError(
                    f"{self.rows.stop} x {self.columns.stop} weights of {self.code} in blocks of {list(self.block)} do "
                    f"not fit codes of {self.codes.dtype}{list(self.codes.shape)} and scales of "
                    f"{self.scales.dtype}{list(self.scales.shape)}."
                )

    def cut(self, rows: slice = slice(None), columns: slice = slice(None)) -> "Part":
        """Its tensors keep only the blocks that are needed, so that only those move to a device."""
        own_rows, own_columns, bits = self.rows[rows], self.columns[columns], BITS[self.code]
        (high, wide), stop = self.block, own_columns.stop
        down, across = own_rows.start // high, own_columns.start // wide if wide % 2 == 0 else 0
        top, left = down * high, across * wide
        return replace(
            self,
            codes=self.codes[top : own_rows.stop, left * bits // 8 : -(-stop * bits // 8)],
            scales=self.scales[down : -(-own_rows.stop // high), across : -(-stop // wide)],
            rows=range(own_rows.start - top, own_rows.stop - top),
            columns=range(own_columns.start - left, stop - left),
        )

    def gather(self, rows: Tensor) -> "Part":
        rows = rows + self.rows.start
        codes, scales = self.codes.index_select(0, rows), self.scales.index_select(0, rows // self.block[0])
        return Part(self.code, codes, scales, (1, self.block[1]), range(len(rows)), self.columns)

    def to(self, device: torch.device) -> "Part":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def widen_reference(self) -> Tensor:
        """float32, on any device."""
        codes, device = self.codes[self.rows.start : self.rows.stop], self.codes.device
        if BITS[self.code] == 8:
            values = codes.view(torch.int8 if self.code == "int8" else torch.float8_e4m3fn).float()
        else:
            table = range(-8, 8) if self.code == "int4" else (*_E2M1, *(-value for value in _E2M1))
            nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
            values = torch.tensor(table, dtype=torch.float32, device=device)[nibbles.int()]
        scales = (self.scales.view(torch.float8_e8m0fnu) if self.scales.dtype == torch.uint8 else self.scales).float()
        down, across = (
            torch.arange(span.start, span.stop, device=device) // size
            for span, size in zip((self.rows, self.columns), self.block, strict=True)
        )
        return values[:, self.columns.start : self.columns.stop] * scales[down][:, across]

    def native(self) -> _core.Part:
        codes, scales = self.codes, self.scales
        return _core.Part(
            _core.Code[self.code],
            (codes.data_ptr(), codes.stride(0)),
            (scales.data_ptr(), TYPES[scales.dtype], scales.stride(0)),
            self.block,
            (self.rows.start, len(self.rows)),
            (self.columns.start, len(self.columns)),
        )


@dataclass(frozen=True, eq=False)
class Matrices:
    """One for each expert, of parts that lie each below the one before. They never change."""

    parts: Sequence[Sequence[Part]]
    rows: int
    columns: int
    device: torch.device

    def __deepcopy__(self, _memo: object) -> "Matrices":
        return self

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for own in self.parts for part in own for tensor in (part.codes, part.scales))

    def cut(self, axis: int, span: range) -> "Matrices":
        """Some experts, rows or columns. A span of the last two must not be empty."""
        where = slice(span.start, span.stop)
        if axis == 0:
            return replace(self, parts=self.parts[where])
        if axis == 1:
            return replace(self, parts=[list(_rows_of(own, span)) for own in self.parts], rows=len(span))
        return replace(self, parts=[[part.cut(columns=where) for part in own] for own in self.parts], columns=len(span))

    def to(self, device: torch.device) -> "Matrices":
        return replace(self, parts=[[part.to(device) for part in own] for own in self.parts], device=device)

    @cached_property
    def native(self) -> _core.QuantisedStack:
        if self.device.type != "cpu":
            raise ValueError(f"Quantised weights are on {self.device}, but the core reads only those on the CPU.")
        return _core.QuantisedStack([[part.native() for part in own] for own in self.parts])

    def widen(self, dtype: torch.dtype, lanes: int = 16) -> Tensor:
        """[experts, rows, columns], in float32, bfloat16 or float16."""
        out = torch.empty(len(self.parts), self.rows, self.columns, dtype=dtype, device=self.device)
        if out.is_cpu and out.numel():
            self.native.widen(stack(out), torch.get_num_threads(), lanes)
        elif not out.is_meta:
            self.widen_reference(out)
        return out

    def widen_reference(self, out: Tensor) -> Tensor:
        for matrix, own in zip(out, self.parts, strict=True):
            for target, part in zip(matrix.split([len(part.rows) for part in own]), own, strict=True):
                target.copy_(part.widen_reference())
        return out


def _rows_of(parts: Sequence[Part], span: range) -> Iterator[Part]:
    first = 0
    for part in parts:
        if part.rows[rows := slice(max(0, span.start - first), max(0, span.stop - first))]:
            yield part.cut(rows)
        first += len(part.rows)
