"""Which layers tensor parallelism cuts, and how: a model's own plan or the user's, checked against the model."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from spola.compat.transformers_models import own_tensor_plan
from spola.models.expert_layer import expert_layers
from spola.parallel.recipe import Degrees, nearest_divisors

TensorPlan = Mapping[str, str | ParallelStyle]
"""A style for each pattern of module names, in which `*` stands for any text within one part of the name."""


@dataclass(frozen=True)
class Style:
    kind: type[nn.Module] = nn.Module
    """What the layer must be."""
    dim: int | None = None
    """The dimension along which the weight is cut."""
    whole: bool = True
    """Whether the layer takes and gives whole tensors, rather than this rank's channels on one side."""


STYLES = {  # By transformers' names.
    "colwise": Style(nn.Linear, 0, whole=False),
    "unit_colwise": Style(nn.Linear, 0, whole=False),  # Its heads must divide among the peers too.
    "colwise_gather_output": Style(nn.Linear, 0),
    "rowwise": Style(nn.Linear, 1, whole=False),
    "rowwise_split_input": Style(nn.Linear, 1),
    "embedding_rowwise": Style(nn.Embedding, 0),
    "embedding_colwise": Style(nn.Embedding, 1),
    "replicated_with_grad_allreduce": Style(),
    "mla_kv_a_proj": Style(),
    "local_params": Style(),  # Its own parameters that the plan calls colwise have an entry for each head or channel.
    "moe_tp_experts": Style(),  # Experts outside the common convention stay whole.
    "replicate": Style(),
}


def match_plan(model: nn.Module, plan: TensorPlan | None = None) -> Iterator[tuple[str, object, str]]:
    """Each module outside the experts that `plan`, or else the model's own, names: with the style and the pattern.

    Of a module with "local_params", its own parameters may be named too.
    """
    modules, experts = dict(model.named_modules()), tuple(f"{name}." for name in expert_layers(model))
    entries = [
        (re.compile(re.escape(pattern).replace(r"\*", "[^.]*")).fullmatch, pattern, style)
        for pattern, style in (_own_plan(modules) if plan is None else plan).items()
    ]
    owners = [name for matches, _, style in entries if style == "local_params" for name in filter(matches, modules)]
    bare = [f"{name}.{leaf}" for name in owners for leaf, _ in modules[name].named_parameters(recurse=False)]
    for matches, pattern, style in entries:
        names = [name for name in modules if matches(name) and not f"{name}.".startswith(experts)]
        names += [name for name in bare if matches(name) and style == "colwise"]
        if plan is not None and not names:
            layers = [name for name, module in modules.items() if isinstance(module, nn.Linear | nn.Embedding)]
            raise ValueError(
                f"The tensor plan has {pattern!r}, but that matches no layer outside the experts. The model's layers "
                f"begin with: {', '.join(layers[:8])}."
            )
        yield from ((name, style, pattern) for name in names)


def tensor_styles(model: nn.Module, degrees: Degrees, plan: TensorPlan | None = None) -> dict[str, str]:
    """The style of each module and bare parameter that the plan names. Raises if plan or degree do not fit."""
    if degrees.tensor == 1:
        return {}
    modules = dict(model.named_modules())
    styles: dict[str, str] = {}
    of_parameters: dict[str, str] = {}
    for name, given, pattern in match_plan(model, plan):
        if name in modules:
            styles.update(_through_adapters(name, modules[name], _name_of(given, modules[name], pattern)))
        else:
            of_parameters[name] = "colwise"
    if not styles and plan is None:
        raise ValueError(
            f"The tensor-parallel size is {degrees.tensor}, but {type(model).__name__} has no tensor plan. Use 1, or "
            "give one, as in tensor_plan={'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}."
        )
    for name, style in styles.items():
        if not isinstance(modules[name], kind := STYLES[style].kind):
            raise ValueError(
                f"The tensor plan has {style} for {name}, which is a {type(modules[name]).__name__} and no "
                f"{kind.__name__}. Give a tensor_plan without it."
            )
    _follow_ties(modules, styles)
    _check_degree(modules, styles, degrees)
    return styles | of_parameters


def _own_plan(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The outermost module has the say."""
    plans = ((name, own_tensor_plan(module)) for name, module in reversed(list(modules.items())))
    return {f"{name}.{pattern}".lstrip("."): style for name, plan in plans for pattern, style in plan.items()}


def _name_of(style: object, module: nn.Module, pattern: str) -> str:
    if isinstance(style, ColwiseParallel | RowwiseParallel) and style.use_local_output:
        takes, gives = style.input_layouts[0], style.output_layouts[0]
        columns, last = isinstance(style, ColwiseParallel), takes if isinstance(style, RowwiseParallel) else gives
        if (takes if columns else gives).is_replicate() and (last.is_replicate() or last.is_shard(-1)):
            if not isinstance(module, nn.Embedding):
                whole = "_gather_output" if columns else "_split_input"
                return ("colwise" if columns else "rowwise") + whole * last.is_replicate()
            if last.is_replicate():
                return "embedding_colwise" if columns else "embedding_rowwise"
    if not isinstance(style, str) or style not in STYLES:
        raise ValueError(
            f"The tensor plan has {style!r} for {pattern}, but the styles are: {', '.join(STYLES)}. Give a tensor_plan "
            "of those, or use a tensor-parallel size of 1."
        )
    return style


def _through_adapters(name: str, module: nn.Module, style: str) -> Iterator[tuple[str, str]]:
    """PEFT's LoRA layer is cut by cutting its base, and that of its two factors which touches the cut side."""
    if not hasattr(module, "base_layer") or STYLES[style].dim is None:
        yield name, style
        return
    if not hasattr(module, "lora_A") or getattr(module, "lora_variant", None):
        raise ValueError(f"{name} has an adapter other than plain LoRA. Use a tensor-parallel size of 1.")
    yield f"{name}.base_layer", style
    factor = "lora_A" if STYLES[style].dim else "lora_B"
    for adapter, _ in module.get_submodule(factor).named_children():
        yield f"{name}.{factor}.{adapter}", style


def _follow_ties(modules: Mapping[str, nn.Module], styles: dict[str, str]) -> None:
    """A layer whose weight another layer cuts gets the style that cuts it likewise, and looks whole from outside."""
    cut = {id(modules[name].weight): name for name, style in styles.items() if STYLES[style].dim is not None}
    for name, module in modules.items():
        for other in (cut[id(own)] for own in module.parameters(recurse=False) if id(own) in cut):
            dim = STYLES[styles[other]].dim
            for style, how in STYLES.items():
                if how.dim == dim and how.whole and isinstance(module, how.kind):
                    styles.setdefault(name, style)
            if name not in styles or STYLES[styles[name]].dim != dim:
                raise ValueError(
                    f"{name} shares its weight with {other}, but the tensor plan does not cut them alike. Give both "
                    "styles that cut the same dimension, or neither a style."
                )


def _check_degree(modules: Mapping[str, nn.Module], styles: Mapping[str, str], degrees: Degrees) -> None:
    counts = {name: _units(modules, name, style) for name, style in styles.items() if not STYLES[style].whole}
    for name, (count, what) in counts.items():
        if count % degrees.tensor:
            common = math.gcd(degrees.ranks, *(count for count, _ in counts.values()))
            raise ValueError(
                f"The tensor-parallel size is {degrees.tensor}, but it must divide the {count} {what} of {name}: use "
                f"{nearest_divisors(degrees.tensor, common)}."
            )


def _units(modules: Mapping[str, nn.Module], name: str, style: str) -> tuple[int, str]:
    """What a rank must get whole of a layer whose neighbours see only its share."""
    layer: Any = modules[name]
    channels = layer.in_features if STYLES[style].dim else layer.out_features
    owner = modules[re.sub(r"\.(base_layer|lora_[AB]\.[^.]*)$", "", name).rpartition(".")[0]]
    heads = getattr(owner, "num_heads", None)
    if isinstance(size := getattr(owner, "head_dim", None), int) and channels % size == 0:
        return channels // size, "heads"
    return (heads, "heads") if isinstance(heads, int) and channels % heads == 0 else (channels, "channels")
