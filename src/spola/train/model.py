"""Turns settings into a run's config, tokenizer, mesh and model."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from spola.moe.grouped import widen_linear
from spola.parallel.loading import load_model, meta_model, new_model
from spola.parallel.mesh import Mesh, mesh_of, world_size
from spola.parallel.model import require_fit
from spola.parallel.pretrained import LARGEST_BYTE_VOCABULARY, read_config, read_tokenizer
from spola.train.layout import recipe_of
from spola.train.lora import add_adapters, outline_adapters
from spola.train.routing import BIASES
from spola.train.settings import Settings

_BUILT_IN_MODEL: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.01,
}


def build_mesh(settings: Settings) -> Mesh:
    """Refuses a layout that does not fit the ranks or the model, before any data or weights are read. Collective."""
    recipe = recipe_of(settings)
    degrees = recipe.degrees(world_size())
    require_fit(meta_model(model_config(settings.model)), degrees, recipe)
    return mesh_of(degrees, "cuda" if settings.device == "cuda" else "cpu")


def outline_model(settings: Settings) -> PreTrainedModel:
    """The shapes and types of `build_model`'s result, whole and on the meta device."""
    config = model_config(settings.model)
    model = meta_model(config, _stored_type(settings, config))
    if settings.lora:
        outline_adapters(model, settings.lora, settings.lora_targets)
    else:
        _choose_trained(model, settings.train_only)
    return model


def build_model(settings: Settings, config: PreTrainedConfig, mesh: Mesh) -> PreTrainedModel:
    """The distributed model, with the parameters to train in float32 and the others frozen. Collective."""
    if settings.draws_weights:
        model = new_model(config, mesh, seed=settings.seed)
    else:
        model = load_model(str(settings.model), config, mesh, dtype=_stored_type(settings, config))
    if settings.lora:
        add_adapters(model, mesh, settings.lora, settings.alpha, settings.lora_targets, settings.seed)
    else:
        _choose_trained(model, settings.train_only)
    if settings.dtype == "bfloat16":
        for module in model.modules():
            if type(module) is nn.Linear:
                widen_linear(module)
    return model


def _stored_type(settings: Settings, config: PreTrainedConfig) -> torch.dtype:
    """Frozen weights need no masters, so they stay in bfloat16 where that is how they were saved."""
    halved = settings.dtype == "bfloat16" and config.dtype == torch.bfloat16 and not settings.draws_weights
    return torch.bfloat16 if halved else torch.float32


def _choose_trained(model: nn.Module, patterns: Sequence[str]) -> None:
    everything = model.named_parameters(remove_duplicate=False)
    # Some routers' biases are parameters, but they get no gradient, and weight decay must not move them.
    named = {name: parameter for name, parameter in everything if not name.endswith(BIASES)}
    trained = set()
    for pattern in patterns or ("*",):
        matches = {parameter for name, parameter in named.items() if fnmatchcase(name, f"*{pattern}*")}
        if not matches:
            examples = ", ".join(list(named)[:12])
            raise ValueError(f"--train-only {pattern} matches no parameter. Their names begin with: {examples}.")
        trained |= matches
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in trained)
        if parameter.requires_grad and parameter.dtype != torch.float32:
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().float()))  # Tied weights stay tied.


def model_config(name: str | None) -> PreTrainedConfig:
    config: PreTrainedConfig
    if name is None:
        config = AutoConfig.for_model("qwen3_moe", **_BUILT_IN_MODEL)
        return config
    return read_config(name)


def model_tokenizer(settings: Settings, vocabulary: int) -> PreTrainedTokenizerBase | None:
    """None if the text is to be read as bytes."""
    name = settings.tokenizer or settings.model
    if name and (tokenizer := read_tokenizer(name)) is not None:
        return tokenizer
    if settings.tokenizer or not (settings.draws_weights or vocabulary <= LARGEST_BYTE_VOCABULARY):
        raise ValueError(f"{name} has no tokenizer. Name one with --tokenizer, or read bytes with --from-scratch.")
    return None
