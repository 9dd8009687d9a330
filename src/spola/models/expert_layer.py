"""One layer's experts, in any layout: where a token is dispatched, multiplied and combined.

A module holds experts if it follows transformers' convention: weights with one entry for each expert, and
`forward(hidden_states, top_k_index, top_k_weights)`. Only this file knows that convention.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from spola.compat.dtensor import as_part_of, local
from spola.compat.transformers_models import apply_gate, apply_post_expert_norm
from spola.exchange import Exchange
from spola.exchange.routed import dispatch_again
from spola.group.team import Team
from spola.kernels.experts import Experts, Source, run_experts
from spola.kernels.experts.activation import Activation, recognise
from spola.kernels.grouped import Counts, as_counts
from spola.kernels.grouped.linear import project
from spola.kernels.grouped.projection import Factors, Projection
from spola.kernels.native import NATIVE_TYPES, autocast_type, is_native
from spola.models.token_split import gather_tokens, own_tokens
from spola.tracing import traced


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
        self.on_routing: Callable[[Tensor, Tensor], Tensor] | None = None
        """Sees each call's expert ids and weights [T, K], and gives the ids to send: -1 sends a token nowhere."""

    def connect(self, exchange: Exchange, mesh: DeviceMesh | None, tensor_group: dist.ProcessGroup | None) -> None:
        """From here on, all ranks of the exchange must run the layer's forward and backward equally often."""
        self.exchange, self.mesh, self.tensor_group = exchange, mesh, tensor_group
        self.module.expert_layer = self
        if not hasattr(self.module, "calls_its_layer"):
            self.module.forward = self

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
        ids = top_k_index if self.on_routing is None else self.on_routing(top_k_index, top_k_weights)
        if self.exchange is None:
            return type(self.module).forward(self.module, hidden_states, top_k_index, top_k_weights)
        return self.compute(hidden_states, ids, top_k_weights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def compute(self, hidden_states: Tensor, ids: Tensor, top_k_weights: Tensor) -> Any:
        """The same by Spola's kernels, also with no exchange. An id of -1 is an empty slot."""
        exchange = self.exchange or _own_exchange(self.num_experts, os.getpid())
        x = hidden_states.to(autocast_type(hidden_states))
        x, ids, weights = own_tokens(self.tensor_group, x, ids, top_k_weights)
        if self._fuses(x):
            routed = exchange.dispatch(x, ids, weights)
            # Within a host, sending the tokens once more costs less than keeping a row for each of their experts.
            is_near = exchange.transport == "shared" or exchange.team.size == 1
            source = Source(x, dispatch_again(routed)) if is_near else None
            assert routed.weights is not None
            combined = exchange.combine(self.run(routed.rows, as_counts(routed.counts), routed.weights, source), routed)
        else:
            routed = exchange.dispatch(x, ids)
            combined = exchange.combine(self.run(routed.rows, as_counts(routed.counts)), routed, weights)
        return gather_tokens(self.tensor_group, combined, len(hidden_states)).to(hidden_states.dtype)

    @traced("experts")
    def run(self, rows: Tensor, counts: Counts, weights: Tensor | None = None, source: Source | None = None) -> Tensor:
        """[R, H] to [R, H], times the `weights` [R]. The i-th of the `held` experts takes `counts[i]` rows."""
        rows, (up, down) = rows.to(autocast_type(rows)), map(self.projection, self.projections)
        if weights is not None and self._fuses(rows) and self.activation:
            return run_experts(rows, counts, weights, Experts(up, self.activation, down), source)
        results = project(self._activate(project(rows, counts, up)).to(rows.dtype), counts, down)
        if self.module.has_post_expert_norm:
            ids = torch.tensor(self.held, dtype=torch.int64).to(rows.device, non_blocking=True)
            ids = ids.repeat_interleave(torch.as_tensor(counts, dtype=torch.int64), output_size=len(rows))
            results = apply_post_expert_norm(self.module, results, ids)
        return results if weights is None else results * weights[:, None]

    @cached_property
    def activation(self) -> Activation | None:
        """The module's, if a trial finds it among those that the fused operation knows."""
        module, parts = self.module, list(self.module.modules())
        names = (name for name, _ in (*module.named_parameters(), *module.named_buffers()))
        if module.has_post_expert_norm or not all(name.startswith(self.projections) for name in names):
            return None
        constants = [value for part in parts for value in vars(part).values() if type(value) in (int, float)]
        modes = [part.training for part in parts]
        try:
            with torch.random.fork_rng(devices=[]):
                module.train()  # So that dropout shows.
                return recognise(self._activate, self.sides(self.projections[0])[1], module.has_gate, constants)
        finally:
            for part, mode in zip(parts, modes, strict=True):
                part.training = mode

    def by_matrix(self, projection: str, weight: Tensor) -> list[Tensor]:
        """Views of a tensor with the shape of a weight: two where that has the gate and the up projection in one."""
        if projection != "gate_up_proj":
            return [weight]
        dim = -1 if self.is_transposed else -2
        if getattr(self.module, "is_concatenated", True):
            return list(weight.chunk(2, dim))
        return list(weight.unflatten(dim, (-1, 2)).unbind(dim))

    def _fuses(self, rows: Tensor) -> bool:
        # Without gradients a GPU gains nothing by it, and would pay for the weights' own all-to-all.
        trains_on_gpu = rows.is_cuda and torch.is_grad_enabled() and rows.dtype in NATIVE_TYPES
        return (trains_on_gpu or is_native(rows, self.module.down_proj)) and self.activation is not None

    def _activate(self, projected: Tensor) -> Tensor:
        inner: Tensor = apply_gate(self.module, projected) if self.module.has_gate else self.module.act_fn(projected)
        return inner

    def projection(self, name: str) -> Projection:
        """Of the `held` experts."""
        weight = local(getattr(self.module, name))
        bias = local(getattr(self.module, f"{name}_bias")) if self.module.has_bias else None
        adapters = [
            own for adapter in self.adapters if adapter.projection == name for own in adapter.factors(self.held)
        ]
        return Projection(weight if self.is_transposed else weight.mT, bias, adapters)


@cache
def _own_exchange(num_experts: int, _process: int) -> Exchange:
    """Sorts rows by expert within one process. No model holds it, as it cannot be pickled, and no fork shares it."""
    return Exchange(num_experts, Team())


def kept_layer(module: Any) -> ExpertLayer:
    """The layer of a module that holds experts. It stays with the module, so its trial is made once."""
    if "expert_layer" not in vars(module) or module.expert_layer.module is not module:  # As in a shallow copy.
        module.expert_layer = ExpertLayer(module)
    layer: ExpertLayer = module.expert_layer
    return layer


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
