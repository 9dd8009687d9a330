"""Takes one step in a layout and in one process, and compares them."""

import dataclasses
import gc
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor

from spola.compat.dtensor import whole
from spola.parallel.mesh import Mesh
from spola.parallel.recipe import Degrees, Recipe
from spola.train.data.inputs import Inputs, read_inputs
from spola.train.data.stream import Stream
from spola.train.model.build import Blueprint, build_mesh, model_config
from spola.train.model.vocabulary import tokens_to_add
from spola.train.recipe import micro_batch_of
from spola.train.settings import Settings
from spola.train.step.trainer import StepResult, Trainer

TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 5e-2}
_SMALLEST_SHARE = 1e-3  # Of the whole norm. A gradient below it, such as a key bias's, may be nothing but rounding.
_LARGEST_ALLOWANCE = 0.2


@dataclass(frozen=True)
class Difference:
    name: str
    one_process: float
    """The value in one process; of a gradient, its norm."""
    layout: float
    relative_difference: float
    """Of a gradient, the norm of the difference over the norm."""
    tolerance: float

    @property
    def passes(self) -> bool:
        return self.relative_difference <= self.tolerance


@dataclass(frozen=True)
class Comparison:
    degrees: Degrees
    differences: list[Difference]
    """Loss, balance loss and norm, then each trained parameter's gradient."""
    moved_slots: int
    """At least this many went to another expert, as rounding makes them where a router's scores all but tie."""


def check(settings: Settings, recipe: Recipe, tolerance: float | None = None) -> Comparison | None:
    """Compares the run's first step, without dropout. Collective; rank 0 gives the result.

    Rank 0 first takes the step alone, on the model's own forward, so it must have room for the whole model.
    """
    config = model_config(settings.model)
    mesh = build_mesh(settings, recipe, config)
    inputs = read_inputs(settings, config, with_weights=False)
    transformers.logging.disable_progress_bar()
    settings = dataclasses.replace(settings, optimizer="sgd", clip=0.0)
    share = -(-settings.global_batch // mesh.data_size)
    plain = dataclasses.replace(settings, micro_batch=min(share, micro_batch_of(settings, recipe, share)))
    with tempfile.TemporaryDirectory(prefix="spola-check-") as folder:
        expected = _step_alone(plain, recipe, inputs, mesh.device, Path(folder)) if mesh.is_first_rank else None
        gc.collect()  # A model and its hooks refer to each other.
        mesh.sum_world(torch.zeros(1, device=mesh.device))
        result = _step(trainer := _trainer(settings, recipe, inputs, mesh), inputs)
        norms = {}
        for number, (name, parameter) in enumerate(_trained(trainer)):
            gradient = _whole_gradient(parameter)
            gradient = mesh.sum_stages(gradient * (parameter not in trainer.copies)) if mesh.column else gradient
            if expected is not None:
                own = torch.from_file(f"{folder}/{number}", size=gradient.numel()).view_as(gradient).to(gradient.device)
                norms[name] = _norm(own), _norm(gradient), _norm(gradient - own)
    if expected is None:
        return None
    return _compare(mesh.degrees, expected, (result, trainer.objective.counts), norms, settings.dtype, tolerance)


def _trainer(settings: Settings, recipe: Recipe, inputs: Inputs, mesh: Mesh, fuses: bool = True) -> Trainer:
    blueprint = Blueprint(settings, inputs.config, tokens_to_add(settings, inputs), fuses)
    trainer = Trainer(blueprint.build(recipe, mesh), settings)
    trainer.objective.fuses_loss &= fuses
    return trainer


def _step(trainer: Trainer, inputs: Inputs) -> StepResult:
    trainer.model.eval()
    return trainer.step(next(Stream(inputs.data, trainer.settings, trainer.mesh).draws(None)).batch, 0.0)


def _step_alone(
    settings: Settings, recipe: Recipe, inputs: Inputs, device: torch.device, folder: Path
) -> tuple[StepResult, Tensor]:
    """Leaves each gradient in a file, so that the two models are never in memory together."""
    trainer = _trainer(
        settings, Recipe(amp=recipe.amp, loss_scaling=recipe.loss_scaling), inputs, Mesh(device), fuses=False
    )
    for layer in trainer.layers.values():
        if not layer.adapters:  # The model's own forward knows of none.
            layer.exchange = None
        layer.activation = None
    result = _step(trainer, inputs)
    for number, (_, parameter) in enumerate(_trained(trainer)):
        _whole_gradient(parameter).cpu().numpy().tofile(folder / str(number))
    for parameter in trainer.model.parameters():
        parameter.grad = None
    return result, trainer.objective.counts


def _trained(trainer: Trainer) -> list[tuple[str, Tensor]]:
    return [(name, parameter) for name, parameter in trainer.model.named_parameters() if parameter.requires_grad]


def _whole_gradient(parameter: Tensor) -> Tensor:
    gradient = (
        torch.zeros_like(parameter, memory_format=torch.contiguous_format) if parameter.grad is None else parameter.grad
    )
    return whole(gradient).float()


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(torch.linalg.vector_norm(tensor, dim=-1).double()))


def _compare(
    degrees: Degrees,
    alone: tuple[StepResult, Tensor],
    parallel: tuple[StepResult, Tensor],
    norms: dict[str, tuple[float, float, float]],
    dtype: str,
    tolerance: float | None,
) -> Comparison:
    (theirs, their_counts), (ours, our_counts) = alone, parallel
    moved = int((their_counts - our_counts).abs().sum()) // 2
    for_losses = for_gradients = TOLERANCES[dtype] if tolerance is None else tolerance
    if moved and tolerance is None:  # A slot carries about one part in sqrt(slots) of its layer's gradients.
        for_gradients += min(_LARGEST_ALLOWANCE, 2 * math.sqrt(moved / int(their_counts.sum(1).max())))

    def difference(name: str, first: float, second: float, gap: float, floor: float, limit: float) -> Difference:
        return Difference(name, first, second, gap / max(abs(first), floor), limit)

    figures = {
        "loss": (theirs.loss, ours.loss, for_losses),
        "balance loss": (theirs.balance_loss, ours.balance_loss, for_losses),
        "gradient norm": (theirs.grad_norm, ours.grad_norm, for_gradients),
    }
    floor = max(theirs.grad_norm * _SMALLEST_SHARE, 1e-30)
    differences = [
        *(difference(name, a, b, abs(a - b), 1e-30, limit) for name, (a, b, limit) in figures.items()),
        *(difference(name, *three, floor, for_gradients) for name, three in norms.items()),
    ]
    return Comparison(degrees, differences, moved)
