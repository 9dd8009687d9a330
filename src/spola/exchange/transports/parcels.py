"""What a rank sends to a host in one round of the relay, in bytes.

label   int64: the head; each load's bytes a row; each load's rows for each rank of the host; each load's number of
        distinct rows, or -1 if they come as they are
loads   for each, an int64 index into the distinct rows, if there are such, and then the rows
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spola.exchange.transports.carrier import HEAD_WORDS, Integers, Load
from spola.kernels.rows import native
from spola.memory.tensors import Span, row_bytes, row_spans, spans

LOADS = 3
"""The most in a round."""
COUNTS = HEAD_WORDS + LOADS
"""Where the counts begin in a label."""

_PIECE = 1 << 20  # Bytes that are gathered at a time. They travel while the next are gathered.


class Parcel(NamedTuple):
    label: Integers
    parts: list[list[Span]]
    """For each load, the rows for each rank of the host."""
    memory: list[Tensor]


@dataclass(frozen=True, slots=True)
class _Section:
    """`rows[index]`, not gathered yet, or else `rows`."""

    rows: Tensor
    index: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes if self.index is None else len(self.index) * row_bytes(self.rows)


class Packer:
    def __init__(self, head: Integers, loads: Sequence[Load]) -> None:
        self._loads, self._widths = loads, [row_bytes(load.rows) for load in loads]
        self._start = np.concatenate([head, np.array(self._widths + [0] * (LOADS - len(loads)), np.int64)])
        self._firsts = [list(itertools.accumulate(load.sent, initial=0)) for load in loads]

    def pack(self, host: list[int], own: int) -> Parcel:
        """For the host of the rank `own`, whose rows are counted and left out."""
        parts, memory = [], []
        for load, width, first in zip(self._loads, self._widths, self._firsts, strict=True):
            ranges = [(first[rank], first[rank + (rank != own)]) for rank in host]
            if load.index is None or host == [own]:  # Nothing to gather.
                parts.append([(load.rows.data_ptr() + a * width, (b - a) * width) for a, b in ranges])
            else:
                memory.append(native.gather_rows(load.rows, torch.cat([load.index[a:b] for a, b in ranges])))
                parts.append(row_spans(memory[-1], [b - a for a, b in ranges]))
        return Parcel(self._label(host, [-1] * LOADS), parts, memory)

    def stream(self, host: list[int]) -> tuple[int, Iterator[list[Tensor]]]:
        """For another host: the parcel's bytes, and its pieces, each made when it is asked for. Equal rows go once."""
        sections, distinct = [], [-1] * LOADS
        for number, (load, width, first) in enumerate(zip(self._loads, self._widths, self._firsts, strict=True)):
            ranges = [(first[rank], first[rank + 1]) for rank in host]
            if len(host) > 1 and load.identities is not None and width:
                places = np.concatenate([np.arange(*pair) for pair in ranges])
                _, kept, inverse = np.unique(load.identities.numpy()[places], return_index=True, return_inverse=True)
                chosen = torch.from_numpy(places[kept])
                index = chosen if load.index is None else load.index[chosen]
                sections += [_Section(torch.from_numpy(inverse)), _Section(load.rows, index)]
                distinct[number] = len(kept)
            elif load.index is None:
                sections += [_Section(load.rows[a:b]) for a, b in ranges]
            else:
                sections += [_Section(load.rows, load.index[a:b]) for a, b in ranges]
        sections.insert(0, _Section(torch.from_numpy(self._label(host, distinct))))
        return sum(section.nbytes for section in sections), _pieces(sections)

    def _label(self, host: list[int], distinct: list[int]) -> Integers:
        counts = [load.sent[rank] for load in self._loads for rank in host]
        unused = [0] * (LOADS - len(self._loads)) * len(host)
        return np.concatenate([self._start, np.array(counts + unused + distinct, np.int64)])

    def keep(self, number: int, rank: int, room: Tensor) -> None:
        """Writes a load's rows for `rank` there."""
        load, own = self._loads[number], slice(*self._firsts[number][rank : rank + 2])
        if load.index is None:
            room.copy_(load.rows[own])
        else:
            native.gather_rows(load.rows, load.index[own], room)


def _pieces(sections: list[_Section]) -> Iterator[list[Tensor]]:
    piece, gathered = [], 0
    for section in sections:
        if not section.nbytes:
            continue
        if section.index is None:
            piece.append(section.rows)
            continue
        at_once = -(-_PIECE // row_bytes(section.rows))
        for start in range(0, len(section.index), at_once):
            if gathered >= _PIECE:
                yield piece
                piece, gathered = [], 0
            piece.append(native.gather_rows(section.rows, section.index[start : start + at_once]))
            gathered += piece[-1].nbytes
    yield piece


def _label_of(arrived: Tensor, ranks: int) -> Integers:
    return arrived.numpy()[: 8 * (COUNTS + LOADS * (ranks + 1))].view(np.int64)


def find_rows(arrived: Tensor, ranks: int, position: int) -> range:
    """Which of a parcel's bytes are the first load's rows for one rank of the host; none if they come by an index.

    Only the label need have arrived.
    """
    label = _label_of(arrived, ranks)
    if label[-LOADS] >= 0:
        return range(0)
    width, counts = int(label[HEAD_WORDS]), label[COUNTS : COUNTS + position + 1].tolist()
    return range(label.nbytes + sum(counts[:-1]) * width, label.nbytes + sum(counts) * width)


def unpack(arrived: Tensor, ranks: int) -> Parcel:
    data, label = arrived.numpy(), _label_of(arrived, ranks)
    at, parts, memory = label.nbytes, [], [arrived]
    widths, all_counts = label[HEAD_WORDS:COUNTS].tolist(), label[COUNTS:-LOADS].reshape(LOADS, ranks).tolist()
    for width, counts, distinct in zip(widths, all_counts, label[-LOADS:].tolist(), strict=True):
        address, size = arrived.data_ptr() + at, sum(counts) * width
        if distinct > 0:
            index = torch.from_numpy(data[at : at + 8 * sum(counts)].copy().view(np.int64))
            at, size = at + index.nbytes, distinct * width
            memory.append(native.gather_rows(arrived[at : at + size].view(-1, width), index))
            address = memory[-1].data_ptr()
        parts.append(spans(address, [count * width for count in counts]))
        at += size
    return Parcel(label, parts, memory)
