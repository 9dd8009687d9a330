"""Turns settings into a run's config, tokenizer, mesh and model."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from spola.arguments import flag
from spola.kernels.grouped.linear import widen_linear
from spola.models.lora.token_rows import add_token_rows
from spola.models.pretrained.files import LARGEST_BYTE_VOCABULARY, read_config, read_tokenizer
from spola.models.pretrained.hub import commit_of, pin, split_revision
from spola.models.pretrained.tokenizer_file import read_tokenizer_file
from spola.models.pretrained.vocabulary import with_vocabulary
from spola.parallel.build import require_fit
from spola.parallel.mesh import Mesh, mesh_of, world_size
from spola.parallel.weights.loading import load_model, meta_model, new_model
from spola.train.model.lora import add_adapters, outline_adapters
from spola.train.model.vocabulary import new_tokens, original_tokenizer
from spola.train.recipe import recipe_of
from spola.train.settings import Settings
from spola.train.step.routing import BIASES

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
    """The shapes and types of `build_model`'s result, whole and on the meta device, if the data has any new tokens."""
    config = model_config(settings.model)
    vocabulary = config.get_text_config().vocab_size
    added = new_tokens(settings, model_tokenizer(settings), vocabulary)
    model = meta_model(with_vocabulary(config, max(added, default=-1) + 1), _stored_type(settings, config))
    if settings.lora:
        outline_adapters(model, settings.lora, settings.lora_targets)
        if added:
            add_token_rows(model, added, vocabulary)
    else:
        _choose_trained(model, settings.train_only)
    return model


def build_model(settings: Settings, config: PreTrainedConfig, mesh: Mesh, added: Sequence[int] = ()) -> PreTrainedModel:
    """The distributed model, with the parameters to train in float32 and the others frozen. Collective.

    The tokens `added` get rows where `config` has none, and their rows train under LoRA too.
    """
    size = max(added, default=-1) + 1
    if settings.draws_weights:
        model = new_model(with_vocabulary(config, size), mesh, seed=settings.seed)
    else:
        dtype, is_frozen = _stored_type(settings, config), bool(settings.lora)
        model = load_model(str(settings.model), config, mesh, dtype=dtype, vocabulary=size, zero_rows=is_frozen)
    if settings.lora:
        add_adapters(model, mesh, settings.lora, settings.alpha, settings.lora_targets, settings.seed)
        if added:
            add_token_rows(model, added, config.get_text_config().vocab_size)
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
    return read_config(name, "--model")


def model_tokenizer(settings: Settings) -> PreTrainedTokenizerBase | None:
    """--tokenizer, or else the model's own. None if there is neither."""
    name = settings.tokenizer or settings.model
    if name and (file := Path(name)).is_file():
        if file.name != "tokenizer.json" or not file.with_name("tokenizer_config.json").is_file():
            return read_tokenizer_file(name, original_tokenizer(settings))
        name = str(file.parent)
    elif settings.tokenizer and settings.tokenizer.startswith(("/", ".")) and not Path(settings.tokenizer).exists():
        raise ValueError(f"--tokenizer {name} does not exist. Give a folder, a tokenizer.json or a Hub id.")
    tokenizer = read_tokenizer(name) if name else None
    if tokenizer is None and settings.tokenizer:
        raise ValueError(f"{name} has no tokenizer. Name one with --tokenizer, or read bytes with --from-scratch.")
    return tokenizer


def reads_bytes(settings: Settings, vocabulary: int) -> bool:
    """Whether a model that has no tokenizer may read text as bytes."""
    return settings.draws_weights or vocabulary <= LARGEST_BYTE_VOCABULARY


def hub_commits(settings: Settings) -> dict[str, str]:
    """For a checkpoint: each flag that names a Hub repository, with the name that pins it to what this run reads."""
    names = {flag(setting): name for setting in ("model", "tokenizer") if (name := getattr(settings, setting))}
    return {key: pin(split_revision(name)[0], commit) for key, name in names.items() if (commit := commit_of(name))}
