"""One layer's experts, in any layout: where a token is dispatched, multiplied and combined.

A module holds experts if it follows transformers' convention: weights with one entry for each expert, and
`forward(hidden_states, top_k_index, top_k_weights)`. Only this file knows that convention.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from spola.compat.dtensor import as_part_of, local
from spola.compat.transformers_models import apply_gate, apply_post_expert_norm
from spola.exchange import Exchange
from spola.kernels.grouped.linear import Counts, as_computed, as_counts, grouped_linear
from spola.models.routing_replay import RoutingReplay
from spola.models.token_split import gather_tokens, own_tokens
from spola.tracing import traced

Factors = tuple[Tensor, Tensor, float]
"""LoRA's A [L, r, in] and B [L, out, r] for the L experts that a rank holds, and its scale."""


class Adapter(Protocol):
    projection: str

    def factors(self, held: Sequence[int]) -> Iterator[Factors]: ...


class ExpertLayer:
    """Describes an experts module, which may be on the meta device. After `connect` it is that module's forward."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.is_transposed: bool = module.is_transposed
        """Whether a weight is [E, in, out], and not [E, out, in]."""
        self.projections = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        self.num_experts: int = module.down_proj.shape[0]
        self.inner, self.hidden = self.sides("down_proj")
        self.adapters: list[Adapter] = []
        self.exchange: Exchange | None = None
        """None leaves the work to the module's own forward, which needs every expert."""
        self.mesh: DeviceMesh | None = None
        """Its last axis spreads the experts, and any other has replicas of them. None in a world of one."""
        self.tensor_group: dist.ProcessGroup | None = None
        """Ranks that hold the same tokens. Each sends only a share of them, so every token is computed once."""
        self.on_routing: Callable[[Tensor], Tensor] | None = None
        """Sees each call's expert ids [T, K], and gives those to send: -1 keeps a token from the experts."""
        self.replay: RoutingReplay | None = None

    def connect(self, exchange: Exchange, mesh: DeviceMesh | None, tensor_group: dist.ProcessGroup | None) -> None:
        """From here on, all ranks of the exchange must run the layer's forward and backward equally often."""
        self.exchange, self.mesh, self.tensor_group = exchange, mesh, tensor_group
        self.module.expert_layer = self.module.forward = self

    @property
    def held(self) -> list[int]:
        """The ids of the experts whose weights this rank has."""
        return list(range(self.num_experts)) if self.exchange is None else self.exchange.local_experts

    def sides(self, projection: str) -> tuple[int, int]:
        """Its inputs and outputs."""
        _, rows, columns = getattr(self.module, projection).shape
        return (rows, columns) if self.is_transposed else (columns, rows)

    def spread(self, part: Tensor) -> Tensor:
        """A tensor with an entry for every expert, from those for the `held` ones."""
        if self.mesh is None:
            return part
        placements = [*[Replicate()] * (self.mesh.ndim - 1), Shard(0)]
        return as_part_of((self.num_experts, *part.shape[1:]), part, self.mesh, placements)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Shapes depend on every rank's routing.
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        """`hidden_states` and the result are [T, H]; the others are [T, K]."""
        if self.replay is not None:
            self.replay.stop()
        ids = top_k_index if self.on_routing is None else self.on_routing(top_k_index)
        if (exchange := self.exchange) is None:
            return type(self.module).forward(self.module, hidden_states, top_k_index, top_k_weights)
        x, ids, weights = own_tokens(self.tensor_group, as_computed(hidden_states), ids, top_k_weights)
        routed = exchange.dispatch(x, ids)
        combined = exchange.combine(self.run(routed.rows, as_counts(routed.counts)), routed, weights)
        return gather_tokens(self.tensor_group, combined, len(hidden_states)).to(hidden_states.dtype)

    @traced("experts")
    def run(self, rows: Tensor, counts: Counts) -> Tensor:
        """[R, H] to [R, H]. The i-th of the `held` experts takes `counts[i]` rows."""
        module, rows, (first, second) = self.module, as_computed(rows), self.projections
        inner = self._project(first, rows, counts)
        inner = apply_gate(module, inner) if module.has_gate else module.act_fn(inner)
        results = self._project(second, inner.to(rows.dtype), counts)
        if module.has_post_expert_norm:
            ids = torch.tensor(self.held, dtype=torch.int64).to(rows.device, non_blocking=True)
            ids = ids.repeat_interleave(torch.as_tensor(counts, dtype=torch.int64), output_size=len(rows))
            results = apply_post_expert_norm(module, results, ids)
        return results

    def _project(self, name: str, rows: Tensor, counts: Counts) -> Tensor:
        weight = local(getattr(self.module, name))
        bias = local(getattr(self.module, f"{name}_bias")) if self.module.has_bias else None
        result = grouped_linear(rows, counts, weight if self.is_transposed else weight.mT, bias)
        for adapter in self.adapters:  # The adapted weight is never formed, since it would be as large as the model.
            for a, b, scale in adapter.factors(self.held) if adapter.projection == name else ():
                result = result + grouped_linear(grouped_linear(rows, counts, a.mT) * scale, counts, b.mT)
        return result


def expert_layer(module: nn.Module) -> ExpertLayer | None:
    """The layer of a module that holds experts, and None for any other."""
    if not (hasattr(module, "has_gate") and hasattr(module, "is_transposed")):  # transformers marks them so.
        return None
    layer: ExpertLayer = vars(module).get("expert_layer") or ExpertLayer(module)
    return layer


def expert_layers(model: nn.Module) -> dict[str, ExpertLayer]:
    """A model's layers in its order, by the names that their modules have without PEFT's wrappers."""
    found = ((name, expert_layer(module)) for name, module in model.named_modules())
    return {name.replace(".base_layer", ""): layer for name, layer in found if layer is not None}


def block_of(model: nn.Module, name: str) -> nn.Module:
    """The module that holds a layer's experts and their router."""
    return model.get_submodule(name.rpartition(".")[0])
