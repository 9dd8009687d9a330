"""MultiSlot text, and the tensors that it becomes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spola import _core

_DTYPES = {"int64": torch.int64, "uint64": torch.int64, "float32": torch.float32}
_COUNT, _SIZE, _VALUE, _EXTRA = 1, 2, 3, 4  # The parser's faults.


@dataclass(frozen=True)
class Slot:
    """One entry of `use_var`: "int64" or "float32" values, any number of them a sample, or exactly `size`.

    A batch holds a `Bags` for a slot of any length, and a tensor [B, size] for one with a `size`.
    """

    name: str
    dtype: torch.dtype | str = torch.int64
    size: int | None = None

    def __post_init__(self) -> None:
        if (dtype := _DTYPES.get(str(self.dtype).removeprefix("torch."))) is None:
            raise ValueError(f"The slot {self.name!r} has the type {self.dtype}, but slots are int64 or float32.")
        if self.size is not None and operator.index(self.size) < 1:
            raise ValueError(f"The slot {self.name!r} has the size {self.size}, but it must be at least 1, or None.")
        object.__setattr__(self, "dtype", dtype)


class Bags(NamedTuple):
    """A slot of B samples, in the order of `EmbeddingBag`'s arguments: `embedding(*bags)`."""

    values: Tensor
    """All samples' values, end to end."""
    offsets: Tensor
    """Where each sample's begin: int64 [B]."""


Batch = dict[str, Tensor | Bags]


class LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


@dataclass(frozen=True)
class Samples:
    """For each slot: the values, and the B + 1 bounds of the samples among them."""

    values: list[NDArray[Any]]
    bounds: list[NDArray[np.int64]]

    def __len__(self) -> int:
        return len(self.bounds[0]) - 1

    @classmethod
    def parse(cls, text: bytes, slots: Sequence[Slot]) -> tuple[Self, int]:
        """The samples of whole lines, and the number of lines."""
        kinds = [(slot.dtype == torch.float32, slot.size or 0) for slot in slots]
        columns, lines, fault, slot, at = _core.parse_slots(
            (np.frombuffer(text, np.uint8).ctypes.data, len(text)), kinds
        )
        if fault == _EXTRA and text[at - 1 : at] == b"\r":
            raise LineError(lines + 1, r"it goes on after a carriage return. Use the pipe_command tr '\r' '\n'")
        if fault:
            raise LineError(lines + 1, _explain(fault, slots, slot, text[at : at + 60]))
        values = [
            np.frombuffer(data, np.float32 if real else np.int64)
            for (data, _), (real, _) in zip(columns, kinds, strict=True)
        ]
        return cls(values, [np.frombuffer(bounds, np.int64) for _, bounds in columns]), lines

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        values = [np.concatenate(column) for column in zip(*(part.values for part in parts), strict=True)]
        counts = [
            np.concatenate([[0], *map(np.diff, column)])
            for column in zip(*(part.bounds for part in parts), strict=True)
        ]
        return cls(values, [column.cumsum() for column in counts])

    def cut(self, start: int, end: int) -> "Samples":
        bounds = [column[start : end + 1] for column in self.bounds]
        values = [column[span[0] : span[-1]] for column, span in zip(self.values, bounds, strict=True)]
        return Samples(values, [span - span[0] for span in bounds])

    def batch(self, slots: Sequence[Slot]) -> Batch:
        return {
            slot.name: torch.from_numpy(values.reshape(-1, slot.size))
            if slot.size
            else Bags(torch.from_numpy(values), torch.from_numpy(bounds[:-1]))
            for slot, values, bounds in zip(slots, self.values, self.bounds, strict=True)
        }


def _explain(fault: int, slots: Sequence[Slot], number: int, rest: bytes) -> str:
    word = next(iter(rest.partition(b"\n")[0].split()), b"")
    shown = repr(word.decode(errors="replace"))
    if b"\0" in word or b"\x1f" in word or "\ufffd" in shown:
        return f"{shown} is not plain text. Unpack or recode the file with a pipe_command, such as zcat or iconv"
    if fault == _EXTRA:
        return (
            f"{shown} follows the last of the {len(slots)} slots. Check the counts, and that use_var lists every slot"
        )
    slot = slots[number]
    where = f"the slot {slot.name!r} (number {number + 1} of {len(slots)})"
    if not word:
        return f"it ends {'before' if fault == _COUNT else 'within'} {where}. Each slot is a count and that many values"
    if fault == _SIZE:
        return f"{where} has the count {word.decode()}, but its size is {slot.size}"
    kind = "float32 number" if slot.dtype == torch.float32 else "whole number of 64 bits"
    return f"{where} has {shown} in place of {'its count' if fault == _COUNT else f'a {kind}'}"
