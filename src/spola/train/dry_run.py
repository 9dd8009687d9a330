"""What each rank of a run would hold and send, worked out from the model's shapes alone."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from spola import limits
from spola.kernels.cross_entropy import LOGITS_BYTES
from spola.kernels.quantised.tensor import Quantised
from spola.models.expert_layer import expert_layer
from spola.models.pretrained.vocabulary import with_vocabulary
from spola.parallel.plan import plan
from spola.parallel.plan.blocks import find_blocks
from spola.parallel.plan.cuts import Cut
from spola.parallel.plan.tensor_plan import STYLES
from spola.parallel.recipe import Degrees, Recipe
from spola.train.model.build import Blueprint, model_config, model_tokenizer
from spola.train.model.vocabulary import new_tokens
from spola.train.recipe import micro_batch_of
from spola.train.settings import Settings

_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "top_k")  # As transformers' configs call it.


@dataclass(frozen=True)
class RankLoad:
    """One rank's. All but `parameters` are in bytes."""

    parameters: int
    memory: dict[str, int]
    sent: dict[str, int]
    """In a step, by ring collectives and under even routing."""


@dataclass(frozen=True)
class Forecast:
    degrees: Degrees
    parameters: int
    trained: int
    micro_batch: int
    micro_steps: int
    loads: list[tuple[list[int], RankLoad]]
    """Ranks that are alike, and their load."""


def forecast(settings: Settings, recipe: Recipe, ranks: int) -> Forecast:
    """Reads the model's config, and no weights or data."""
    if ranks > limits.PLANNED_RANKS:
        raise ValueError(f"--ranks is {ranks}, but a dry run takes up to {limits.PLANNED_RANKS}.")
    return _Estimate(settings, recipe, ranks).forecast()


@dataclass(frozen=True)
class _Kind:
    """Parameters that are alike."""

    shape: tuple[int, ...]
    cut: Cut
    size: float
    """Bytes for each value."""
    trained: bool

    def held(self, rank: int, *, gathered: bool = False) -> int:
        """The number of values on `rank`."""
        return math.prod((self.cut.gathered if gathered else self.cut).layout.local_shape(self.shape, rank))


class _Estimate:
    def __init__(self, settings: Settings, recipe: Recipe, ranks: int) -> None:
        self.settings, self.recipe, config = settings, recipe, model_config(settings.model)
        self.degrees = degrees = recipe.degrees(ranks)
        vocabulary = config.get_text_config().vocab_size
        added = new_tokens(settings, model_tokenizer(settings), vocabulary)  # If data has them.
        self.model: Any = Blueprint(settings, config, added).outline()
        model = self.model
        planned = plan(model, recipe, degrees)
        self.styles, self.recomputed, cuts = planned.styles, planned.recomputed, planned.cuts
        self.kind_of = {
            p: _Kind(
                tuple(p.shape),
                cuts[name],
                p.packed_bytes / p.numel() if isinstance(p, Quantised) else p.element_size(),
                p.requires_grad,
            )
            for name, p in model.named_parameters()
        }
        self.kinds = Counter(self.kind_of.values())
        self.config = with_vocabulary(config, max(added, default=-1) + 1).get_text_config()
        self.top_k: int = next(filter(None, (getattr(self.config, name, None) for name in _TOP_K)), 1)
        share = -(-settings.global_batch // degrees.data_ranks)
        self.micro_batch = min(share, micro_batch_of(settings, self.recipe, share))
        self.micro_steps = -(-share // self.micro_batch)
        self.tokens = share * settings.seq_len
        self.width = 4 if self.recipe.amp is None else 2  # Bytes of an activation.
        self.is_fused = settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.device_count())
        self.names = {module: name for name, module in model.named_modules()}

    def forecast(self) -> Forecast:
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        degrees = self.degrees  # Replicas repeat what the first ranks hold.
        period = math.lcm(degrees.sharding * degrees.tensor, degrees.expert_sharding * degrees.expert)
        for rank in range(period):
            alike[tuple(kind.held(rank) for kind in self.kinds)] += range(rank, degrees.ranks, period)
        activations, sent = self._activations(), self._activations_sent()
        return Forecast(
            self.degrees,
            sum(math.prod(kind.shape) * count for kind, count in self.kinds.items()),
            sum(math.prod(kind.shape) * count for kind, count in self.kinds.items() if kind.trained),
            self.micro_batch,
            self.micro_steps,
            [(sorted(ranks), self._load(ranks[0], activations, sent)) for ranks in alike.values()],
        )

    def _load(self, rank: int, activations: int, sent: dict[str, int]) -> RankLoad:
        degrees, stage, steps = self.degrees, self.recipe.sharding_stage, self.micro_steps
        parameters = weights = gradients = 0
        synced = gathers = 0.0
        for kind, count in self.kinds.items():
            held = kind.held(rank) * count
            parameters, weights = parameters + held, weights + round(held * kind.size)
            gradients += (trained := round(held * kind.size) * kind.trained)
            copies = degrees.expert_replicas if kind.cut.expert else degrees.data_ranks
            copies *= degrees.tensor if kind.cut.partial else 1
            if kind.cut.shard is not None:
                shards = degrees.expert_sharding if kind.cut.expert else degrees.sharding
                copies //= shards
                gathers += held * kind.size * (shards - 1) * steps * (2 if stage == 3 else 1)
                synced += trained * (shards - 1) * (1 if stage == 1 else steps)
            synced += 2 * trained * (copies - 1) / copies
        memory = {
            "weights": weights,
            "gradients": gradients,
            "optimizer": 2 * gradients * (self.settings.optimizer == "adamw"),
            "gathered": self._gathered(rank),
            "activations": activations,
        }
        return RankLoad(parameters, memory, sent | {"weights": round(gathers), "gradients": round(synced)})

    def _gathered(self, rank: int) -> int:
        """What sharding holds whole for a while, with the gradients that wait to be scattered."""

        def whole(module: nn.Module, trained_only: bool = False) -> int:
            kinds = (self.kind_of[p] for p in module.parameters() if p.requires_grad or not trained_only)
            return round(
                sum(kind.held(rank, gathered=True) * kind.size for kind in kinds if kind.cut.shard is not None)
            )

        blocks, stage = find_blocks(self.model), self.recipe.sharding_stage
        weights, gradients = [whole(block) for block in blocks], [whole(block, True) for block in blocks]
        # The root's stay gathered. Of the blocks, one runs while the next arrives.
        size = whole(self.model) - (sum(weights) - sum(sorted(weights)[-2:]) if stage == 3 else 0)
        is_kept = stage == 1 and self.micro_steps > 1
        return size + whole(self.model, True) - (0 if is_kept else sum(gradients) - max(gradients, default=0))

    def _activations(self) -> int:
        kept = [self._saved(module) for module in self.recomputed]
        inputs = len(kept) * self.config.hidden_size * 4
        logits = 2 * 4 * self.config.vocab_size  # Their logarithms and gradients, in float32.
        tokens, before = self.micro_batch * self.settings.seq_len, self._saved(self.model) - sum(kept) + inputs
        at_once = min(LOGITS_BYTES, tokens * self.config.vocab_size * self.width) if self.is_fused else tokens * logits
        return int(tokens * before + max([at_once, *(tokens * size for size in kept)]))

    def _saved(self, top: nn.Module) -> float:
        """About the bytes that a token leaves for backward."""
        size, tensor = 0.0, self.degrees.tensor
        module: Any
        for module in top.modules():
            if layer := expert_layer(module):
                inner = layer.sides(layer.projections[0])[1]
                kept = self.top_k * inner + layer.hidden if self.is_fused else 2 * self.top_k * (layer.hidden + inner)
                size += kept * self.width / tensor
            elif isinstance(module, nn.Linear):
                style = STYLES[self.styles.get(self.names[module], "replicate")]
                sides = [module.out_features, module.in_features]
                size += self.width * sum(
                    n / (1 if style.whole or dim != style.dim else tensor) for dim, n in enumerate(sides)
                )
            elif "Norm" in type(module).__name__:
                size += (1 if self.is_fused else 2) * 4 * sum(parameter.numel() for parameter in module.parameters())
        return size

    def _activations_sent(self) -> dict[str, int]:
        tensor, expert = self.degrees.tensor, self.degrees.expert
        again = {inner for module in self.recomputed for inner in module.modules()}
        slots = channels = 0.0  # Values a token, in the exchange and among tensor peers.
        module: Any
        for module, name in self.names.items():
            forwards, style = 1 + (module in again), STYLES[self.styles.get(name, "replicate")]
            if layer := expert_layer(module):
                slots += 2 * (forwards + 1) * self.top_k * layer.hidden / tensor
                channels += (forwards + 1) * layer.hidden
            elif style.kind is nn.Embedding:
                channels += module.embedding_dim * (1 if style.dim else 2)
            elif style.dim == 0:  # A sum sends twice what a gather does.
                is_gathered = style.whole and not (self.is_fused and module is self.model.get_output_embeddings())
                channels += 2 * module.in_features + forwards * module.out_features * is_gathered
            elif style.dim == 1:
                channels += 2 * forwards * module.out_features + module.in_features * style.whole
        size = self.tokens * self.width
        return {
            "tokens": round(size * slots * (expert - 1) / expert),
            "tensor": round(size * channels * (tensor - 1) / tensor),
        }
