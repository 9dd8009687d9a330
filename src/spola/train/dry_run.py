"""What each rank of a run would hold and send, worked out from the model's shapes alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from spola import limits
from spola.compat.transformers_models import is_eager
from spola.kernels.attention_blocks import BLOCK
from spola.kernels.cross_entropy import GPU_LOGITS_BYTES, LOGITS_BYTES
from spola.kernels.quantised.tensor import Quantised
from spola.models.expert_layer import expert_layer
from spola.models.pretrained.vocabulary import with_vocabulary
from spola.parallel.apply.precision import narrowed_parameters
from spola.parallel.plan import plan
from spola.parallel.plan.blocks import find_blocks
from spola.parallel.plan.cuts import Cut
from spola.parallel.plan.stages import top_k_of
from spola.parallel.plan.tensor_plan import STYLES
from spola.parallel.recipe import Degrees, Recipe
from spola.train.model.build import Blueprint, model_config, model_tokenizer
from spola.train.model.vocabulary import new_tokens
from spola.train.recipe import micro_batch_of
from spola.train.settings import Settings
from spola.train.step.optimizers import muon_matrices


@dataclass(frozen=True)
class RankLoad:
    """One rank's. All but `parameters` are in bytes."""

    parameters: int
    memory: dict[str, int]
    sent: dict[str, int]
    """In a step, by ring collectives and under even routing."""
    to_other_hosts: int
    """Of all that, with what several ranks of a host need counted once."""
    to_other_stages: int
    """Of those, the activations and their gradients, which travel while the rank computes."""
    in_backward: int
    """Of those, the weights' gradients, which travel during the last backward pass."""
    operations: float
    """In a step's matrix products."""


@dataclass(frozen=True)
class Forecast:
    degrees: Degrees
    parameters: int
    trained: int
    micro_batch: int
    micro_steps: int
    loads: list[tuple[list[int], RankLoad]]
    """Ranks that are alike, and their load."""
    stages: list[range]
    """Each one's blocks, if there are several."""

    @property
    def peak(self) -> int:
        """The memory of the fullest rank."""
        return max(sum(load.memory.values()) for _, load in self.loads)


@dataclass(frozen=True)
class Outline:
    """A run's model on the meta device. Making it reads the config, and no weights or data."""

    model: Any
    config: Any

    @classmethod
    def of(cls, settings: Settings) -> "Outline":
        config = model_config(settings.model)
        vocabulary = config.get_text_config().vocab_size
        added = new_tokens(settings, model_tokenizer(settings), vocabulary)  # If data has them.
        model = Blueprint(settings, config, added).outline()
        return cls(model, with_vocabulary(config, max(added, default=-1) + 1).get_text_config())


def forecast(
    settings: Settings, recipe: Recipe, ranks: int, per_host: int | None = None, outline: Outline | None = None
) -> Forecast:
    """Raises ValueError if the recipe does not fit. A host has `per_host` of the ranks, by default all."""
    if ranks > limits.PLANNED_RANKS:
        raise ValueError(f"--ranks is {ranks}, but a dry run takes up to {limits.PLANNED_RANKS}.")
    degrees = recipe.degrees(ranks)
    return _Estimate(outline or Outline.of(settings), settings, recipe, degrees, per_host or ranks).forecast()


@dataclass(frozen=True)
class _Flow:
    """Bytes that a rank sends, and how many of them leave its host."""

    sent: float = 0
    crossing: float = 0

    def __add__(self, other: "_Flow") -> "_Flow":
        return _Flow(self.sent + other.sent, self.crossing + other.crossing)


@dataclass(frozen=True)
class _Kind:
    """Parameters that are alike."""

    shape: tuple[int, ...]
    cut: Cut
    size: float
    """Bytes for each value."""
    gathered_size: float
    """The same once sharding has gathered it."""
    trained: bool
    moments: int
    """The optimizer's tensors of its size."""

    def held(self, rank: int, *, gathered: bool = False) -> int:
        """The number of values on `rank`."""
        return math.prod((self.cut.gathered if gathered else self.cut).layout.local_shape(self.shape, rank))


class _Estimate:
    def __init__(self, outline: Outline, settings: Settings, recipe: Recipe, degrees: Degrees, per_host: int) -> None:
        self.settings, self.recipe, self.degrees, self.per_host = settings, recipe, degrees, per_host
        self.model = model = outline.model
        self.config = outline.config
        planned = plan(model, recipe, degrees)
        self.styles, self.recomputed, self.stages = planned.styles, planned.recomputed, planned.stages
        self.run_again = {inner for module in self.recomputed for inner in module.modules()}
        orthogonal = muon_matrices(model, planned.layers) if settings.optimizer == "muon" else {}
        self.on_cpus = settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.device_count())
        narrow = narrowed_parameters(model, planned.layers, recipe, degrees, on_gpus=not self.on_cpus)
        self.kind_of = {
            p: _Kind(
                tuple(p.shape),
                planned.cuts[name],
                size := p.packed_bytes / p.numel() if isinstance(p, Quantised) else p.element_size(),
                min(size, 2) if name in narrow else size,
                p.requires_grad,
                {"sgd": 0, "adamw": 2, "muon": 1 if p in orthogonal else 2}[settings.optimizer],
            )
            for name, p in model.named_parameters()
        }
        self.top_k, self.blocks = top_k_of(model), find_blocks(model)
        share = -(-settings.global_batch // degrees.data_ranks)
        self.micro_batch = min(share, micro_batch_of(settings, self.recipe, share))
        self.micro_steps = -(-share // self.micro_batch)
        self.tokens = share * settings.seq_len
        self.width = 4 if self.recipe.amp is None else 2  # Bytes of an activation.
        self.names = {module: name for name, module in model.named_modules()}

    def forecast(self) -> Forecast:
        kinds = self.kind_of.values()
        return Forecast(
            self.degrees,
            sum(math.prod(kind.shape) for kind in kinds),
            sum(math.prod(kind.shape) for kind in kinds if kind.trained),
            self.micro_batch,
            self.micro_steps,
            [pair for stage in range(len(self.stages)) for pair in self._loads(stage)],
            [self.stages.span(stage) for stage in range(len(self.stages)) if self.stages.blocks],
        )

    def _loads(self, stage: int) -> Iterator[tuple[list[int], RankLoad]]:
        degrees, stages = self.degrees, self.stages
        kinds = Counter(kind for kind in self.kind_of.values() if stage in kind.cut.stages)
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        period = math.lcm(degrees.sharding * degrees.tensor, degrees.expert_sharding * degrees.expert)
        for rank in range(period):  # Replicas repeat what the first ranks hold.
            alike[tuple(kind.held(rank) for kind in kinds)] += range(rank, degrees.ranks, period)
        others = [block for index, block in enumerate(stages.blocks) if index not in stages.span(stage)]
        others += [stages.head] if stages.head is not None and stage + 1 < len(stages) else []
        gone = {module for other in others for module in other.modules()}
        modules = [module for module in self.names if module not in gone]
        activations, sent = self._activations(stage, modules), self._activations_sent(stage, modules)
        operations = self._operations(modules)
        for ranks in alike.values():
            parameters, memory, synced = self._state(kinds, ranks[0])
            flows = sent | synced
            load = RankLoad(
                parameters,
                memory | {"gathered": self._gathered(stage, ranks[0]), "activations": activations},
                {name: round(flow.sent) for name, flow in flows.items()},
                round(sum(flow.crossing for flow in flows.values())),
                round(flows.get("stages", _Flow()).crossing),
                round(synced["gradients"].crossing) if len(stages) == 1 else 0,
                operations,
            )
            yield sorted(stage * degrees.ranks + rank for rank in ranks), load

    def _ring(self, size: float, count: int, stride: int) -> _Flow:
        """Gathering `size` bytes, or scattering their sum, among `count` ranks that lie `stride` apart."""
        near = self._on_a_host(count, stride)
        return _Flow(size * (count - 1) / count, size * (count - near) / count / near)

    def _on_a_host(self, count: int, stride: int) -> int:
        return max(1, min(count, self.per_host // stride))

    def _state(self, kinds: Counter[_Kind], rank: int) -> tuple[int, dict[str, int], dict[str, _Flow]]:
        """A rank's parameters, their memory, and what they cause it to send."""
        degrees, zero, steps = self.degrees, self.recipe.sharding_stage, self.micro_steps
        parameters = weights = gradients = moments = 0
        synced = gathers = _Flow()
        for kind, count in kinds.items():
            held = kind.held(rank) * count
            parameters, weights = parameters + held, weights + round(held * kind.size)
            gradients += (trained := round(held * kind.size) * kind.trained)
            moments += trained * kind.moments
            stride = degrees.expert if kind.cut.expert else 1 if kind.cut.partial else degrees.tensor
            if kind.cut.shard is not None:
                shards = degrees.expert_sharding if kind.cut.expert else degrees.sharding
                gathers += self._ring(
                    held * kind.gathered_size * shards * steps * (2 if zero == 3 else 1), shards, stride
                )
                synced += self._ring(trained * shards * (1 if zero == 1 else steps), shards, stride)
                stride *= shards
            synced += self._ring(2 * trained, degrees.ranks // stride, stride)
            synced += self._ring(2 * trained, len(kind.cut.stages), degrees.ranks)
        memory = {"weights": weights, "gradients": gradients, "optimizer": moments}
        return parameters, memory, {"weights": gathers, "gradients": synced}

    def _gathered(self, stage: int, rank: int) -> int:
        """What sharding holds whole for a while, with the gradients that wait to be scattered."""

        def whole(module: nn.Module, trained_only: bool = False) -> int:
            kinds = (self.kind_of[p] for p in module.parameters() if p.requires_grad or not trained_only)
            cut = (kind for kind in kinds if kind.cut.shard is not None and stage in kind.cut.stages)
            return round(sum(kind.held(rank, gathered=True) * kind.gathered_size for kind in cut))

        if self.degrees.sharding == 1:
            return 0
        blocks, zero = self.blocks, self.recipe.sharding_stage
        weights, gradients = [whole(block) for block in blocks], [whole(block, True) for block in blocks]
        # The root's stay gathered. Of the blocks, one runs while the next arrives.
        size = whole(self.model) - (sum(weights) - sum(sorted(weights)[-2:]) if zero == 3 else 0)
        is_kept = zero == 1 and self.micro_steps > 1
        return size + whole(self.model, True) - (0 if is_kept else sum(gradients) - max(gradients, default=0))

    def _activations(self, stage: int, modules: list[nn.Module]) -> int:
        own = set(modules)
        kept = [self._saved(module.modules()) for module in self.recomputed if module in own]
        inputs = len(kept) * self.config.hidden_size * 4
        tokens, before = self.micro_batch * self.settings.seq_len, self._saved(modules) - sum(kept) + inputs
        logits = min(LOGITS_BYTES if self.on_cpus else GPU_LOGITS_BYTES, tokens * self.config.vocab_size * self.width)
        at_once = logits if self.on_cpus else logits * (1 + 2 * 4 // self.width)  # A GPU has two more in float32.
        if not self.on_cpus and self.width == 2:  # And a narrow copy of the head.
            at_once += 2 * self.config.vocab_size * self.config.hidden_size // self.degrees.tensor
        under_way = min(self.micro_steps, len(self.stages) - stage)  # Micro-batches that wait for their backward.
        at_once *= stage + 1 == len(self.stages)
        masks = 0 if self.on_cpus else tokens * min(BLOCK, self.settings.seq_len) * (1 + self.width)
        return int(under_way * tokens * before + masks + max([at_once, *(tokens * size for size in kept)]))

    def _operations(self, modules: list[nn.Module]) -> float:
        total = 0.0
        for module in modules:
            layer, passes = expert_layer(module), 2 + (module in self.run_again)
            own = list(module.parameters(recurse=False)) if not isinstance(module, nn.Embedding) else []
            products = sum(parameter.numel() * (passes + parameter.requires_grad) for parameter in own)
            total += products * self.top_k / layer.num_experts if layer else products
            if type(module).__name__.endswith("Attention"):
                total += (passes + 1) * self.settings.seq_len * self.config.hidden_size
        return 2 * total * self.tokens / self.degrees.tensor

    def _saved(self, modules: Iterable[nn.Module]) -> float:
        """About the bytes that a token leaves for backward."""
        size, tensor = 0.0, self.degrees.tensor
        module: Any
        for module in modules:
            if layer := expert_layer(module):
                inner = layer.sides(layer.projections[0])[1]
                is_near = self.degrees.expert <= (self.per_host if self.on_cpus else 1)  # Tokens are then sent again.
                kept = self.top_k * inner + layer.hidden * (1 if is_near else self.top_k)
                size += kept * self.width / tensor
            elif isinstance(module, nn.Linear):
                style = STYLES[self.styles.get(self.names[module], "replicate")]
                sides = [module.out_features, module.in_features]
                size += self.width * sum(
                    n / (1 if style.whole or dim != style.dim else tensor) for dim, n in enumerate(sides)
                )
            elif type(module).__name__.endswith("Attention"):
                size += self._kept_by_attention(module) / tensor
            elif "Norm" in type(module).__name__:
                size += (1 if self.on_cpus else 2) * 4 * sum(parameter.numel() for parameter in module.parameters())
        return size

    def _kept_by_attention(self, module: nn.Module) -> int:
        """A token's bytes, beside its projections."""
        heads = getattr(self.config, "num_attention_heads", 1)
        if is_eager(self.model) and not hasattr(module, "sinks"):  # Its scores, before and after their cast.
            return heads * self.settings.seq_len * (4 + self.width)
        repeats_keys = not self.on_cpus and self.width == 4 and getattr(module, "num_key_value_groups", 1) > 1
        return 2 * heads * getattr(module, "head_dim", 0) * 4 * repeats_keys

    def _activations_sent(self, stage: int, modules: list[nn.Module]) -> dict[str, _Flow]:
        tensor, expert = self.degrees.tensor, self.degrees.expert
        slots = channels = 0.0  # Values a token, in the exchange and among tensor peers.
        module: Any
        for module in modules:
            forwards, style = 1 + (module in self.run_again), STYLES[self.styles.get(self.names[module], "replicate")]
            if layer := expert_layer(module):
                slots += 2 * (forwards + 1) * self.top_k * layer.hidden / tensor
                channels += (forwards + 1) * layer.hidden
            elif style.kind is nn.Embedding:
                channels += module.embedding_dim * (1 if style.dim else 2) * (stage == 0)
            elif style.dim == 0:  # A sum sends twice what a gather does.
                is_gathered = style.whole and module is not self.model.get_output_embeddings()
                channels += 2 * module.in_features + forwards * module.out_features * is_gathered
            elif style.dim == 1:
                channels += 2 * forwards * module.out_features + module.in_features * style.whole
        size = self.tokens * self.width
        near = self._on_a_host(expert, 1)
        far = (expert - near) / expert  # The share of the slots on other hosts. On CPUs a token goes to each once.
        once = (expert / near - 1) * (1 - (1 - near / expert) ** self.top_k) / self.top_k if self.on_cpus else far
        flows = {
            "tokens": _Flow(size * slots * (expert - 1) / expert, size * slots * (far + once) / 2),
            "tensor": self._ring(size * channels, tensor, 1),
        }
        cuts = [cut * self.degrees.ranks for cut in (stage, stage + 1) if 0 < cut < len(self.stages)]
        passed = self.tokens * self.config.hidden_size * 4
        crossing = sum(self.degrees.ranks >= self.per_host or cut % self.per_host == 0 for cut in cuts)
        return flows | ({"stages": _Flow(passed * len(cuts), passed * crossing)} if cuts else {})
