"""LoRA: a frozen weight W acts as W + alpha / r * B A, of which the narrow factors A and B train.

A linear layer gets PEFT's own layer. Experts multiply by the factors of each expert, in `ExpertLayer`. Those are either
Spola's, spread like the experts, or PEFT's, of which every rank has the whole.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spola.compat.dtensor import local
from spola.kernels.grouped.projection import Factors
from spola.models.absent import Absent, absent
from spola.models.expert_layer import ExpertLayer, expert_layer, expert_layers, kept_layer
from spola.models.seeds import derive_seed

BASE_WEIGHTS = "spola_base_weights"
"""In an adapter file's metadata: the fingerprint of the weights on which it was trained."""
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
class PeftFactors:
    wrapper: Any
    projection: str

    def factors(self, held: Sequence[int]) -> Iterator[Factors]:
        for name in () if self.wrapper.disable_adapters else _active(self.wrapper):
            a, b = by_expert(self.wrapper.lora_A[name].weight, self.wrapper.lora_B[name].weight, self.wrapper.r[name])
            # PEFT has the experts side by side in B, where products read them slowly. A slice has a cheap backward.
            own = slice(held[0], held[-1] + 1) if held and held[-1] - held[0] < len(held) else list(held)
            yield a[own], b[own].contiguous(), self.wrapper.scaling[name]


@dataclass
class FixedFactors:
    """A saved adapter beside quantised weights, into which it cannot be merged. It has only the held experts."""

    projection: str
    own: Factors

    def factors(self, held: Sequence[int]) -> Iterator[Factors]:
        yield self.own


def adapters_beside(linear: nn.Module) -> list[Factors]:
    """The same for a linear layer, whose caller must apply them."""
    adapters: list[Factors] = vars(linear).setdefault("adapters_beside", [])
    return adapters


def by_expert(a: Tensor, b: Tensor, r: int) -> tuple[Tensor, Tensor]:
    """From PEFT's [E * r, in] and [out, r * E] to [E, r, in] and [E, out, r]."""
    return a.unflatten(0, (-1, r)), b.unflatten(1, (r, -1)).permute(2, 0, 1)


def add_adapters(
    model: nn.Module,
    weights: Iterable[str],
    r: int,
    alpha: float,
    seed: int,
    saved: Mapping[str, Factors] | None = None,
) -> None:
    """Freezes a model, and gives these weights float32 adapters: those that are `saved`, or ones that change nothing.

    A new A is drawn from the seed, the weight's name and the expert's id alone, and B is zero.
    """
    from peft import LoraConfig  # PEFT is slow to import.
    from peft.tuners.lora import Linear

    model.requires_grad_(False)
    for name in weights:
        path, _, leaf = name.rpartition(".")
        module: Any = model.get_submodule(path)
        device, layer = getattr(module, leaf).device, expert_layer(module)
        if saved is not None:
            r = saved[name][0].shape[-2]
            alpha = round(saved[name][2] * r, 12)
        a: Tensor
        b: Tensor
        if isinstance(weight := getattr(module, leaf), Absent):
            layer = layer and kept_layer(module)  # It has no exchange, but a checkpoint asks it for its adapters.
            inputs, outputs = layer.sides(leaf) if layer else (module.in_features, module.out_features)
            a, b = (absent((*weight.shape[:-2], *two), torch.float32, device) for two in ((r, inputs), (outputs, r)))
        elif saved is not None:
            a, b = (
                (one[layer.held] if layer else one).to(device, torch.float32).contiguous() for one in saved[name][:2]
            )
        elif layer:
            inputs, outputs = layer.sides(leaf)
            a = _draw([derive_seed(seed, name, expert) for expert in layer.held], r, inputs, device)
            b = a.new_zeros(len(a), outputs, r)
        else:
            a = _draw([derive_seed(seed, name)], r, module.in_features, device)[0]
            b = a.new_zeros(module.out_features, r)
        if layer:
            for letter, factor in (("A", a), ("B", b)):
                module.register_parameter(f"{leaf}_lora_{letter}", _as_parameter(layer.spread(factor)))
            layer.adapters.append(_SpreadFactors(module, leaf, alpha))
            continue
        with torch.random.fork_rng(devices=[]):
            adapted: Any = Linear(module, _NAME, LoraConfig(), r, alpha)  # type: ignore[arg-type]
        adapted.cast_input_dtype_enabled = False  # Autocast would cast it back.
        for linear, factor in ((adapted.lora_A[_NAME], a), (adapted.lora_B[_NAME], b)):
            linear.weight, (linear.out_features, linear.in_features) = _as_parameter(factor), factor.shape
        model.set_submodule(path, adapted)


def _as_parameter(factor: Tensor) -> nn.Parameter:
    return factor if isinstance(factor, Absent) else nn.Parameter(factor)


def _draw(seeds: Sequence[int], r: int, inputs: int, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(len(seeds), r, inputs, device=device)
    a, bound = torch.empty(len(seeds), r, inputs), 1 / math.sqrt(inputs)  # As for any new linear layer.
    for one, seed in zip(a, seeds, strict=True):
        one.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
    return a.to(device)


def adopt_peft_adapters(model: nn.Module) -> None:
    """Has the expert layers apply the adapters that PEFT has put on them. It would form each expert's whole weight."""
    wrappers = list(filter(_is_peft_layer, model.modules()))
    for wrapper in wrappers:
        wrapper.merge = partial(_merge, wrappers, wrapper)
        if (layer := expert_layer(wrapper.get_base_layer())) and wrapper.parameter_name in layer.projections:
            layer.adapters.append(PeftFactors(wrapper, wrapper.parameter_name))
            wrapper.forward = partial(nn.Module.__call__, wrapper.base_layer)
            wrapper.unload_and_optionally_merge_module = partial(_unload, layer, wrapper)
        elif layer:
            raise ValueError(f"PEFT adapts the experts' {wrapper.parameter_name}, but Spola only {layer.projections}.")


def _merge(wrappers: Sequence[nn.Module], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Looks at all of a model's wrappers, so that a refusal leaves none of them merged."""
    if any(isinstance(parameter, DTensor) for one in wrappers for parameter in one.parameters()):
        raise ValueError("PEFT cannot merge into weights that are spread over ranks. Save a checkpoint and export it.")
    type(wrapper).merge(wrapper, *args, **kwargs)


def _unload(layer: ExpertLayer, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT asks only the outermost wrapper of a module, which takes the others with it."""
    module = type(wrapper).unload_and_optionally_merge_module(wrapper, *args, **kwargs)
    layer.adapters = [adapter for adapter in layer.adapters if not isinstance(adapter, PeftFactors)]
    return module


def rewriting_initialisers(model: nn.Module) -> list[str]:
    """Those of PEFT's that have taken the first factors out of the frozen weights."""
    configs = [config for module in model.modules() for config in vars(module).get("peft_config", {}).values()]
    return sorted(set(filter(None, map(rewriting_initialiser, configs))))


def rewriting_initialiser(config: object) -> str | None:
    kind = str(getattr(config, "init_lora_weights", "")).lower()
    return kind if kind.startswith(("pissa", "olora", "corda", "astra", "loftq", "lora_ga")) else None


def describe_adapters(model: nn.Module, name_of: Callable[[Tensor], str]) -> Iterator[Described]:
    """The plain LoRA adapters that act on the model. DoRA and other variants are left out."""
    for layer in expert_layers(model).values():
        for own in (adapter for adapter in layer.adapters if isinstance(adapter, _SpreadFactors)):
            (a, b), r = map(name_of, own.parameters), own.parameters[0].shape[1]
            yield Described(weight=a.removesuffix("_lora_A"), A=a, B=b, r=r, alpha=own.alpha, is_parameter=True)
    for wrapper in filter(_is_peft_layer, model.modules()):
        for name in _active(wrapper):
            a, b, r = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.r[name]
            if a.ndim == 2 and name not in wrapper.lora_variant and not wrapper.fan_in_fan_out:
                leaf, alpha = getattr(wrapper, "parameter_name", None), round(wrapper.scaling[name] * r, 12)
                weight = f"{name_of(a).rpartition('.lora_A.')[0]}.{leaf or 'weight'}"
                yield Described(weight=weight, A=name_of(a), B=name_of(b), r=r, alpha=alpha, is_parameter=bool(leaf))


def plain_adapters(layer: Any) -> list[tuple[nn.Linear, nn.Linear, float]]:
    """A, B and the scale of each adapter that acts on a linear layer, as `add_adapters` makes them."""
    names = _active(layer) if _is_peft_layer(layer) else []
    return [(layer.lora_A[name], layer.lora_B[name], layer.scaling[name]) for name in names]


def _is_peft_layer(module: Any) -> TypeGuard[Any]:
    return "lora_A" in dict(module.named_children()) and hasattr(module, "get_base_layer")


def _active(wrapper: Any) -> list[str]:
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A and not wrapper.merged]
