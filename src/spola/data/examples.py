"""Examples with answers: each is a sequence of its own, of which only the answers are labelled."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spola.data.batch import IGNORED, Batch
from spola.data.packing import INDEX

TOKEN = np.dtype("<i4")  # A labelled token's id, and the bitwise complement of any other's.


@dataclass(frozen=True)
class Examples:
    """From `load_samples`: samples of `seq_len` tokens that hold whole examples, then padding.

    Of `num_examples`, `truncated` have lost their end to `seq_len`. A further `left_out` are in no sample, since no
    answer begins that early. `num_tokens` counts those in samples, and `fingerprint` depends on tokens and labels.

    Example:
        from pathlib import Path

        from spola.data import byte_tokenizer, load_samples

        path = Path(f"sums-{dist.get_rank()}.csv")
        path.write_text("prompt,completion\\n1+1=,2\\n9x99=,891\\n1000+1000=,2000")
        examples = load_samples(path, byte_tokenizer(), seq_len=6)
        assert (examples.num_examples, examples.truncated, examples.left_out) == (2, 1, 1)
    """

    paths: tuple[str, ...]
    num_tokens: int
    largest_id: int
    fingerprint: str
    tokenizer_fingerprint: str
    seq_len: int
    pack: bool
    num_samples: int
    num_examples: int
    truncated: int
    left_out: int

    def __len__(self) -> int:
        return self.num_samples

    def batch(self, ids: Sequence[int]) -> Batch:
        stored, index, members, ends = self._arrays
        coded, positions = np.full((2, len(ids), self.seq_len), -1, np.int64)
        for row, sample in enumerate(ids):
            at = 0
            for start, length, _ in index[members[ends[sample] : ends[sample + 1]]].tolist():
                length = min(length, self.seq_len)
                coded[row, at : at + length] = stored[start : start + length]
                positions[row, at : at + length] = np.arange(length)
                at += length
        tokens, labels = np.where(coded < 0, ~coded, coded), np.where(coded < 0, IGNORED, coded)
        return Batch(*map(torch.from_numpy, (tokens, labels, positions)))

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)  # Another process maps the files again, in place of receiving a copy.

    @cached_property
    def _arrays(self) -> list[NDArray[Any]]:
        types: tuple[np.dtype[Any], ...] = (TOKEN, INDEX, np.dtype("<i8"), np.dtype("<i8"))
        return [np.memmap(path, dtype, "r") for path, dtype in zip(self.paths, types, strict=True)]
