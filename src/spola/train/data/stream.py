"""A run's place in its data, and the batches from there on."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from spola.data import Batch, Mixture, MixtureSampler
from spola.parallel.mesh import Mesh
from spola.train.data.inputs import name_of
from spola.train.settings import Settings, spans


class Draw(NamedTuple):
    """One global batch: this rank's share, all the ids, and the positions from which and up to which it reaches."""

    batch: Batch
    samples: list[int]
    start: int
    end: int


class Stream:
    """`position` is the run's consumed_samples, and counts from where it took up this data."""

    def __init__(self, data: Mixture, settings: Settings, mesh: Mesh) -> None:
        self._data, self._settings, self._mesh = data, settings, mesh
        self._names = list(map(name_of, data.corpora))
        self._starts: dict[str, int] = {}  # How far earlier data had got in each corpus.
        self._bad = spans("skip_samples", settings.skip_samples)
        self.position = 0
        for text, span in zip(settings.skip_samples, self._bad, strict=True):
            if span.start >= len(data):
                raise ValueError(
                    f"--skip-samples has {text}, but the data's ids are 0 to {len(data) - 1}. To pass over values of "
                    "consumed_samples, use --skip-positions."
                )

    def state(self) -> dict[str, Any]:
        drawn = dict(zip(self._names, self._sampler(None).drawn(self.position), strict=True))
        return {"consumed_samples": self.position, "starts": self._starts, "drawn": self._starts | drawn}

    def resume(self, state: dict[str, Any], *, is_new_data: bool) -> None:
        """Other data starts at position 0, but a corpus that the run has met goes on at its own next sample."""
        self.position = 0 if is_new_data else state["consumed_samples"]
        self._starts = state.get("drawn" if is_new_data else "starts", {})

    def steps_left(self, epochs: int) -> int:
        return len(self._sampler(epochs))

    def draws(self, epochs: int | None) -> Iterator[Draw]:
        """Each is read while the one before it trains. The caller moves `position`."""
        sampler, start = self._sampler(epochs), self.position
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self._read, ids) for ids in sampler)
            current = next(reads, None)
            while current is not None:
                following, end = next(reads, None), sampler.position_after(start)
                samples = [sample for sample in sampler.global_ids(start) if not self._is_bad(sample)]
                yield Draw(current.result(), samples, start, end)
                current, start = following, end

    def _read(self, ids: list[int]) -> Batch:
        return self._data.batch([None if self._is_bad(sample) else sample for sample in ids])

    def _is_bad(self, sample: int) -> bool:
        return any(sample in span for span in self._bad)

    def _sampler(self, epochs: int | None) -> MixtureSampler:
        settings = self._settings
        return MixtureSampler(
            list(map(len, self._data.corpora)),
            settings.weights or [1],
            settings.global_batch,
            starts=[self._starts.get(name, 0) for name in self._names],
            rank=self._mesh.data_rank,
            world_size=self._mesh.data_size,
            seed=settings.seed,
            consumed_samples=self.position,
            epochs=epochs,
            skip=spans("skip_positions", settings.skip_positions),
        )
