"""One step of training: forward and backward in micro-batches, gradient sync, clipping and the update."""

import ctypes
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spola.data import Batch
from spola.models.expert_layer import holds_experts
from spola.parallel.build import parallelize
from spola.parallel.mesh import Mesh
from spola.parallel.step import update
from spola.parallel.step.update import LossScale
from spola.parallel.weights.initialise import derive_seed
from spola.train.recipe import micro_batch_of, recipe_of
from spola.train.settings import Settings
from spola.train.step.objective import Objective

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class StepResult:
    """Figures of the global batch, the same on every rank."""

    figures: dict[str, float]
    """The objective's: `loss`, `balance_loss` and others."""
    grad_norm: float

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
    """A model with its optimizer. The model comes from `load_model` or `new_model`, and is made parallel here."""

    def __init__(self, model: PreTrainedModel, mesh: Mesh, settings: Settings) -> None:
        self.model, self.mesh, self.settings = model.train(), mesh, settings
        self.recipe = recipe_of(settings)
        self.objective = Objective(model, mesh, settings)
        self.gradients = parallelize(model, mesh, self.recipe)
        self._decays = _by_decay(model)
        self.optimizer = _make_optimizer(self._decays.values(), settings)
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._scale = LossScale(self.recipe.loss_scaling, self.optimizer) if self.recipe.amp == "float16" else None
        _keep_freed_memory()

    def step(self, batch: Batch, lr: float) -> StepResult:
        """Trains on this rank's share of a global batch, which may be empty. Collective.

        A result that is not finite leaves the weights as they were.
        """
        result = self._measure(batch)
        while self._scale is not None and not result.is_finite and math.isfinite(result.loss) and self._scale.shrink():
            result = self._measure(batch)  # float16 has overflowed. The batch runs again, so that no sample is skipped.
        if result.is_finite:
            if self._scale is not None:
                self._scale.update(finite=True)
            for group, decays in zip(self.optimizer.param_groups, self._decays, strict=True):
                # Each step, as a checkpoint brings its own run's values.
                group.update(lr=lr, weight_decay=self.settings.weight_decay if decays else 0.0)
            update.step(self.optimizer)
            self.objective.commit()
        return result

    def reseed(self, *purpose: object) -> None:
        # torch.manual_seed takes milliseconds: it notes a traceback for each kind of device that is not there.
        seed = torch.cuda.manual_seed if self.mesh.device.type == "cuda" else torch.default_generator.manual_seed
        seed(derive_seed(self.settings.seed, *purpose))

    def autocast(self) -> torch.autocast:
        amp = self.recipe.amp
        return torch.autocast(self.mesh.device.type, getattr(torch, amp or "bfloat16"), enabled=amp is not None)

    def _measure(self, batch: Batch) -> StepResult:
        """Leaves the global batch's clipped gradients."""
        sizes = torch.zeros(self.mesh.size, dtype=torch.int64, device=self.mesh.device)
        sizes[self.mesh.rank] = len(batch)
        largest = max(1, int(self.mesh.sum(sizes).max()))
        micro_batch = micro_batch_of(self.settings, self.recipe, largest)
        scale = 1.0 if self._scale is None else self._scale.value
        for parameter in self._trained:
            parameter.grad = None  # The first backward pass hands over its own tensor: nothing to zero or add.
        self.objective.begin(batch)
        for start in range(0, largest, micro_batch):
            self.gradients.sync = start + micro_batch >= largest
            with self.autocast():
                loss = self.objective.loss(batch[start : start + micro_batch])
            (loss * scale).backward()
        self.gradients.settle()
        update.scale_gradients(self._trained, 1 / scale)
        figures = self.objective.end()
        return StepResult(figures, update.clip_gradients(self._trained, self.settings.clip or math.inf, self.mesh))


def _by_decay(model: PreTrainedModel) -> dict[bool, list[Tensor]]:
    """The trained parameters, by whether they are matrices (or one for each expert), or biases and norms' scales."""
    of_experts = {own for module in filter(holds_experts, model.modules()) for own in module.parameters(recurse=False)}
    groups: dict[bool, list[Tensor]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups.setdefault(parameter.ndim - (parameter in of_experts) >= 2, []).append(parameter)
    return groups


def _make_optimizer(groups: Iterable[list[Tensor]], settings: Settings) -> torch.optim.Optimizer:
    parameters = [{"params": members} for members in groups]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, foreach=True)
    return torch.optim.AdamW(parameters, betas=(0.9, 0.95), fused=True)


def _keep_freed_memory() -> None:
    """Stops glibc from returning a step's activations to the kernel, only to fault every page in again next step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # Its upper limit.
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
