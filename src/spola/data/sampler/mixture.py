"""Several corpora as one stream, addressed by one position.

Checkpoints store only that position, so the order in which the corpora take turns must never change.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from spola.data.batch import Batch
from spola.data.corpus.documents import Corpus
from spola.data.corpus.examples import Examples
from spola.data.sampler.batches import DistributedBatchSampler


class Mixture:
    """The samples of several corpora of one `seq_len`, numbered end to end.

    Example:
        from spola.data import Mixture, MixtureSampler, byte_tokenizer, load_samples, standard_library

        data = Mixture([load_samples(path, byte_tokenizer(), seq_len=64) for path in standard_library()[:2]])
        sampler = MixtureSampler([len(corpus) for corpus in data.corpora], [3, 1], global_batch=8)
        batch = data.batch(next(iter(sampler)))  # tokens, labels and positions, each [this rank's samples, 64]
    """

    def __init__(self, corpora: Sequence[Corpus | Examples]) -> None:
        self.corpora = list(corpora)
        self._firsts = list(itertools.accumulate(map(len, corpora), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def batch(self, ids: Sequence[int | None]) -> Batch:
        """None gives a sample that is all padding."""
        wanted: dict[int, dict[int, int]] = defaultdict(dict)
        for row, sample in enumerate(ids):
            if sample is not None:
                number = bisect.bisect_right(self._firsts, sample) - 1
                wanted[number][row] = sample - self._firsts[number]
        batch = Batch.padding(len(ids), self.corpora[0].seq_len)
        for number, rows in wanted.items():
            batch.put(list(rows), self.corpora[number].batch(list(rows.values())))
        return batch


class MixtureSampler(DistributedBatchSampler):
    """A `DistributedBatchSampler` over corpora of `sizes` samples, whose ids are numbered end to end.

    The corpora take turns, so that every stretch of the stream holds them in the proportions of `weights`, to within a
    few samples. Each goes through shuffled epochs of its own, from its entry in `starts` on; by default from 0. One of
    the mixture's `epochs` is `sum(sizes)` positions. The other arguments, and what must agree, are the base class's.

    Example:
        from spola.data import MixtureSampler

        sampler = MixtureSampler([1000, 50], [3, 1], global_batch=8)
        assert sum(sample >= 1000 for sample in sampler.global_ids(0)) == 2
        assert sampler.drawn(10**12) == [750 * 10**9, 250 * 10**9]
    """

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        global_batch: int,
        *,
        starts: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        self._sizes, self._offsets = list(sizes), [0] * len(sizes) if starts is None else list(starts)
        if not len(sizes) == len(weights) == len(self._offsets) or min(sizes, default=0) < 1:
            raise ValueError(f"The sizes are {self._sizes}, but each corpus needs samples, one weight and one start.")
        if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
            raise ValueError(f"The weights are {list(weights)}, but none may be negative, and one must be above 0.")
        super().__init__(sum(sizes), global_batch, **options)
        exact = [Fraction(str(weight)) for weight in weights]  # As typed: 0.1 and 0.3 mix as 1 and 3 do.
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._sums = list(itertools.accumulate((int(weight * scale) for weight in exact), initial=0))
        self._firsts = list(itertools.accumulate(sizes, initial=0))

    def drawn(self, position: int) -> list[int]:
        """Where each corpus is in its own stream when the mixture is at `position`."""

        def deal(count: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [self._offsets[low] + count]
            middle, first = (low + high) // 2, self._first_half(count, low, high)
            return deal(first, low, middle) + deal(count - first, middle, high)

        return deal(position, 0, len(self._sizes))

    def _first_half(self, count: int, low: int, high: int) -> int:
        """How many of the first `count` turns of the corpora from `low` to `high` go to the first half of them."""
        sums = self._sums
        return count * (sums[(low + high) // 2] - sums[low]) // max(1, sums[high] - sums[low])

    def _ids_at(self, positions: list[int]) -> list[int]:
        turns: dict[int, dict[int, int]] = defaultdict(dict)
        for place, turn in enumerate(positions):
            low, high = 0, len(self._sizes)
            while high - low > 1:
                before = self._first_half(turn, low, high)
                if self._first_half(turn + 1, low, high) > before:
                    turn, high = before, (low + high) // 2
                else:
                    turn, low = turn - before, (low + high) // 2
            turns[low][place] = self._offsets[low] + turn
        ids = [0] * len(positions)
        for number, own in turns.items():
            # One seed for all: a corpus keeps its order when it joins another mixture, at whatever place.
            drawn = self._draw(list(own.values()), self._sizes[number], self.seed)
            for place, sample in zip(own, drawn, strict=True):
                ids[place] = self._firsts[number] + sample
        return ids
