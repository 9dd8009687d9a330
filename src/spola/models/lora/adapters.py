"""LoRA: a frozen weight W acts as W + alpha / r * B A, of which the narrow factors A and B train.

A linear layer gets PEFT's own layer. Experts multiply by the factors of each expert, in `ExpertLayer`. Those are either
Spola's, spread like the experts, or PEFT's, of which every rank has the whole.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, TypeGuard

import torch
from torch import Tensor, nn

from spola.compat.dtensor import local
from spola.models.expert_layer import Factors, expert_layer, expert_layers
from spola.models.seeds import derive_seed

_NAME = "default"  # PEFT's, for a model's only adapter.


class Described(TypedDict):
    """One adapted weight, for a checkpoint. The names are those in the model's `state_dict`."""

    weight: str
    A: str
    B: str
    r: int
    alpha: float
    is_parameter: bool
    """Whether PEFT adapts it as a parameter, and not as a layer."""


@dataclass
class _SpreadFactors:
    module: nn.Module
    projection: str
    alpha: float

    @property
    def parameters(self) -> list[Tensor]:
        return [getattr(self.module, f"{self.projection}_lora_{letter}") for letter in "AB"]

    def factors(self, held: Sequence[int]) -> Iterator[Factors]:
        a, b = map(local, self.parameters)
        yield a, b, self.alpha / a.shape[1]


@dataclass
class _PeftFactors:
    wrapper: Any
    projection: str

    def factors(self, held: Sequence[int]) -> Iterator[Factors]:
        for name in () if self.wrapper.disable_adapters else _active(self.wrapper):
            a, b = by_expert(self.wrapper.lora_A[name].weight, self.wrapper.lora_B[name].weight, self.wrapper.r[name])
            yield a[held], b[held], self.wrapper.scaling[name]


def by_expert(a: Tensor, b: Tensor, r: int) -> tuple[Tensor, Tensor]:
    """From PEFT's [E * r, in] and [out, r * E] to [E, r, in] and [E, out, r]."""
    return a.unflatten(0, (-1, r)), b.unflatten(1, (r, -1)).permute(2, 0, 1)


def flattened(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The other way."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def add_adapters(model: nn.Module, weights: Iterable[str], r: int, alpha: float, seed: int) -> None:
    """Freezes a model, and gives these weights float32 adapters that change nothing yet.

    A is drawn from the seed, the weight's name and the expert's id alone, and B is zero.
    """
    from peft import LoraConfig  # PEFT is slow to import.
    from peft.tuners.lora import Linear

    model.requires_grad_(False)
    for name in weights:
        path, _, leaf = name.rpartition(".")
        module: Any = model.get_submodule(path)
        device = getattr(module, leaf).device
        if layer := expert_layer(module):
            inputs, outputs = layer.sides(leaf)
            a = _draw([derive_seed(seed, name, expert) for expert in layer.held], r, inputs, device)
            for letter, factor in (("A", a), ("B", a.new_zeros(len(a), outputs, r))):
                module.register_parameter(f"{leaf}_lora_{letter}", nn.Parameter(layer.spread(factor)))
            layer.adapters.append(_SpreadFactors(module, leaf, alpha))
            continue
        with torch.random.fork_rng(devices=[]):
            adapted: Any = Linear(module, _NAME, LoraConfig(), r, alpha)  # type: ignore[arg-type]
        adapted.cast_input_dtype_enabled = False  # Autocast would cast it back.
        a = _draw([derive_seed(seed, name)], r, module.in_features, device)[0]
        for linear, factor in (
            (adapted.lora_A[_NAME], a),
            (adapted.lora_B[_NAME], a.new_zeros(module.out_features, r)),
        ):
            linear.weight, (linear.out_features, linear.in_features) = nn.Parameter(factor), factor.shape
        model.set_submodule(path, adapted)


def _draw(seeds: Sequence[int], r: int, inputs: int, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(len(seeds), r, inputs, device=device)
    a, bound = torch.empty(len(seeds), r, inputs), 1 / math.sqrt(inputs)  # As for any new linear layer.
    for one, seed in zip(a, seeds, strict=True):
        one.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
    return a.to(device)


def adopt_peft_adapters(model: nn.Module) -> None:
    """Has the expert layers apply the adapters that PEFT has put on them. It would form each expert's whole weight."""
    for wrapper in filter(_is_peft_layer, model.modules()):
        if (layer := expert_layer(wrapper.get_base_layer())) and wrapper.parameter_name in layer.projections:
            layer.adapters.append(_PeftFactors(wrapper, wrapper.parameter_name))
            wrapper.forward = partial(nn.Module.__call__, wrapper.base_layer)
        elif layer:
            raise ValueError(f"PEFT adapts the experts' {wrapper.parameter_name}, but Spola only {layer.projections}.")


def describe_adapters(model: nn.Module, name_of: Callable[[Tensor], str]) -> Iterator[Described]:
    """The plain LoRA adapters that act on the model. DoRA and other variants are left out."""

    def described(weight: str, a: Tensor, b: Tensor, r: int, alpha: float, is_parameter: bool) -> Described:
        return Described(weight=weight, A=name_of(a), B=name_of(b), r=r, alpha=alpha, is_parameter=is_parameter)

    for layer in expert_layers(model).values():
        for own in (adapter for adapter in layer.adapters if isinstance(adapter, _SpreadFactors)):
            a, b = own.parameters
            yield described(name_of(a).removesuffix("_lora_A"), a, b, a.shape[1], own.alpha, True)
    for wrapper in filter(_is_peft_layer, model.modules()):
        for name in _active(wrapper):
            a, b, r = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.r[name]
            if a.ndim == 2 and name not in wrapper.lora_variant and not wrapper.fan_in_fan_out:
                leaf = getattr(wrapper, "parameter_name", None)
                weight = f"{name_of(a).rpartition('.lora_A.')[0]}.{leaf or 'weight'}"
                yield described(weight, a, b, r, round(wrapper.scaling[name] * r, 12), leaf is not None)


def _is_peft_layer(module: Any) -> TypeGuard[Any]:
    return "lora_A" in dict(module.named_children()) and hasattr(module, "get_base_layer")


def _active(wrapper: Any) -> list[str]:
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A and not wrapper.merged]
