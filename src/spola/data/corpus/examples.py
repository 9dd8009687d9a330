"""Examples with answers: each is a sequence of its own, of which only the answers are labelled."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from spola.data.batch import IGNORED, Batch, sample_number
from spola.data.cache import CachedFile
from spola.data.corpus.notes import Notes
from spola.data.corpus.packing import INDEX, NUMBER

TOKEN = np.dtype("<i4")  # A labelled token's id, and the bitwise complement of any other's.


@dataclass(frozen=True)
class Examples:
    """From `load_samples`: samples of `seq_len` tokens that hold whole examples, then padding.

    Of `num_examples`, `truncated` have lost their end to `seq_len`. A further `left_out` are in no sample, since no
    answer begins that early. `num_tokens` counts those in samples, and `fingerprint` depends on tokens and labels.
    If `seq_len` cuts more than a twentieth of the examples, `fitting_length` is the least that 99% of them fit in.
    `stop_ids` are the tokens that end the answers. `held_out` and `notes` are as in a `Corpus`.

    Example:
        from pathlib import Path

        from spola.data import byte_tokenizer, load_samples

        path = Path(f"sums-{dist.get_rank()}.csv")
        path.write_text("prompt,completion\\n1+1=,2\\n9x99=,891\\n1000+1000=,2000")
        examples = load_samples(path, byte_tokenizer(), seq_len=6)
        assert (examples.num_examples, examples.truncated, examples.left_out) == (2, 1, 1)
    """

    files: tuple[CachedFile, ...]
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
    fitting_length: int | None
    stop_ids: tuple[int, ...]
    held_out: "Examples | None" = None
    notes: Notes = field(default=Notes(), compare=False)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(file.path for file in self.files)

    def __len__(self) -> int:
        return self.num_samples

    def batch(self, ids: Sequence[int]) -> Batch:
        stored, index, members, ends = self.files
        coded, positions = np.full((2, len(ids), self.seq_len), -1, np.int64)
        for row, sample in enumerate(ids):
            first, last = ends.read(NUMBER, sample_number(sample, len(self)), 2).tolist()
            at = 0
            for example in members.read(NUMBER, first, last - first).tolist():
                start, length, _ = index.read(INDEX, example, 1).item()
                length = min(length, self.seq_len)
                coded[row, at : at + length] = stored.read(TOKEN, start, length)
                positions[row, at : at + length] = np.arange(length)
                at += length
        tokens, labels = np.where(coded < 0, ~coded, coded), np.where(coded < 0, IGNORED, coded)
        return Batch(*map(torch.from_numpy, (tokens, labels, positions)))
