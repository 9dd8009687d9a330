"""Reads a strategy. Each field that was set is followed, or refused, or reported as having no effect."""

import math
from collections.abc import Iterator
from typing import Any

from spola.parallel.recipe import LossScaling, Recipe
from spola.strategy.section import Section
from spola.strategy.strategy import DistributedStrategy, fields_of

_SEQUENCE, _SEARCH = "a cut of the sequence", "a layout found by search"
_IN_HYBRID = "a degree in this place; give it in hybrid_configs"
# What a field asks for, where anything but its default would change the result or the layout.
_REFUSED = {
    "sharding_configs.pp_degree": _IN_HYBRID,
    "pipeline_configs.schedule_mode": "another schedule than 1F1B",
    "hybrid_configs.sep_degree": _SEQUENCE,
    "hybrid_configs.cp_degree": _SEQUENCE,
    "hybrid_configs.cp_sharding_degree": _SEQUENCE,
    "hybrid_configs.moe_sharding_degree": "a sharding degree of the experts' own; they follow sharding_degree",
    "sharding_configs.mp_degree": _IN_HYBRID,
    "sharding_configs.dp_degree": _IN_HYBRID,
    "sharding_configs.gradient_merge_acc_step": "merging in this place; use gradient_merge",
    "hybrid_configs.sharding_configs.accumulate_steps": "merging in this place; use gradient_merge",
    "localsgd": "local SGD",
    "adaptive_localsgd": "local SGD",
    "a_sync_configs.k_steps": "geo-SGD",
    "dgc": "compressed gradients",
    "fp16_allreduce": "gradients summed in float16",
    "amp_configs.use_optimizer_fp16": "optimizer state in float16",
    "lars": "another optimizer; pass your own to distributed_optimizer",
    "lamb": "another optimizer; pass your own to distributed_optimizer",
    "sync_batch_norm": "batch statistics over all ranks; use torch.nn.SyncBatchNorm",
    "asp": "sparse weights",
    "qat": "quantisation-aware training",
    "auto": _SEARCH,
    "semi_auto": _SEARCH,
    "auto_search": _SEARCH,
    "mode": "a graph that Paddle cuts, or mixed hardware",
    "heter_ccl_mode": "mixed hardware",
    "is_fl_ps_mode": "federated learning",
    "with_coordinator": "federated learning",
    "downpour_table_param": "Paddle's own tables; use fleet.SparseEmbedding",
    "gradient_scale_configs.scale_strategy": "another rule than the mean over the ranks",
}
_HARMLESS = [("mode", "PS"), ("a_sync_configs.k_steps", 0)]  # Paddle sets the second with a_sync.


def read_strategy(strategy: DistributedStrategy) -> tuple[Recipe, str | None]:
    """The recipe, and a warning about the fields that have no effect. Raises ValueError for what cannot be followed."""
    if not isinstance(strategy, DistributedStrategy):
        raise ValueError(f"strategy is a {type(strategy).__name__}, but it must be a fleet.DistributedStrategy.")
    fields = _Fields(strategy)
    refused = [
        f"\n  {path}{'' if isinstance(value, tuple) else f' = {value}'} asks for {_REFUSED[path]}"
        for path, value in fields.unread.items()
        if path in _REFUSED and value != _lookup(DistributedStrategy(), path) and (path, value) not in _HARMLESS
    ]
    if refused:
        raise ValueError(f"Spola does not support this, so take it out of the strategy:{''.join(refused)}")
    fields.read("a_sync")  # The servers' side follows it.
    recipe = Recipe(**_degrees(fields), **_recompute(fields), **_amp(fields), **_merge(fields))
    if idle := [path for path in fields.unread if path not in _REFUSED]:
        return recipe, (
            "These fields of the strategy have no effect, as they tune Paddle's own runtime or belong to a switch that "
            f"is off: {', '.join(idle)}."
        )
    return recipe, None


class _Fields:
    def __init__(self, strategy: DistributedStrategy) -> None:
        self._strategy = strategy
        self.unread = dict(_leaves(fields_of(strategy), ""))
        """What was set and has not been looked at."""

    def read(self, path: str, least: float = -math.inf, most: float = math.inf) -> Any:
        self.unread.pop(path, None)
        value = _lookup(self._strategy, path)
        if isinstance(value, int | float) and not (least <= value <= most and math.isfinite(value)):
            limit = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
            raise ValueError(f"{path} is {value}, but it must be {limit}.")
        return value

    def degree(self, path: str) -> int | None:
        """None if it was not set."""
        return self.read(path, 1) if path in self.unread else None


def _leaves(section: Section, path: str) -> Iterator[tuple[str, Any]]:
    for name, value in section.given().items():
        yield from _leaves(value, f"{path}{name}.") if isinstance(value, Section) else [(path + name, value)]


def _lookup(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = getattr(value, name)
    return value


def _degrees(fields: _Fields) -> dict[str, Any]:
    if fields.unread.get("hybrid_configs.dp_degree") == -1:  # Paddle's word for what is left.
        fields.read("hybrid_configs.dp_degree")
    sharding = _either(fields, "hybrid_configs.sharding_degree", "sharding", "sharding_configs.sharding_degree")
    tensor = _either(
        fields, "hybrid_configs.mp_degree", "tensor_parallel", "tensor_parallel_configs.tensor_parallel_degree"
    )
    stages = fields.degree("hybrid_configs.pp_degree")
    if fields.read("pipeline") and stages is None:
        raise ValueError("pipeline is on, but the number of stages is not given. Set hybrid_configs.pp_degree.")
    return {
        "pipeline": stages or 1,
        "data": fields.degree("hybrid_configs.dp_degree"),
        "sharding": sharding,
        "tensor": tensor or 1,
        "expert": fields.degree("hybrid_configs.ep_degree"),
        "sharding_stage": fields.read("sharding_configs.stage", 1, 3)
        if sharding != 1 or fields.read("sharding")
        else 1,
    }


def _either(fields: _Fields, hybrid: str, switch: str, switched: str) -> int | None:
    """A degree that has two spellings. None if the switch is on and neither gives a degree."""
    first = fields.degree(hybrid) or 1
    if not fields.read(switch):
        return first
    second = fields.degree(switched)
    if first > 1 and second not in (None, 1, first):
        raise ValueError(f"{hybrid} is {first}, but {switched} is {second}, and they mean the same. Keep one.")
    return first if first > 1 else second


def _recompute(fields: _Fields) -> dict[str, Any]:
    return {"recompute": tuple(fields.read("recompute_configs.checkpoints"))} if fields.read("recompute") else {}


def _amp(fields: _Fields) -> dict[str, Any]:
    if not fields.read("amp"):
        return {}
    bfloat16, float16 = fields.read("amp_configs.use_pure_bf16"), fields.read("amp_configs.use_pure_fp16")
    if bfloat16 and float16:
        raise ValueError("amp_configs has both use_pure_bf16 and use_pure_fp16. Keep one.")
    if bfloat16:  # It has the range of float32, so needs no loss scaling.
        return {"amp": "bfloat16"}
    scaling = LossScaling(
        initial=fields.read("amp_configs.init_loss_scaling", 1e-30),
        dynamic=fields.read("amp_configs.use_dynamic_loss_scaling"),
        grow_after=fields.read("amp_configs.incr_every_n_steps", 1),
        shrink_after=fields.read("amp_configs.decr_every_n_nan_or_inf", 1),
        growth=fields.read("amp_configs.incr_ratio", 1),
        shrinkage=fields.read("amp_configs.decr_ratio", 0.001, 0.999),
    )
    return {"amp": "float16", "loss_scaling": scaling}


def _merge(fields: _Fields) -> dict[str, Any]:
    if not fields.read("gradient_merge"):
        return {}
    return {
        "merge_steps": fields.read("gradient_merge_configs.k_steps", 1),
        "merge_average": fields.read("gradient_merge_configs.avg"),
    }
