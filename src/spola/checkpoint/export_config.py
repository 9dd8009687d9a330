"""An export's config.json: the origin's as it was written, with only what training has changed.

transformers 5 respells a config as it saves it, and transformers 4, vLLM and llama.cpp misread some of that.
"""

import contextlib
import copy
import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

from spola.compat.transformers_models import config_from_fields
from spola.models.pretrained.saved_layout import PREDICTION_LAYERS

Fields = dict[str, Any]

_TYPES = ("dtype", "torch_dtype")
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "distributed_config", *_TYPES}


def skeleton(fields: Fields) -> Any:
    """The model of a checkpoint's config with no weights, or None if its code is not part of transformers."""
    kind = getattr(transformers, fields["architectures"][0], None)
    if kind is None:
        return None
    with torch.device("meta"):
        return kind(config_from_fields(kind.config_class, copy.deepcopy(fields)))


def parse(fields: Fields) -> PreTrainedConfig:
    config: PreTrainedConfig = config_from_fields(CONFIG_MAPPING[fields["model_type"]], copy.deepcopy(fields))
    return config


def _levels(fields: Fields) -> Iterator[Fields]:
    """A config and its sub-configs."""
    yield fields
    for name, value in list(fields.items()):
        if name.endswith("_config") and isinstance(value, dict):
            yield from _levels(value)


def drop_claims(fields: Fields, *, quantised: bool, prediction_layers: bool) -> None:
    """Makes a config say that it has these only if they are True."""
    for level in _levels(fields):
        if not quantised:
            level.pop("quantization_config", None)
        if not prediction_layers:
            level.update({name: 0 for name in PREDICTION_LAYERS if level.get(name)})


def set_type(fields: Fields, dtype: torch.dtype) -> None:
    spelt = str(dtype).removeprefix("torch.")
    for level in _levels(fields):
        level.update({name: spelt for name in _TYPES if level.get(name)})
    fields.update(dict.fromkeys(fields.keys() & _TYPES or ["dtype"], spelt))


def as_written(written: Fields, model: Any, *, is_new: bool) -> Fields | None:
    """`written`, changed to describe `model`. None if it cannot be, as when it is of another model.

    The model may be the language model of a multimodal config. If it `is_new`, it has no towers to go with.
    """
    fields, wanted = copy.deepcopy(written), _all_fields(model.config)
    with contextlib.suppress(Exception):  # transformers raises many kinds for a config that it does not take.
        inner, found = _as_model_sees(fields, model)
        changed = _update(fields.get(inner, fields), found, wanted)
        if inner:
            fields.update({name: wanted[name] for name in changed & fields.keys() & wanted.keys()})
        if changed and _update({}, _as_model_sees(fields, model)[1], wanted):
            return None
        if is_new and inner:
            fields = fields[inner] | {"model_type": model.config.model_type}
        if is_new or not (inner or fields.get("architectures")):
            fields["architectures"] = [type(model).__name__]
        return fields
    return None


def _all_fields(config: PreTrainedConfig) -> Fields:
    fields: Fields = json.loads(config.to_json_string(use_diff=False))
    return fields


def _as_model_sees(fields: Fields, model: Any) -> tuple[str, Fields]:
    """The name of the sub-config that the model's class takes, or "", and all its fields once that has seen them."""
    config = parse(fields)
    parts = {"": config} | {name: getattr(config, name) for name in config.sub_configs}
    inner = next(name for name, part in parts.items() if type(part) is type(model.config))
    with torch.device("meta"):
        return inner, _all_fields(type(model)(parts[inner]).config)


def _update(fields: Fields, found: Fields, wanted: Fields) -> set[str]:
    """Writes into `fields` where `wanted` differs from `found`, and gives those names."""
    changed = set()
    for name in sorted((found.keys() | wanted.keys()) - _INCIDENTAL):
        old, new = found.get(name), wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict) and "model_type" in new:
            differs = bool(_update(fields[name] if isinstance(fields.get(name), dict) else {}, old, new))
            if differs and not isinstance(fields.get(name), dict):
                fields[name] = new
        elif (differs := old != new) and name in wanted:
            fields[name] = new
        elif differs:
            fields.pop(name, None)
        if differs:
            changed.add(name)
    return changed
