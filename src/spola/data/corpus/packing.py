"""Which examples share a sample. Checkpoints store only a position among the samples, so this must never change."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import IO

import numpy as np

from spola.data.cache import CachedFile, Facts

INDEX = np.dtype([("start", "<i8"), ("length", "<i8"), ("first_label", "<i8")])
NUMBER = np.dtype("<i8")

_EXAMPLES_AT_ONCE = 8192  # Those packed together. More would fill the samples no better, and memory stays flat.


def pack_lengths(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Groups of places in `lengths` that fit in `room`. Longest first, each goes to the fullest group that takes it."""
    groups: list[list[int]] = []
    free: list[tuple[int, int]] = []  # Each group's room and number, ascending.
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        at = bisect.bisect_left(free, (lengths[place], 0))
        left, number = free.pop(at) if at < len(free) else (room, len(groups))
        if number == len(groups):
            groups.append([])
        groups[number].append(place)
        bisect.insort(free, (left - lengths[place], number))
    return sorted(map(sorted, groups))


def plan_samples(index: CachedFile, seq_len: int, pack: bool, files: Sequence[IO[bytes]]) -> Facts:
    """Writes the samples' examples end to end, and 0 and where each sample ends. Gives the counts of `Examples`."""
    members, ends = files
    counts: Counter[str] = Counter()
    by_length: Counter[int] = Counter()
    ends.write(bytes(NUMBER.itemsize))
    for first in range(0, index.size // INDEX.itemsize, _EXAMPLES_AT_ONCE):
        batch = index.read(INDEX, first, _EXAMPLES_AT_ONCE)
        lengths = np.minimum(batch["length"], seq_len)
        kept = np.flatnonzero(batch["first_label"] < lengths)
        groups = pack_lengths(lengths[kept].tolist(), seq_len) if pack else [[place] for place in range(len(kept))]
        examples = kept[[place for group in groups for place in group]]
        members.write((examples + first).astype(NUMBER).data)
        ends.write((np.cumsum([len(group) for group in groups]) + counts["num_examples"]).astype(NUMBER).data)
        by_length.update(batch["length"].tolist())
        counts.update(
            num_samples=len(groups),
            num_examples=len(kept),
            num_tokens=int(lengths[kept].sum()),
            truncated=int((batch["length"][kept] > seq_len).sum()),
            left_out=len(batch) - len(kept),
        )
    return {**counts, "fitting_length": _fitting_length(by_length, seq_len)}


def _fitting_length(by_length: Counter[int], seq_len: int) -> int | None:
    """The least length that 99% of the examples fit in, if `seq_len` cuts more than a twentieth of them."""
    total, lengths = by_length.total(), sorted(by_length)
    if 20 * sum(by_length[length] for length in lengths if length > seq_len) <= total:
        return None
    fitting = itertools.accumulate(by_length[length] for length in lengths)
    return next(length for length, count in zip(lengths, fitting, strict=True) if 100 * count >= 99 * total)
