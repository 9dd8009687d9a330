"""Finds the language model in what a config describes, which may also have towers for images and sound."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

_AUTO_CLASSES = (
    (auto.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING),
    (auto.AutoModelForImageTextToText, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    (auto.AutoModelForMultimodalLM, auto.MODEL_FOR_MULTIMODAL_LM_MAPPING),
)


def has_language_model(config: PreTrainedConfig) -> bool:
    """Whether a class of transformers writes text with it, token by token and with no encoder."""
    causal, *multimodal = (mapping.get(type(config), None) for _, mapping in _AUTO_CLASSES)
    writes = any(isinstance(kind, type) and issubclass(kind, GenerationMixin) for kind in multimodal)
    return bool(causal) or (writes and not config.is_encoder_decoder)


def meta_model(
    config: PreTrainedConfig, dtype: torch.dtype = torch.float32, *, towers: bool = False
) -> PreTrainedModel:
    """The model that takes token ids and gives logits, without values.

    That is transformers' causal class where there is one. Otherwise it is the multimodal class, which keeps only what
    text needs unless `towers` asks for all.
    """
    kind: Any = next(kind for kind, mapping in _AUTO_CLASSES if type(config) in mapping)
    model = _on_meta(kind.from_config, config, dtype=dtype)
    if type(model).forward is nn.Module.forward:  # It only holds several models, as Qwen3-Omni does.
        model = next(child for child in model.children() if isinstance(child, GenerationMixin))  # type: ignore[assignment]
    if not towers and kind is not auto.AutoModelForCausalLM:
        drop_towers(model)
    return model


def saved_model(config: PreTrainedConfig) -> PreTrainedModel:
    """The whole model of the class that the config names, without values."""
    named: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if getattr(named, "config_class", None) is type(config) and issubclass(named, GenerationMixin):
        return _on_meta(named, config)
    kind: Any = next(kind for kind, mapping in reversed(_AUTO_CLASSES) if type(config) in mapping)
    return _on_meta(kind.from_config, config)


def _on_meta(make: Any, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            model: PreTrainedModel = make(copy.deepcopy(config), **options)
    except ImportError as error:
        raise ValueError(f"transformers needs another package to build a {config.model_type}: {error}") from error
    return model


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def drop_towers(model: Any) -> None:
    """Takes away the modules with parameters that lie beside the decoder, the embeddings and the head."""
    needed = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def prune(parent: nn.Module) -> None:
        for name, child in list(parent.named_children()):
            if needed.isdisjoint(child.modules()):
                setattr(parent, name, child if next(child.parameters(), None) is None else None)
            elif child not in needed:
                prune(child)

    if is_multimodal(model.config):
        prune(model)
        kept = model.state_dict()
        model.all_tied_weights_keys = {
            name: other for name, other in model.all_tied_weights_keys.items() if name in kept
        }


def saved_prefixes(model: Any, config: PreTrainedConfig) -> dict[str, str]:
    """How names begin in `meta_model(config)`, and how in `saved_model(config)`. Empty if they are the same."""
    if not is_multimodal(config) or isinstance(model, type(whole := saved_model(config))):
        return {}
    if inner := next((name for name, child in whole.named_children() if type(child) is type(model)), None):
        return {name: f"{inner}.{name}" for name, _ in model.named_children()}

    def paths(top: Any) -> list[str]:
        names = {module: name for name, module in top.named_modules()}
        return [names[top.get_input_embeddings()].rpartition(".")[0], names[top.get_output_embeddings()]]

    return {ours: theirs for ours, theirs in zip(paths(model), paths(whole), strict=True) if ours != theirs}


def with_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    old = next((old for old in prefixes if f"{name}.".startswith(f"{old}.")), None)
    return name if old is None else prefixes[old] + name.removeprefix(old)
