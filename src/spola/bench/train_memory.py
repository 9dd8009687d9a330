"""Measures a rank's memory, and the time of a step, in each of Spola's layouts."""

import dataclasses
import statistics
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, UntypedStorage

from spola.bench.runner import Record, time_steps
from spola.bench.train import Workload
from spola.compat.dtensor import values
from spola.compat.tensors import TorchDispatchMode, tree_leaves
from spola.data import Batch
from spola.train.settings import Settings
from spola.train.step.trainer import make_trainer

_MIB = 1 << 20


def measure_layouts(workload: Workload, steps: int) -> list[Record]:
    layouts = {
        "data": Settings(expert_parallel=1),
        "data + sharding": Settings(expert_parallel=1, sharding=dist.get_world_size()),
        "experts": Settings(),
        "experts + sharding": Settings(sharding=dist.get_world_size()),
        "experts + recompute": Settings(recompute=True),
    }
    return [{"layout": name, **measure_layout(workload, settings, steps)} for name, settings in layouts.items()]


def measure_layout(workload: Workload, settings: Settings, steps: int) -> dict[str, float]:
    """`activations_mib` is the peak, over forward and backward, of all tensors that are not the model's state."""
    trainer = make_trainer(dataclasses.replace(settings, device=workload.device), workload.config())
    batch = Batch.of(workload.share())
    seconds = time_steps(lambda: partial(trainer.step, batch, 1e-4), 1, steps).seconds
    parameters = list(trainer.model.parameters())
    state = _storages([*parameters, *tree_leaves(list(trainer.optimizer.state.values()))])
    gradients = _storages(parameter.grad for parameter in parameters)
    trainer.objective.begin(batch)
    with _Peak(state | gradients) as peak:  # The gradients are there, so this pass adds to them.
        trainer.objective.loss(batch).backward()
    return {
        "parameters_and_optimizer_mib": sum(storage.nbytes() for storage in state) / _MIB,
        "gradients_mib": sum(storage.nbytes() for storage in gradients) / _MIB,
        "activations_mib": peak.nbytes / _MIB,
        "step_ms": statistics.median(seconds) * 1e3,
    }


def _storages(tensors: Iterable[object]) -> set[UntypedStorage]:
    return {values(tensor).untyped_storage() for tensor in tensors if isinstance(tensor, Tensor)}


class _Peak(TorchDispatchMode):
    """Follows the memory of every tensor that an operation takes or gives, for as long as it lives."""

    def __init__(self, known: set[UntypedStorage]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known, self._alive = known, weakref.WeakSet[UntypedStorage]()
        self.nbytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if new := [s for s in _storages(tree_leaves((args, result))) - self._known if s not in self._alive]:
            self._alive.update(new)
            self.nbytes = max(self.nbytes, sum(storage.nbytes() for storage in self._alive))
        return result
