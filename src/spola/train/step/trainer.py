"""One step of training: forward and backward in micro-batches, gradient sync, clipping and the update."""

import math
from collections.abc import Container
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from spola.data import Batch
from spola.exchange import Exchange
from spola.interrupts import STOP_SIGNALS
from spola.memory.heap import keep_freed_memory
from spola.models.seeds import derive_seed
from spola.parallel.build import ParallelModel
from spola.parallel.step.update import Update
from spola.train.model.build import Blueprint, build_mesh
from spola.train.recipe import micro_batch_of, recipe_of
from spola.train.settings import Settings
from spola.train.step.objective import Objective
from spola.train.step.optimizers import by_decay, make_optimizer


@dataclass(frozen=True)
class StepResult:
    """Figures of the global batch, the same on every rank."""

    figures: dict[str, float]
    """The objective's: `loss`, `balance_loss` and others."""
    grad_norm: float
    signal: int
    """The signal that some rank had caught by the end of backward, or 0."""

    @property
    def loss(self) -> float:
        return self.figures["loss"]

    @property
    def balance_loss(self) -> float:
        return self.figures["balance_loss"]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(self.figures.values()) + self.grad_norm)


class Trainer:
    """A parallel model with its objective and its optimizer."""

    def __init__(self, parallel: ParallelModel, settings: Settings) -> None:
        self.model, self.mesh, self.recipe = parallel.module.train(), parallel.mesh, parallel.recipe
        self.layers, self.pipeline, self.settings = parallel.layers, parallel.pipeline, settings
        self.copies = parallel.gradients.shared.copies
        parallel.gradients.fuses_accumulation = True
        self.objective = Objective(parallel, settings)
        self._decays = by_decay(parallel)
        self.optimizer = make_optimizer(parallel, self._decays.values(), settings)
        self._update = Update(self.optimizer, [parallel.gradients], self.recipe, self.mesh)
        keep_freed_memory()

    @property
    def exchanges(self) -> list[Exchange]:
        return [layer.exchange for layer in self.layers.values() if layer.exchange]

    def step(self, batch: Batch, lr: float, caught: Container[int] = ()) -> StepResult:
        """Trains on this rank's share of a global batch, which may be empty. Collective.

        A result that is not finite leaves the weights as they were. `caught` has the signals that reach this rank.
        """
        result = self._measure(batch, caught)
        while not result.is_finite and math.isfinite(result.loss) and self._update.shrink_loss_scale():
            result = self._measure(batch, caught)  # float16 has overflowed. No sample is skipped for that.
        if result.is_finite:
            self._update.adapt_loss_scale(is_finite=True)
            for group, decays in zip(self.optimizer.param_groups, self._decays, strict=True):
                # Each step, as a checkpoint brings its own run's values.
                group.update(lr=lr, weight_decay=self.settings.weight_decay if decays else 0.0)
                group.update({"betas": self.settings.betas} if "betas" in group else {})
            self._update.step()
            self.objective.commit()
        return result

    def logits(self, **inputs: Any) -> Tensor | None:
        """Of one pass under no_grad. Collective; only the last stage gets them."""
        outputs = []
        self.pipeline.run(1, lambda _: outputs.append(self.model(**inputs)))
        return outputs[0].logits if self.pipeline.is_last else None

    def reseed(self, *purpose: object) -> None:
        # torch.manual_seed takes milliseconds: it notes a traceback for each kind of device that is not there.
        seed = torch.cuda.manual_seed if self.mesh.device.type == "cuda" else torch.default_generator.manual_seed
        seed(derive_seed(self.settings.seed, *purpose))

    def _measure(self, batch: Batch, caught: Container[int]) -> StepResult:
        """Leaves the global batch's clipped gradients.

        Beside the gradients, a step has three small all-reduces: of the batch's sizes, of the parameters that were
        used, and of the norm with all else that the ranks have to tell each other.
        """
        update, largest = self._update, max(1, self.objective.begin(batch))
        micro_batch = micro_batch_of(self.settings, self.recipe, largest)
        self.optimizer.zero_grad()  # The first backward pass hands over its own tensor: nothing to zero or add.

        def forward(index: int) -> Tensor | None:
            loss = self.objective.loss(batch[index * micro_batch : (index + 1) * micro_batch])
            return None if loss is None else loss * update.loss_scale

        self.pipeline.run(-(-largest // micro_batch), forward, self.objective.before_backward)
        update.settle()
        update.unscale(1 / update.loss_scale)
        signals = self._signal_flags(caught)
        norm = update.clip(self.settings.clip or math.inf, sums := torch.cat([signals, self.objective.own_sums()]))
        return StepResult(self.objective.end(sums[len(signals) :]), norm, _any_signal(sums[: len(signals)]))

    def agree_on_signal(self, caught: Container[int]) -> int:
        """The signal that some rank has caught, or 0. Collective."""
        return _any_signal(self.mesh.sum_world(self._signal_flags(caught)))

    def _signal_flags(self, caught: Container[int]) -> Tensor:
        return torch.tensor([number in caught for number in STOP_SIGNALS], dtype=torch.float64, device=self.mesh.device)


def _any_signal(flags: Tensor) -> int:
    return int(max(compress(STOP_SIGNALS, flags.tolist()), default=0))


def make_trainer(settings: Settings, config: PreTrainedConfig) -> Trainer:
    """For a caller with batches of its own, on the ranks of the default group. Collective."""
    recipe = recipe_of(settings)
    return Trainer(Blueprint(settings, config).build(recipe, build_mesh(settings, recipe, config)), settings)
