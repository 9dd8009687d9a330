"""Mixture-of-Experts models across processes and machines, on PyTorch.

Example:
    import torch
    from spola import MoE, fleet

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"ep_degree": 2}  # Each of two ranks holds half of the experts.
    fleet.init(is_collective=True, strategy=strategy)
    model = fleet.distributed_model(MoE(hidden=64, expert_hidden=128, num_experts=8, top_k=2))
    optimizer = fleet.distributed_optimizer(torch.optim.AdamW(model.parameters()))
    for x in torch.randn(10, 4, 32, 64, device=fleet.device()):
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
    from spola.hf_trainer.mixin import TrainerMixin as TrainerMixin
    from spola.memory.pool import release_memory as release_memory
    from spola.models.experts import Experts as Experts
    from spola.models.moe import MoE as MoE
    from spola.models.routing.recording import record_routing as record_routing, replay_routing as replay_routing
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
    "hf_trainer.mixin": ("TrainerMixin",),
    "models.experts": ("Experts",),
    "models.moe": ("MoE",),
    "models.routing.recording": ("record_routing", "replay_routing"),
    "parallel.expert_placement": ("expert_loads", "place_experts"),
    "resharding": ("Layout", "plan_reshard", "reshard", "reshard_into"),
}
_HOMES = {name: f"spola.{module}" for module, names in _PUBLIC.items() for name in names}

__all__ = list(_HOMES)


def _lazy(module: str, function: str) -> Any:
    return lambda *args, **kwargs: getattr(import_module(f"spola.{module}"), function)(*args, **kwargs)


# At once if torch is loaded, and otherwise as soon as it is, so that the command's help need not wait for torch.
after_import("torch", lambda _: import_module("spola.backend").register())
# Likewise the options that transformers gains. Their code loads only if a model asks for it.
after_import(
    "transformers.distributed.expert_parallel",
    lambda module: module.EPImplementationInterface.register("spola", _lazy("parallel.plugin", "implementation")),
)
after_import(
    "transformers.integrations.moe",
    lambda module: module.ExpertsInterface.register("spola", _lazy("models.experts_implementation", "forward")),
)
after_import(
    "peft.tuners.lora.layer",
    lambda module: _lazy("compat.peft_layers", "around_parameter_adapters")(
        module.ParamWrapper, _lazy("models.experts_implementation", "adapting")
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
