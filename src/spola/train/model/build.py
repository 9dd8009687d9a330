"""Turns settings into a run's config, tokenizer, mesh and model, and says which of its weights train."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from spola.arguments import flag
from spola.group.team import team_of
from spola.kernels.native import has_instructions
from spola.models.expert_layer import expert_layer
from spola.models.fused.attention import fuse_attention
from spola.models.fused.embedding import fuse_embeddings
from spola.models.fused.linear import fuse_linears
from spola.models.fused.norm import fuse_norms
from spola.models.lora.adapters import add_adapters
from spola.models.lora.token_rows import add_token_rows, set_token_rows
from spola.models.pretrained.files import (
    LARGEST_BYTE_VOCABULARY,
    read_config,
    read_tokenizer,
    read_tokenizer_file,
)
from spola.models.pretrained.hub import commit_of, pin, split_revision
from spola.models.pretrained.language_model import meta_model, saved_prefixes
from spola.models.pretrained.vocabulary import with_vocabulary
from spola.models.quantised.formats import format_of
from spola.parallel.apply.precision import keep_masters
from spola.parallel.build import ParallelModel, build
from spola.parallel.mesh import Mesh, mesh_of
from spola.parallel.plan import plan
from spola.parallel.recipe import Recipe
from spola.parallel.weights import Source
from spola.parallel.weights.drawn import Drawn
from spola.parallel.weights.pretrained import Pretrained
from spola.train.model.vocabulary import ADDED_TOKENS, original_tokenizer
from spola.train.settings import Settings
from spola.train.step.routing import BIASES, widen_biases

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


def build_mesh(settings: Settings, recipe: Recipe, config: PreTrainedConfig) -> Mesh:
    """Refuses a layout that does not fit and an unknown format, before data or weights are read. Collective."""
    degrees = recipe.degrees(team_of().size)
    if not settings.draws_weights:
        format_of(config.to_dict(), str(settings.model))
    plan(meta_model(config), recipe, degrees)
    return mesh_of(degrees, "cuda" if settings.device == "cuda" else "cpu")


@dataclass(frozen=True)
class Blueprint:
    """The model that settings ask for. The tokens `added` get rows where `config` has none, and train under LoRA."""

    settings: Settings
    config: PreTrainedConfig
    added: Sequence[int] = ()
    fuses: bool = True
    """False leaves the model its own modules."""

    def build(self, recipe: Recipe, mesh: Mesh) -> ParallelModel:
        """Collective."""
        return build(self._source(), recipe, mesh, prepare=self._prepare, runs_alike=True)

    def outline(self) -> nn.Module:
        """The same shapes and types, whole and on the meta device."""
        source = self._source()
        self._prepare(model := source.packed_outline() if isinstance(source, Pretrained) else source.outline())
        keep_masters(model)
        return model

    def _source(self) -> Source:
        settings, config, size = self.settings, self.config, max(self.added, default=-1) + 1
        if settings.draws_weights:
            return Drawn(with_vocabulary(config, size), settings.seed)
        is_frozen = bool(settings.lora)
        is_quantised = is_frozen and (settings.quantize or format_of(config.to_dict(), str(settings.model)))
        # Frozen weights need no masters, so they stay in bfloat16 where they were saved so, or lie among narrower ones.
        is_narrow = settings.dtype == "bfloat16" and (config.dtype == torch.bfloat16 or is_quantised)
        dtype = torch.bfloat16 if is_narrow else torch.float32
        return Pretrained(
            str(settings.model),
            config,
            dtype,
            size,
            zero_rows=is_frozen,
            keeps_float32=True,
            keeps_packed=is_frozen,
            quantize=settings.quantize,
        )

    def _prepare(self, model: nn.Module) -> None:
        settings = self.settings
        if settings.lora:
            self._add_adapters(model)
        else:
            freeze_all_but(model, settings.train_only)
        if settings.bias_rate:
            widen_biases(model)
        dtype = getattr(torch, settings.dtype)
        if settings.device != "cuda" and (self.fuses or not has_instructions(dtype)):  # torch's would then crawl.
            fuse_linears(model, dtype)
        if settings.device != "cuda" and self.fuses:
            fuse_embeddings(model)
            fuse_norms(model)
        if self.fuses:
            fuse_attention(model)

    def _add_adapters(self, model: nn.Module) -> None:
        settings, saved = self.settings, None
        if settings.adapter:
            from spola.models.lora.peft_files import read_for_training  # PEFT is slow to import.

            outline: Any = self._source().outline()
            saved = read_for_training(outline, settings.adapter, saved_prefixes(outline, self.config))
            if others := saved.factors.keys() - set(weights_to_adapt(model, ["*"])):
                raise ValueError(
                    f"{settings.adapter} adapts {min(others)}, but only linear layers that are not tied, and experts, "
                    "can go on training. Merge it with PEFT first."
                )
        weights = list(saved.factors) if saved else weights_to_adapt(model, settings.lora_targets)
        add_adapters(
            model, weights, settings.lora or 0, settings.alpha, settings.seed, saved.factors if saved else None
        )
        if self.added:
            add_token_rows(model, self.added, self.config.get_text_config().vocab_size)
        for name, (ids, rows) in saved.token_rows.items() if saved and self.added else ():
            set_token_rows(model.get_submodule(name), ids, rows)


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


def freeze_all_but(model: nn.Module, patterns: Sequence[str]) -> None:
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


def weights_to_adapt(model: nn.Module, targets: Sequence[str]) -> list[str]:
    """In the model's order. A target is "attention", "experts" or a pattern of weights' names."""
    kinds: dict[str, str | None] = {}
    tied = {name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair}
    for path, module in model.named_modules():
        if layer := expert_layer(module):
            kinds |= {f"{path}.{leaf}": "experts" for leaf in layer.projections}
        elif type(module) is nn.Linear and f"{path}.weight" not in tied:  # Merging would untie those.
            owner = type(model.get_submodule(path.rpartition(".")[0])).__name__
            kinds[f"{path}.weight"] = "attention" if owner.endswith("Attention") else None
    if not kinds:
        raise ValueError(f"{type(model).__name__} has no linear layer or experts to adapt. Train it without --lora.")
    chosen = set()
    targets = [target for target in targets if target != ADDED_TOKENS]
    for target in targets or [kind for kind in ("attention", "experts") if kind in kinds.values()] or ["attention"]:
        if target in ("attention", "experts"):
            matches = {name for name, kind in kinds.items() if kind == target}
        else:
            matches = {name for name in kinds if fnmatchcase(name, f"*{target}*")}
        if not matches:
            examples = ", ".join(list(kinds)[:8])
            raise ValueError(
                f"--lora-targets {target} matches no weight that can take an adapter, such as: {examples}."
            )
        chosen |= matches
    return [name for name in kinds if name in chosen]
