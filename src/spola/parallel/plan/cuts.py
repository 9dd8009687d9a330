"""Where a model is cut: each parameter's `Layout` over the ranks. A run and a dry run both go by these."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard

from spola.kernels.quantised.tensor import is_quantised
from spola.models.expert_layer import ExpertLayer
from spola.parallel.plan.tensor_plan import STYLES
from spola.parallel.recipe import Degrees
from spola.resharding import Layout


@dataclass(frozen=True, eq=False)
class Cut:
    layout: Layout
    """Over a stage's ranks, as ("replica", "shard", "expert") for an expert's weight, or else with "tensor" last."""
    expert: bool
    inner: int | None
    """The dimension that the last axis cuts."""
    shard: int | None
    """FSDP2's dimension. It is never the inner one: nested uneven shards are beyond DTensor."""
    partial: bool
    """Whether every rank has the whole parameter, but only a part of its gradient."""
    degrees: Degrees
    stages: tuple[int, ...] = (0,)
    """Those that hold the parameter, each in this layout."""
    is_absent: bool = False
    """Whether it is seen from any other stage."""

    def on_stage(self, stage: int) -> "Cut":
        return self if stage in self.stages else _cut(self.degrees, False, None, None, False, self.stages, True)

    @property
    def gathered(self) -> "Cut":
        """The parameter as a layer computes with it."""
        return _cut(self.degrees, self.expert, self.inner, None, self.partial, self.stages, self.is_absent)


@lru_cache(maxsize=1024)
def _cut(
    degrees: Degrees,
    expert: bool,
    inner: int | None,
    shard: int | None,
    partial: bool,
    stages: tuple[int, ...] = (0,),
    is_absent: bool = False,
) -> Cut:
    ranks = np.arange(degrees.ranks).reshape(degrees.expert_grid if expert else degrees.dense_grid)
    layout = Layout(ranks, [Replicate() if dim is None else Shard(dim) for dim in (None, shard, inner)])
    return Cut(layout, expert, inner, shard, partial, degrees, stages, is_absent)


def plan_cuts(
    model: nn.Module,
    layers: Mapping[str, ExpertLayer],
    degrees: Degrees,
    styles: Mapping[str, str],
    holders: Mapping[Tensor, tuple[int, ...]],
) -> dict[str, Cut]:
    """Each parameter's cut, under every name that it has. The model may be on the meta device, or cut already."""
    experts = {layer.module for layer in layers.values()}
    around_experts = {module for name in layers for module in model.get_submodule(name).modules()}  # Such as adapters.
    by_identity: dict[int, Cut] = {}
    for path, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False):
            stages = holders[parameter]
            if module in experts:
                cut = _cut(degrees, True, 0, _expert_shard_dim(parameter.shape, degrees), False, stages)
            elif module in around_experts or styles.get(path) == "replicated_with_grad_allreduce":
                cut = _cut(degrees, False, None, None, True, stages)
            else:
                style = STYLES[styles.get(path, "replicate")]
                dim = style.dim if leaf == "weight" or (leaf, style.dim) == ("bias", 0) else None
                dim = 0 if f"{path}.{leaf}" in styles else dim
                cut = _cut(degrees, False, dim, _free_dim(parameter.shape, dim, degrees.sharding), False, stages)
            # Quantised weights are mapped, so a host's ranks share them as they are. FSDP2 would gather them widened.
            by_identity.setdefault(id(parameter), cut.gathered if is_quantised(parameter) else cut)
    return {name: by_identity[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}


def _expert_shard_dim(shape: torch.Size, degrees: Degrees) -> int | None:
    """FSDP2 cannot shard experts of which the last rank has none."""
    last_rank_has = _cut(degrees, True, 0, None, False).layout.local_shape(shape, degrees.ranks - 1)[0]
    return _free_dim(shape, 0, degrees.expert_sharding) if last_rank_has else None


def _free_dim(shape: torch.Size, taken: int | None, shards: int) -> int | None:
    """FSDP2 pads dimension 0 only, so any other must divide evenly."""
    if shards == 1 or 0 in shape:
        return None
    return next((dim for dim, size in enumerate(shape) if dim != taken and (dim == 0 or size % shards == 0)), None)
