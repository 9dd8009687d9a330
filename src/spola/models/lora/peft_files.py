"""Reads a saved PEFT adapter, and applies it to a model whose experts are spread."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.lora.layer import ParamWrapper
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from spola.compat.dtensor import local
from spola.kernels.grouped.projection import Factors
from spola.kernels.quantised.tensor import is_quantised, widened
from spola.models.expert_layer import ExpertLayer, expert_layer
from spola.models.lora.adapters import FixedFactors, adapters_beside, by_expert, plain_adapters, rewriting_initialiser
from spola.models.pretrained.files import read_fields
from spola.models.pretrained.hub import find_file
from spola.models.pretrained.language_model import with_prefix

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_UNMERGEABLE = ("alora_invocation_tokens", "layer_replication", "arrow_config")


def read_adapter(adapter: str) -> PeftConfig:
    """Its config, if it is an adapter that can be merged."""
    fields = read_fields(adapter, _CONFIG) or {}
    if fields.get("peft_type") != "LORA":
        raise ValueError(f"{adapter} is not a LoRA adapter. Merge it into its model with PEFT first.")
    if name := next(filter(fields.get, _UNMERGEABLE), None):
        raise ValueError(f"{adapter} sets {name}, so it cannot be merged into its model. Run it with PEFT.")
    if not find_file(adapter, _WEIGHTS):  # PEFT would unpickle a .bin.
        raise ValueError(f"{adapter} has no {_WEIGHTS}. Save the adapter with safe_serialization=True.")
    with tempfile.TemporaryDirectory() as folder:  # PEFT's reader takes no byte-order mark.
        Path(folder, _CONFIG).write_text(json.dumps(fields))
        try:
            return PeftConfig.from_pretrained(folder)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The {_CONFIG} of {adapter} has a wrong value: {error}") from error


def _renamed(adapter: str, prefixes: Mapping[str, str], folder: Path) -> str:
    """Writes a copy of the adapter whose names begin as in `prefixes` where they began as in its values."""
    back = {theirs: ours for ours, theirs in prefixes.items()}
    fields = read_fields(adapter, _CONFIG) or {}
    for name in ("target_modules", "target_parameters", "trainable_token_indices", "rank_pattern", "alpha_pattern"):
        if isinstance(value := fields.get(name), dict):
            fields[name] = {with_prefix(key.replace("\\.", "."), back): own for key, own in value.items()}
        elif isinstance(value, list):
            fields[name] = [with_prefix(key, back) if isinstance(key, str) else key for key in value]
    (folder / _CONFIG).write_text(json.dumps(fields))
    tensors = load_file(str(find_file(adapter, _WEIGHTS)))
    back = {f"base_model.model.{theirs}": f"base_model.model.{ours}" for theirs, ours in back.items()}
    save_file({with_prefix(key, back): tensor for key, tensor in tensors.items()}, folder / _WEIGHTS)
    return str(folder)


def _widen_where_needed(model: nn.Module, file: str) -> None:
    """Only plain LoRA can lie beside a quantised weight. DoRA, trained tokens and whole modules must change it."""
    with safe_open(file, "pt") as opened:
        keys = [key.removeprefix("base_model.model.") for key in opened.keys()]  # noqa: SIM118  (it is no mapping)
    others = [key for key in keys if not key.endswith(("lora_A.weight", "lora_B.weight"))]
    linears = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding)}
    needed = {module.weight for path, module in linears.items() if any(key.startswith(f"{path}.") for key in others)}
    plain = {weight: nn.Parameter(widened(weight), False) for weight in needed if is_quantised(weight)}
    for module in linears.values():
        module.weight = plain.get(module.weight, module.weight)


def _apply_to_experts(layer: ExpertLayer, wrapper: Any) -> None:
    left, right, scale = wrapper.get_delta_factors("default")
    if is_quantised(weights := local(wrapper.get_param())):
        a, b = (left.mT, right.mT) if layer.is_transposed else (right, left)
        own = a[layer.held].float().contiguous(), b[layer.held].float().contiguous(), scale
        layer.adapters.append(FixedFactors(wrapper.parameter_name, own))
    else:
        for weight, expert in zip(weights, layer.held, strict=True):
            weight += left[expert].float() @ right[expert].float() * scale


def _wrap(model: PreTrainedModel, adapter: str, prefixes: Mapping[str, str]) -> Any:
    """The model under PEFT, which knows every way in which an adapter's file may name its weights."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            own = _renamed(adapter, prefixes, Path(scratch)) if prefixes else adapter
            config, folder = read_adapter(own), Path(str(find_file(own, _WEIGHTS))).parent
            if (kind := rewriting_initialiser(config)) and any(map(is_quantised, model.parameters())):
                raise ValueError(
                    f"{adapter} was initialised by {kind}, which changes the model's weights, but those are quantised. "
                    "Run it on plain weights, or save it with PEFT's path_initial_model_for_weight_conversion."
                )
            _widen_where_needed(model, str(folder / _WEIGHTS))
            return PeftModel.from_pretrained(
                model, folder, config=config, torch_device="cpu", strict_adapter_check="error"
            )
    except (RuntimeError, TypeError, SafetensorError) as error:
        raise ValueError(f"The adapter {adapter} is damaged or does not fit its model: {error!s:.400}") from error


def trained_tokens(config: PeftConfig) -> list[int]:
    """Those whose rows the adapter holds, ascending."""
    trained = getattr(config, "trainable_token_indices", None) or []
    return sorted(
        {int(token) for tokens in (trained.values() if isinstance(trained, dict) else [trained]) for token in tokens}
    )


def adapter_fingerprint(adapter: str) -> str:
    with Path(str(find_file(adapter, _WEIGHTS))).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


class SavedAdapter(NamedTuple):
    factors: dict[str, Factors]
    """By the adapted weight's name. Those of a linear layer have no first axis."""
    token_rows: dict[str, tuple[list[int], Tensor]]
    """By the name of the embeddings or the head: ids, and their rows."""


@torch.no_grad()
def read_for_training(outline: PreTrainedModel, adapter: str, prefixes: Mapping[str, str]) -> SavedAdapter:
    """A plain LoRA adapter's values. It uses up `outline`, which is the adapter's model on the meta device."""
    config = read_adapter(adapter)
    others = ("use_dora", "lora_bias", "modules_to_save", "fan_in_fan_out", "use_bdlora", "use_qalora")
    odd = [name for name in others if getattr(config, name, None)] + ["bias"] * (
        getattr(config, "bias", "none") != "none"
    )
    if unusual := rewriting_initialiser(config) or next(iter(odd), None):
        raise ValueError(f"{adapter} uses {unusual}, but only plain LoRA can go on training. Merge it with PEFT first.")
    # PEFT puts its tensors where the weights are, so those become CPU tensors of one value each.
    for module in outline.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(weight.shape), False))
    outline.tie_weights()
    _wrap(outline, adapter, prefixes)
    saved = SavedAdapter({}, {})
    for path, module in outline.named_modules():
        name = path.replace(".base_layer", "")
        if getattr(module, "lora_embedding_A", None):
            raise ValueError(f"{adapter} adapts the embeddings, which cannot go on training. Merge it with PEFT first.")
        if "default" in (rows := getattr(module, "trainable_tokens_delta", {})):
            saved.token_rows[name.removesuffix(".token_adapter")] = module.token_indices["default"], rows["default"]
        for a, b, scale in plain_adapters(module):
            leaf = getattr(module, "parameter_name", "weight")
            is_stacked = expert_layer(module.get_base_layer()) is not None
            pair = by_expert(a.weight, b.weight, module.r["default"]) if is_stacked else (a.weight, b.weight)
            saved.factors[f"{name}.{leaf}"] = (*pair, scale)
    return saved


@torch.no_grad()
def apply_adapter(model: PreTrainedModel, adapter: str, prefixes: Mapping[str, str]) -> None:
    """Merges it into plain weights, and lays it beside quantised ones. Each rank takes its own experts only.

    The adapter may be for a multimodal class that holds the model, under the `saved_prefixes`.
    """
    head: Any = model.get_output_embeddings()
    embedding: Any = model.get_input_embeddings()
    wrapped = _wrap(model, adapter, prefixes)
    adapted = model.get_output_embeddings() is not head or model.get_input_embeddings() is not embedding
    if adapted and head.weight is embedding.weight:  # Or the change to one would be merged into both.
        head.weight = nn.Parameter(head.weight.detach().clone(), False)
        model.config.tie_word_embeddings = False
    child: Any
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, ParamWrapper) and (layer := expert_layer(child.get_base_layer())):
                _apply_to_experts(layer, child)
                setattr(parent, name, child.get_base_layer())
            elif (factors := plain_adapters(child)) and is_quantised(child.get_base_layer().weight):
                setattr(parent, name, linear := child.get_base_layer())
                adapters_beside(linear).extend(
                    (a.weight[None].float(), b.weight[None].float(), scale) for a, b, scale in factors
                )
    try:
        wrapped.merge_and_unload()
    except (RuntimeError, NotImplementedError) as error:
        raise ValueError(f"The adapter {adapter} cannot be merged into its model: {error}") from error
