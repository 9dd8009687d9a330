"""LoRA: a frozen weight W acts as W + alpha / rank * B A, of which the narrow factors A and B train.

The sum is never formed, since for the experts it would be as large as the model.
"""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from spola.checkpoint.adapter import ALPHA
from spola.compat.dtensor import local
from spola.kernels.grouped.linear import Counts, grouped_linear
from spola.models.expert_layer import holds_experts
from spola.parallel.experts import exchange_of
from spola.parallel.mesh import Mesh
from spola.parallel.weights.initialise import derive_seed
from spola.train.model.vocabulary import ADDED_TOKENS

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


class LoraLinear(nn.Module):
    """A linear layer with its adapter. The parts have PEFT's names, by which tensor parallelism cuts them."""

    def __init__(self, base_layer: nn.Linear, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.base_layer, self.scale = base_layer, scale
        self.in_features, self.out_features = base_layer.in_features, base_layer.out_features
        self.lora_A, self.lora_B = (nn.ModuleDict({"default": _linear(factor)}) for factor in (a, b))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base_layer(x)
        return result.add(self.lora_B["default"](self.lora_A["default"](x)), alpha=self.scale)


def add_adapters(model: nn.Module, mesh: Mesh, rank: int, alpha: float, targets: Sequence[str], seed: int) -> None:
    """Freezes a model whose experts are spread, and gives it float32 adapters that change nothing yet.

    A target is "attention", "experts" or a pattern of weights' names. A is drawn from the seed, the weight's name and
    the expert's id alone, and B is zero.
    """
    model.requires_grad_(False)
    for name in _choose(model, targets):
        path, _, leaf = name.rpartition(".")
        module: Any = model.get_submodule(path)
        if isinstance(module, nn.Linear):
            a = _draw(rank, module.in_features, derive_seed(seed, name)).to(mesh.device)
            model.set_submodule(path, LoraLinear(module, a, a.new_zeros(module.out_features, rank), alpha / rank))
        else:
            _adapt_experts(module, leaf, mesh, rank, partial(derive_seed, seed, name))
            module.forward.adapter = partial(_add_change, module, alpha / rank)
    model.register_buffer(ALPHA, torch.tensor(alpha, dtype=torch.float64, device=mesh.device))


def outline_adapters(model: nn.Module, rank: int, targets: Sequence[str]) -> None:
    """Gives a whole model on the meta device the parameters that `add_adapters` would."""
    model.requires_grad_(False)
    for name in _choose(model, targets, holds_experts):
        path, _, leaf = name.rpartition(".")
        module: Any = model.get_submodule(path)
        *experts, outputs, inputs = getattr(module, leaf).shape
        inputs, outputs = (outputs, inputs) if experts and module.is_transposed else (inputs, outputs)
        a, b = (torch.empty(*experts, *sides, device="meta") for sides in ((rank, inputs), (outputs, rank)))
        if experts:
            module.register_parameter(f"{leaf}_lora_A", nn.Parameter(a))
            module.register_parameter(f"{leaf}_lora_B", nn.Parameter(b))
        else:
            model.set_submodule(path, LoraLinear(module, a, b, 1.0))


def _choose(
    model: nn.Module, targets: Sequence[str], is_experts: Callable[[nn.Module], object] = exchange_of
) -> list[str]:
    """The weights to adapt, in the model's order."""
    kinds: dict[str, str | None] = {}
    tied = {name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair}
    for path, module in model.named_modules():
        if is_experts(module):
            kinds |= {
                f"{path}.{leaf}": "experts"
                for leaf, _ in module.named_parameters(recurse=False)
                if leaf in _PROJECTIONS
            }
        elif type(module) is nn.Linear and f"{path}.weight" not in tied:  # Merging would untie those.
            owner = type(model.get_submodule(path.rpartition(".")[0])).__name__
            kinds[f"{path}.weight"] = "attention" if owner.endswith("Attention") else None
    if not kinds:
        raise ValueError(f"{type(model).__name__} has no linear layer or experts to adapt. Train it without --lora.")
    chosen = set()
    targets = [target for target in targets if target != ADDED_TOKENS]
    for target in targets or [kind for kind in ("attention", "experts") if kind in kinds.values()] or ["attention"]:
        if target in ("attention", "experts"):
            matches = {name for name, kind in kinds.items() if kind == target}
        else:
            matches = {name for name in kinds if fnmatchcase(name, f"*{target}*")}
        if not matches:
            examples = ", ".join(list(kinds)[:8])
            raise ValueError(
                f"--lora-targets {target} matches no weight that can take an adapter, such as: {examples}."
            )
        chosen |= matches
    return [name for name in kinds if name in chosen]


def _adapt_experts(module: Any, leaf: str, mesh: Mesh, rank: int, seed_of: "partial[int]") -> None:
    assert mesh.experts is not None
    experts, *sides = getattr(module, leaf).shape
    inputs, outputs = sides if module.is_transposed else reversed(sides)
    held = module.forward.exchange.local_experts
    a, b = torch.empty(len(held), rank, inputs), torch.zeros(len(held), outputs, rank)
    for place, expert in enumerate(held):
        a[place] = _draw(rank, inputs, seed_of(expert))
    placements = [*[Replicate()] * (mesh.experts.ndim - 1), Shard(0)]
    for letter, part in (("A", a), ("B", b)):
        whole = torch.empty(experts, *part.shape[1:], device="meta")
        factor = DTensor.from_local(
            part.to(mesh.device), mesh.experts, placements, shape=whole.shape, stride=whole.stride()
        )
        module.register_parameter(f"{leaf}_lora_{letter}", nn.Parameter(factor))


def _add_change(module: nn.Module, scale: float, name: str, rows: Tensor, counts: Counts, result: Tensor) -> Tensor:
    if not hasattr(module, f"{name}_lora_A"):
        return result
    a, b = (local(getattr(module, f"{name}_lora_{letter}")) for letter in "AB")
    return result + grouped_linear(grouped_linear(rows, counts, a.mT) * scale, counts, b.mT)


def _draw(rank: int, inputs: int, seed: int) -> Tensor:
    bound = 1 / math.sqrt(inputs)  # As for any new linear layer.
    return torch.empty(rank, inputs).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))


def _linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear
