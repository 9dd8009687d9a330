"""Which of a model's weights are quantised: experts, linear layers and the head, but no router."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from spola.compat.transformers_models import float32_patterns
from spola.kernels.quantised.rounding import Scheme, quantise
from spola.kernels.quantised.tensor import Quantised
from spola.models.expert_layer import expert_layer
from spola.models.quantised.formats import Format

_ROUTER = re.compile(r"\.(\w*router\w*|gate|\w+_gate)\.")


class Target(NamedTuple):
    module: str
    is_transposed: bool
    """Whether its inputs come before its outputs. Scales are for runs of inputs."""
    is_sensitive: bool = False
    """The head and attention hold few of an MoE's weights, but at 4 bits they cause most of its loss."""

    def scheme(self, asked: Scheme) -> Scheme:
        return "int8" if self.is_sensitive else asked


def targets(model: nn.Module) -> dict[Tensor, Target]:
    return {weight: target for weight, target in _candidates(model) if weight.numel()}


def _candidates(model: Any) -> Iterator[tuple[Tensor, Target]]:
    exact, head = float32_patterns(model), model.get_output_embeddings()
    module: Any
    for path, module in model.named_modules():
        if layer := expert_layer(module):
            yield from ((getattr(module, name), Target(path, layer.is_transposed)) for name in layer.projections)
        elif (
            type(module) is nn.Linear
            and not _ROUTER.search(f".{path}.")
            and not any(part in f"{path}.weight" for part in exact)
        ):
            owner = type(model.get_submodule(path.rpartition(".")[0])).__name__
            yield module.weight, Target(path, False, module is head or owner.endswith(("Attention", "MLA")))


def packed_outlines(model: nn.Module, saved: Format | None, scheme: Scheme | None) -> dict[Tensor, Tensor]:
    """What each weight of a model on the meta device will be once it is loaded, if it will be quantised."""
    outlines = {}
    for weight, target in targets(model).items():
        name, is_transposed, _ = target
        matrix = (weight.mT if is_transposed else weight)[(0,) * (weight.ndim - 2)]
        part = saved and saved.outline(name, *matrix.shape, is_expert=weight.ndim == 3)
        if part := part or (scheme and quantise(matrix, target.scheme(scheme))):
            packed = Quantised.of([part] * len(weight) if weight.ndim == 3 else part, weight.dtype)
            outlines[weight] = packed.mT if is_transposed else packed
    return outlines
