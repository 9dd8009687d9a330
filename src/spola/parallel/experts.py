"""Expert parallelism for every model that follows transformers' experts convention."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from spola.exchange import Exchange
from spola.kernels.grouped.linear import as_computed, as_counts
from spola.models.expert_layer import Adapter, holds_experts, run_experts
from spola.models.token_split import gather_tokens, own_tokens
from spola.parallel.mesh import Mesh


class ParallelExperts:
    """The forward of one experts module: tokens go to their experts' ranks, through the experts, and back.

    The ranks of `tensor_group` hold the same tokens. Each sends only a share of them, so every token is computed once.
    """

    def __init__(self, module: Any, exchange: Exchange, tensor_group: dist.ProcessGroup | None = None) -> None:
        self.module = module
        self.exchange = exchange
        self.tensor_group = tensor_group
        self.adapter: Adapter | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Shapes depend on every rank's routing.
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` and the result are [T, H]; the others are [T, K]."""
        group, exchange = self.tensor_group, self.exchange
        x, ids, weights = own_tokens(group, as_computed(hidden_states), top_k_index, top_k_weights)
        routed = exchange.dispatch(x, ids)
        rows = run_experts(self.module, routed.rows, as_counts(routed.counts), exchange.local_experts, self.adapter)
        combined: Tensor = exchange.combine(rows, routed, weights)
        return gather_tokens(group, combined, len(hidden_states)).to(hidden_states.dtype)


def distribute_experts(model: nn.Module, mesh: Mesh) -> None:
    """Leaves each rank its own experts, as Shard(0) DTensors, and sends tokens to them. Collective.

    The model may be on the meta device. From here on, all ranks must call its forward and backward equally often.
    """
    if mesh.experts is None:  # One process holds every expert, so the model's own forward serves.
        return
    placements: list[Placement] = [*[Replicate()] * (mesh.experts.ndim - 1), Shard(0)]
    for module in filter(holds_experts, model.modules()):
        exchange = Exchange(len(module.get_parameter("down_proj")), mesh.experts.get_group("expert"))
        module.forward = ParallelExperts(module, exchange, mesh.tensor)
        for name, whole in list(module.named_parameters(recurse=False)):
            part = whole.detach()[list(exchange.local_experts)]
            shard = DTensor.from_local(part, mesh.experts, placements, shape=whole.shape, stride=whole.stride())
            module.register_parameter(name, nn.Parameter(shard, whole.requires_grad))


def parallel_forward(module: nn.Module) -> ParallelExperts | None:
    """That of a distributed experts module, also where transformers' loader has wrapped it. None for any other."""
    forward = getattr(module, "parallel_forward", module.forward)
    return forward if isinstance(forward, ParallelExperts) else None


def exchange_of(module: nn.Module) -> Exchange | None:
    """The exchange of a distributed experts module, and None for any other module."""
    return forward.exchange if (forward := parallel_forward(module)) else None


def local_experts(module: nn.Module) -> list[int] | None:
    """The ids of the experts whose weights an experts module holds on this rank, and None for any other module."""
    if exchange := exchange_of(module):
        return exchange.local_experts
    return list(range(len(module.get_parameter("down_proj")))) if holds_experts(module) else None
