"""What each rank of a run would hold and send, worked out from the model's shapes alone."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from spola import limits
from spola.models.expert_layer import holds_experts
from spola.parallel.apply.recompute import recomputed_modules
from spola.parallel.build import require_fit
from spola.parallel.degrees import Degrees
from spola.parallel.plan.blocks import find_blocks
from spola.parallel.plan.cuts import Cut, plan_cuts
from spola.parallel.plan.tensor_plan import STYLES, tensor_styles
from spola.train.model.build import outline_model
from spola.train.recipe import micro_batch_of, recipe_of
from spola.train.settings import Settings

_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "top_k")  # As transformers' configs call it.


@dataclass(frozen=True)
class Load:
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
    loads: list[tuple[list[int], Load]]
    """Ranks that are alike, and their load."""


def forecast(settings: Settings, ranks: int) -> Forecast:
    """Reads the model's config, and no weights or data."""
    if ranks > limits.PLANNED_RANKS:
        raise ValueError(f"--ranks is {ranks}, but a dry run takes up to {limits.PLANNED_RANKS}.")
    return _Estimate(settings, ranks).forecast()


@dataclass(frozen=True)
class _Kind:
    """Parameters that are alike."""

    shape: tuple[int, ...]
    cut: Cut
    size: int
    trained: bool


class _Estimate:
    def __init__(self, settings: Settings, ranks: int) -> None:
        self.settings, self.recipe = settings, recipe_of(settings)
        self.degrees = degrees = self.recipe.degrees(ranks)
        self.model = model = outline_model(settings)
        require_fit(model, degrees, self.recipe)
        self.styles = tensor_styles(model, degrees)
        cuts = plan_cuts(model, degrees, self.styles)
        self.kind_of = {
            p: _Kind(tuple(p.shape), cuts[name], p.element_size(), p.requires_grad)
            for name, p in model.named_parameters()
        }
        self.kinds = Counter(self.kind_of.values())
        self.config = model.config.get_text_config()
        self.top_k: int = next(filter(None, (getattr(self.config, name, None) for name in _TOP_K)), 1)
        share = -(-settings.global_batch // degrees.data_ranks)
        self.micro_batch = min(share, micro_batch_of(settings, self.recipe, share))
        self.micro_steps = -(-share // self.micro_batch)
        self.tokens = share * settings.seq_len
        self.width = 4 if self.recipe.amp is None else 2  # Bytes of an activation.
        self.names = {module: name for name, module in model.named_modules()}
        self.recomputed = [] if self.recipe.recompute is None else recomputed_modules(model, self.recipe.recompute)

    def forecast(self) -> Forecast:
        alike = defaultdict(list)
        for rank in range(self.degrees.ranks):
            alike[tuple(self._held(kind, rank) for kind in self.kinds)].append(rank)
        activations, sent = self._activations(), self._activations_sent()
        return Forecast(
            self.degrees,
            sum(math.prod(kind.shape) * count for kind, count in self.kinds.items()),
            sum(math.prod(kind.shape) * count for kind, count in self.kinds.items() if kind.trained),
            self.micro_batch,
            self.micro_steps,
            [(ranks, self._load(ranks[0], activations, sent)) for ranks in alike.values()],
        )

    def _held(self, kind: _Kind, rank: int, *, gathered: bool = False) -> int:
        """The number of values on `rank`."""
        degrees, cut, shape = self.degrees, kind.cut, list(kind.shape)
        inner = degrees.expert if cut.expert else degrees.tensor
        shards = degrees.expert_sharding if cut.expert else degrees.sharding
        for dim, parts, index in (
            (0 if cut.expert else cut.tensor, inner, rank % inner),
            (None if gathered else cut.shard, shards, rank // inner % shards),
        ):
            if dim is not None:
                each = -(-shape[dim] // parts)
                shape[dim] = max(0, min(each, shape[dim] - each * index))
        return math.prod(shape)

    def _load(self, rank: int, activations: int, sent: dict[str, int]) -> Load:
        degrees, stage, steps = self.degrees, self.recipe.sharding_stage, self.micro_steps
        parameters = weights = gradients = 0
        synced = gathers = 0.0
        for kind, count in self.kinds.items():
            held = self._held(kind, rank) * count
            parameters, weights = parameters + held, weights + held * kind.size
            gradients += (trained := held * kind.size * kind.trained)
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
        return Load(parameters, memory, sent | {"weights": round(gathers), "gradients": round(synced)})

    def _gathered(self, rank: int) -> int:
        """What sharding holds whole for a while, with the gradients that wait to be scattered."""

        def whole(module: nn.Module, trained_only: bool = False) -> int:
            kinds = (self.kind_of[p] for p in module.parameters() if p.requires_grad or not trained_only)
            return sum(
                self._held(kind, rank, gathered=True) * kind.size for kind in kinds if kind.cut.shard is not None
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
        per_token: float = self._saved(self.model) - sum(kept) + inputs + max([logits, *kept])
        return round(per_token * self.micro_batch * self.settings.seq_len)

    def _saved(self, top: nn.Module) -> float:
        """About the bytes that a token leaves for backward."""
        size, tensor = 0.0, self.degrees.tensor
        module: Any
        for module in top.modules():
            if holds_experts(module):
                hidden, inner = self._sides(module)
                size += self.top_k * (2 * hidden + (4 if module.has_gate else 2) * inner) * self.width / tensor
            elif isinstance(module, nn.Linear):
                style = STYLES[self.styles.get(self.names[module], "replicate")]
                sides = [module.out_features, module.in_features]
                size += self.width * sum(
                    n / (1 if style.whole or dim != style.dim else tensor) for dim, n in enumerate(sides)
                )
            elif "Norm" in type(module).__name__:
                size += 2 * 4 * sum(parameter.numel() for parameter in module.parameters())
        return size

    def _activations_sent(self) -> dict[str, int]:
        tensor, expert = self.degrees.tensor, self.degrees.expert
        again = {inner for module in self.recomputed for inner in module.modules()}
        slots = channels = 0.0  # Values a token, in the exchange and among tensor peers.
        module: Any
        for module, name in self.names.items():
            forwards, style = 1 + (module in again), STYLES[self.styles.get(name, "replicate")]
            if holds_experts(module):
                hidden = self._sides(module)[0]
                slots += 2 * (forwards + 1) * self.top_k * hidden / tensor
                channels += (forwards + 1) * hidden
            elif style.kind is nn.Embedding:
                channels += module.embedding_dim * (1 if style.dim else 2)
            elif style.dim == 0:  # A sum sends twice what a gather does.
                channels += 2 * module.in_features + forwards * module.out_features * style.whole
            elif style.dim == 1:
                channels += 2 * forwards * module.out_features + module.in_features * style.whole
        size = self.tokens * self.width
        return {
            "tokens": round(size * slots * (expert - 1) / expert),
            "tensor": round(size * channels * (tensor - 1) / tensor),
        }

    def _sides(self, experts: Any) -> tuple[int, int]:
        """The width of a token, and that inside an expert."""
        _, rows, columns = experts.down_proj.shape
        return (columns, rows) if experts.is_transposed else (rows, columns)
