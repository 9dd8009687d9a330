"""The sample stream, and each rank's share of it."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from spola.data.sampler.permutation import shuffled_ids

_LIMIT = 2**63
_IDS_AT_ONCE = 1024  # The permutation costs about as much for this many ids as for one.


def _whole(name: str, value: object, least: int, below: int = _LIMIT) -> int:
    if not isinstance(value, int | np.integer) or not least <= int(value) < below:
        most = "2**63 - 1" if below == _LIMIT else below - 1
        raise ValueError(f"{name} is {value!r}, but must be an integer from {least} to {most}.")
    return int(value)


class _Gaps:
    """Numbers the positions that are not skipped. Batches are cut from these indices."""

    def __init__(self, skip: Iterable[range]) -> None:
        self._gaps: list[range] = []
        spans = list(skip)
        for span in spans:
            if not isinstance(span, range) or span.step != 1 or span.start < 0:
                raise ValueError(f"skip holds {span!r}, but must hold ranges of positions, such as range(640, 960).")
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            covered = self._gaps[-1].stop if self._gaps else 0
            if span.stop > covered:
                self._gaps.append(range(max(span.start, covered), span.stop))
        self._skipped = list(itertools.accumulate((gap.stop - gap.start for gap in self._gaps), initial=0))
        self._indices = [gap.start - before for gap, before in zip(self._gaps, self._skipped, strict=False)]

    def index(self, position: int) -> int:
        """How many positions before this one are not skipped."""
        return position - sum(max(0, min(gap.stop, position) - gap.start) for gap in self._gaps)

    def position(self, index: int) -> int:
        return index + self._skipped[bisect.bisect_right(self._indices, index)]


class DistributedBatchSampler(Sampler[list[int]]):
    """Yields this rank's list of sample ids for each global batch, from position `consumed_samples` on.

    The stream is the epochs laid end to end, each a different permutation of range(num_samples). Nothing is dropped or
    padded: a batch may span two epochs, and is cut among the ranks as `torch.tensor_split` would, so a list may be
    empty. With `epochs=None` the stream is endless; otherwise its last batch may be short.

    Every argument but `rank` must agree across ranks. `rank` and `world_size` default to those of the default process
    group. Iterating changes nothing, so prefetching cannot move the position: count the samples that you have trained
    on, and pass that number when you resume. The positions in the ranges of `skip` are passed over, and batches fill up
    with what follows; `position_after` then does the counting.

    Example:
        sampler = spola.DistributedBatchSampler(5, 4, rank=0, world_size=2, shuffle=False, epochs=2)
        assert list(sampler) == [[0, 1], [4, 0], [3]]
    """

    def __init__(
        self,
        num_samples: int,
        global_batch: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        consumed_samples: int = 0,
        epochs: int | None = None,
        skip: Iterable[range] = (),
    ) -> None:
        if world_size is None:
            world_size = dist.get_world_size() if dist.is_initialized() else 1
        if rank is None:
            if world_size != 1 and not dist.is_initialized():
                raise ValueError(f"world_size is {world_size}, but no process group gives the rank. Pass rank too.")
            rank = dist.get_rank() if world_size != 1 else 0
        if not isinstance(seed, int | np.integer):
            raise ValueError(f"seed is {seed!r}, but must be an integer.")
        self.num_samples = _whole("num_samples", num_samples, 1)
        self.global_batch = _whole("global_batch", global_batch, 1)
        self.world_size = _whole("world_size", world_size, 1)
        self.rank = _whole("rank", rank, 0, self.world_size)
        self.seed = int(seed)
        self.shuffle = shuffle
        self.consumed_samples = _whole("consumed_samples", consumed_samples, 0)
        self.epochs = None if epochs is None else _whole("epochs", epochs, 0)
        self._gaps = _Gaps(skip)
        self._end = self._gaps.index(min(_LIMIT, _LIMIT if epochs is None else int(epochs) * self.num_samples))

    def global_ids(self, position: int) -> list[int]:
        """The ids of the whole global batch that starts at `position`: all ranks' lists, end to end."""
        return self._ids([self._batch(position)])

    def position_after(self, position: int) -> int:
        """The position once the global batch that starts at `position` is consumed."""
        batch = self._batch(position)
        return self._gaps.position(batch[-1]) + 1 if batch else position

    def __iter__(self) -> Iterator[list[int]]:
        shares = map(self._share, self._starts())
        batches_at_once = max(1, _IDS_AT_ONCE // -(-self.global_batch // self.world_size))
        while some := list(itertools.islice(shares, batches_at_once)):
            ids = iter(self._ids(some))
            for share in some:
                yield list(itertools.islice(ids, len(share)))

    def __len__(self) -> int:
        """The batches left, the same number on every rank."""
        if self.epochs is None:
            raise TypeError("With epochs=None the stream is endless and has no length. Pass epochs to get one.")
        return len(self._starts())

    def __bool__(self) -> bool:
        return bool(self._starts())

    def _batch(self, position: int) -> range:
        start = self._gaps.index(_whole("position", position, 0))
        return range(start, min(start + self.global_batch, self._end))

    def _starts(self) -> range:
        return range(self._gaps.index(self.consumed_samples), self._end, self.global_batch)

    def _share(self, start: int) -> range:
        """This rank's part of the batch that begins at `start`."""
        each, spare = divmod(min(self.global_batch, self._end - start), self.world_size)
        first = start + self.rank * each + min(self.rank, spare)
        return range(first, first + each + (self.rank < spare))

    def _ids(self, spans: Sequence[range]) -> list[int]:
        return self._ids_at(list(map(self._gaps.position, itertools.chain.from_iterable(spans))))

    def _ids_at(self, positions: list[int]) -> list[int]:
        return self._draw(positions, self.num_samples, self.seed)

    def _draw(self, positions: list[int], num_samples: int, seed: int) -> list[int]:
        if not self.shuffle:
            return [position % num_samples for position in positions]
        return shuffled_ids(np.array(positions, np.uint64), num_samples, seed)
