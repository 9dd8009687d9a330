"""Mixture-of-Experts models across processes and machines, on PyTorch.

Example:
    import torch
    from spola import MoE, fleet

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"ep_degree": 2}  # Each of two ranks holds half of the experts.
    fleet.init(is_collective=True, strategy=strategy)
    model = fleet.distributed_model(MoE(hidden=64, expert_hidden=128, num_experts=8, top_k=2))
    optimizer = fleet.distributed_optimizer(torch.optim.AdamW(model.parameters()))
    for x in torch.randn(10, 4, 32, 64):
        optimizer.minimize((model(x) - x.sin()).square().mean() + 0.01 * model.balance_loss)
        optimizer.zero_grad()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spola.import_hooks import after_import

if TYPE_CHECKING:
    from spola.channel.window import Window as Window
    from spola.checkpoint import (
        CheckpointError as CheckpointError,
        load_checkpoint as load_checkpoint,
        save_checkpoint as save_checkpoint,
    )
    from spola.data import DistributedBatchSampler as DistributedBatchSampler
    from spola.exchange import (
        Exchange as Exchange,
        Pending as Pending,
        Quant as Quant,
        Routed as Routed,
        Stats as Stats,
        balance as balance,
    )
    from spola.group.errors import PeerError as PeerError
    from spola.memory.pool import release_memory as release_memory
    from spola.models.moe import MoE as MoE
    from spola.parallel.expert_placement import expert_loads as expert_loads, place_experts as place_experts
    from spola.resharding import (
        Layout as Layout,
        plan_reshard as plan_reshard,
        reshard as reshard,
        reshard_into as reshard_into,
    )

# Public names load on first use, which keeps `import spola` quick.
_PUBLIC = {
    "channel.window": ("Window",),
    "checkpoint": ("CheckpointError", "load_checkpoint", "save_checkpoint"),
    "data": ("DistributedBatchSampler",),
    "exchange": ("Exchange", "Pending", "Quant", "Routed", "Stats", "balance"),
    "group.errors": ("PeerError",),
    "memory.pool": ("release_memory",),
    "models.moe": ("MoE",),
    "parallel.expert_placement": ("expert_loads", "place_experts"),
    "resharding": ("Layout", "plan_reshard", "reshard", "reshard_into"),
}
_HOMES = {name: f"spola.{module}" for module, names in _PUBLIC.items() for name in names}

__all__ = list(_HOMES)

# At once if torch is loaded, and otherwise as soon as it is, so that the command's help need not wait for torch.
after_import("torch", lambda _: import_module("spola.backend").register())
# Likewise `DistributedConfig(ep_implementation="spola")`, whose code loads only if a model asks for it.
after_import(
    "transformers.distributed.expert_parallel",
    lambda module: module.EPImplementationInterface.register(
        "spola", lambda *arguments: import_module("spola.parallel.plugin").implementation(*arguments)
    ),
)


def __getattr__(name: str) -> Any:
    if name == "fleet":
        return import_module("spola.fleet")
    if name not in _HOMES:
        raise AttributeError(f"module 'spola' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "fleet"]
