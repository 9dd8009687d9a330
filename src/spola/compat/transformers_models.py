"""The conventions of transformers' model classes. It imports nothing of transformers, which takes seconds."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    inner: Tensor = experts._apply_gate(gate_up)
    return inner


def apply_post_expert_norm(experts: Any, rows: Tensor, ids: Tensor) -> Tensor:
    normed: Tensor = experts._apply_post_expert_norm(rows, ids)
    return normed


def experts_implementation_of(experts: Any) -> str | None:
    return getattr(getattr(experts, "config", None), "_experts_implementation", None)


def has_remote_experts(experts: Any) -> bool:
    return bool(getattr(experts, "_is_expert_parallel", False))


def block_class_names(module: Any) -> Sequence[str]:
    return getattr(module, "_no_split_modules", None) or ()


def router_classes(model: Any) -> tuple[type, ...]:
    """Those of the modules whose results `output_router_logits` gives."""
    entries = [(getattr(module, "_can_record_outputs", None) or {}).get("router_logits") for module in model.modules()]
    recorders = [one for entry in entries for one in (entry if isinstance(entry, list) else [entry])]
    kinds = (getattr(recorder, "target_class", recorder) for recorder in recorders)
    return tuple({kind for kind in kinds if isinstance(kind, type)})


def float32_patterns(model: Any) -> Sequence[str]:
    """Parts of the names of the tensors that stay in float32 in any type."""
    return getattr(model, "_keep_in_fp32_modules_strict", None) or ()


def own_tensor_plan(module: Any) -> dict[str, Any]:
    """transformers' classes keep it privately. Any other module may have a dict `tp_plan`."""
    plans = (inspect.getattr_static(module, name, None) for name in ("_tp_plan", "tp_plan"))
    return {pattern: style for plan in plans if isinstance(plan, Mapping) for pattern, style in plan.items()}


def mark_initialised(holder: Tensor | nn.Module) -> None:
    """The model's rules, and the loader, then leave its values alone."""
    vars(holder)["_is_hf_initialized"] = True


def apply_initialisation_rules(model: Any, module: Any) -> None:
    model._init_weights(module)


def config_from_fields(kind: Any, fields: dict[str, Any]) -> Any:
    """From the content of a config.json, in which an infinity is an object that only the file reader decodes."""
    return kind.from_dict(kind._decode_special_floats(fields))


def compile_chat_template(source: str) -> Any:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


def is_eager(model: Any) -> bool:
    """Whether its attention forms the scores of all queries and keys."""
    return bool(model.config.get_text_config()._attn_implementation == "eager")


def choose_experts(config: Any, implementation: str) -> None:
    """For experts outside a model, which would do it by `set_experts_implementation`."""
    config._experts_implementation = implementation
