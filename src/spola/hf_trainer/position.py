"""Which samples of an epoch a Trainer has trained on, and which are left for any number of ranks."""

import base64
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, Sampler

from spola.checkpoint.tensorfile import checksum
from spola.models.seeds import derive_seed


class EpochOrder(Sampler[int]):
    """Stands in for a data loader's sampler, and remembers the order that it gave. All ranks share one order."""

    def __init__(self, sampler: Any, samples: int, batch: int, seed: int) -> None:
        """A `batch` is what all ranks together draw from the loader at a time."""
        self._sampler, self._samples, self._batch = sampler, samples, batch
        self._order, self._before = np.empty(0, np.int64), np.zeros(samples, bool)
        self._seed, self._epoch, self._skipped = seed, 0, 0
        self.rest: np.ndarray | None = None
        """While it is set, the whole of an epoch."""

    @staticmethod
    def within(loader: Any, seed: int) -> "EpochOrder | None":
        """Takes its place in a loader that accelerate has prepared. None unless that draws plain batches of ids."""
        batches = loader.batch_sampler
        batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
        if type(batches) is not BatchSampler or isinstance(loader.dataset, torch.utils.data.IterableDataset):
            return None
        batches.sampler = order = EpochOrder(batches.sampler, len(loader.dataset), loader.total_batch_size, seed)
        return order

    def __len__(self) -> int:
        return len(self._sampler if self.rest is None else self.rest)

    def __iter__(self) -> Iterator[int]:
        if self.rest is None:
            self._before, self._skipped, self._order = np.zeros_like(self._before), 0, self._draw()
        return map(int, self._order if self.rest is None else self.rest)

    def _draw(self) -> np.ndarray:
        """Some samplers draw from torch's own generator, whose state differs by rank and by sitting."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self._seed, "epoch", self._epoch))
            return np.fromiter(self._sampler, np.int64)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)

    def state(self, batches: int) -> dict[str, Any]:
        """For a checkpoint, once this sitting has trained on so many of the epoch's batches."""
        position, seen = self._skipped + batches * self._batch, self._before.copy()
        seen[self._order[self._skipped : position]] = True
        packed = base64.b64encode(zlib.compress(np.packbits(seen).tobytes())).decode()
        return {"samples": self._samples, "order": self._name(), "position": position, "seen": packed}

    def resume(self, epoch: int, state: dict[str, Any], device: torch.device) -> None:
        """Sets `rest` to what is left of that epoch. Collective."""
        if state["samples"] != self._samples:
            raise ValueError(
                f"The checkpoint has got part of the way through {state['samples']:,} samples, but the data set now "
                f"has {self._samples:,}. Give the same one, or set ignore_data_skip=True to start this one anew."
            )
        self.set_epoch(epoch)
        if not hasattr(self._sampler, "set_epoch") and hasattr(self._sampler, "generator"):
            for _ in range(epoch):  # Its generator runs on from epoch to epoch.
                self._draw()
        order = torch.from_numpy(self._draw()).to(device)
        if dist.is_initialized():
            dist.broadcast(order, 0)
        bits = np.frombuffer(zlib.decompress(base64.b64decode(state["seen"])), np.uint8)
        self._order, self._before = order.cpu().numpy(), np.unpackbits(bits, count=self._samples).astype(bool)
        if self._name() == state["order"]:
            self._skipped = min(state["position"], len(self._order))
        else:
            self._order, self._skipped = unseen_in_place(self._order, self._before, self._batch), 0
        self.rest = self._order[self._skipped :]

    def _name(self) -> str:
        return f"{checksum(self._order.tobytes())}" + (f"/{self._batch}" if _repeats(self._order) else "")


def _repeats(order: np.ndarray) -> bool:
    return len(np.unique(order)) < len(order)


def unseen_in_place(order: np.ndarray, seen: np.ndarray, batch: int) -> np.ndarray:
    """The start of `order`, with the samples that are not `seen` in the place of its first ones.

    That keeps its pattern, where it gives each sample several times, as GRPO does. Only whole batches are then kept.
    """
    distinct = list(dict.fromkeys(order.tolist()))
    stand_in = dict(zip(distinct, (sample for sample in distinct if not seen[sample]), strict=False))
    rest = [stand_in[sample] for sample in itertools.takewhile(stand_in.__contains__, order.tolist())]
    return np.array(rest[: len(rest) // batch * batch] if len(distinct) < len(order) else rest, np.int64)
