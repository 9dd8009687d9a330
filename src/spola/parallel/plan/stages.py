"""Cuts a model's blocks into pipeline stages of even cost, and says which stages hold each parameter."""

import bisect
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from spola.models.expert_layer import expert_layer
from spola.parallel.plan.blocks import find_blocks

_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "top_k")  # As transformers' configs call it.
# The head is one large product. A block takes longer for each weight: it has small ones, scores and norms.
_HEAD_COST = 2 / 3


@dataclass(frozen=True)
class Stages:
    blocks: list[nn.Module]
    """In the order in which the model must run them. There are none if there is only one stage."""
    bounds: tuple[int, ...]
    """Where each stage's blocks begin, and the last's end."""
    head: nn.Module | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def span(self, stage: int) -> range:
        return range(self.bounds[stage], self.bounds[stage + 1])

    def holders(self, model: nn.Module) -> dict[Tensor, tuple[int, ...]]:
        """For each parameter one stage, or the first and the last, or all.

        Beside the blocks, only a language model's embedding and head are known to be needed at one end.
        """
        everyone, last = tuple(range(len(self))), len(self) - 1
        homes = {_end(model, "get_input_embeddings"): 0, self.head: last}
        homes |= {self.blocks[block]: stage for stage in everyone for block in self.span(stage)}
        needed: dict[Tensor, set[int]] = defaultdict(set)

        def visit(module: nn.Module, stages: tuple[int, ...]) -> None:
            stages = (homes[module],) if module in homes and stages == everyone else stages
            for parameter in module.parameters(recurse=False):
                needed[parameter].update(stages)
            for child in module.children():
                visit(child, stages)

        visit(model, everyone)
        return {p: tuple(sorted(own)) if len(own) == 1 or own == {0, last} else everyone for p, own in needed.items()}


def plan_stages(model: nn.Module, count: int, bounds: tuple[int, ...] | None = None) -> Stages:
    """`bounds` are those of an earlier plan of the same model. Raises ValueError if it has too few blocks."""
    if count == 1:
        return Stages([], (0, 0))
    top_k, head = top_k_of(model), _end(model, "get_output_embeddings")
    blocks = max(_lists(model), key=lambda members: sum(multiplications(one, top_k) for one in members), default=[])
    if len(blocks) < count:
        raise ValueError(
            f"The pipeline-parallel size is {count}, but {type(model).__name__} has {len(blocks)} blocks in a "
            f"ModuleList or Sequential, and each stage needs one. Use at most {max(1, len(blocks))}."
        )
    costs = [multiplications(block, top_k) + 1 for block in blocks]
    costs[-1] += 0 if head is None else int(_HEAD_COST * multiplications(head, top_k))
    bounds = bounds or even_bounds(costs, count)
    if bounds[-1] != len(blocks):
        raise ValueError(f"prepare has made {len(blocks)} blocks of {bounds[-1]}, but the stages are loaded by then.")
    return Stages(blocks, bounds, head)


def even_bounds(costs: Sequence[int], count: int) -> tuple[int, ...]:
    """The cut into `count` runs whose dearest is cheapest. Early stages keep most activations, so they get the less."""

    def from_the_end(limit: int) -> list[int]:
        bounds = [len(costs)]
        for left in reversed(range(count)):
            totals = list(itertools.accumulate(reversed(costs[left : bounds[0]])))
            bounds.insert(0, bounds[0] - bisect.bisect_right(totals, limit))
        return bounds

    limits = range(max(costs), sum(costs) + 1)
    return tuple(from_the_end(limits[bisect.bisect_left(limits, True, key=lambda one: from_the_end(one)[0] == 0)]))


def multiplications(module: nn.Module, top_k: int) -> int:
    """About those of one token. Adapters do not count, so that they move no cut."""
    total, top_k = 0, top_k_of(module, top_k)
    layer = expert_layer(module)
    for name, parameter in module.named_parameters(recurse=False):
        if "lora_" not in name and not isinstance(module, nn.Embedding):
            total += parameter.numel() * top_k // layer.num_experts if layer else parameter.numel()
    return total + sum(multiplications(child, top_k) for name, child in module.named_children() if "lora_" not in name)


def top_k_of(module: Any, default: int = 1) -> int:
    """The experts that a token visits, if the module or its config says."""
    config = getattr(module, "config", None)
    if hasattr(config, "get_text_config"):
        module = module.config.get_text_config()
    return next((k for name in _TOP_K if isinstance(k := getattr(module, name, None), int) and k > 0), default)


def _lists(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The blocks of each ModuleList, such as the language model's and a tower's."""
    blocks = set(find_blocks(model))
    for module in model.modules():
        if members := [child for child in module.children() if child in blocks]:
            yield members


def _end(model: Any, getter: str) -> nn.Module | None:
    with contextlib.suppress(AttributeError, NotImplementedError):
        module: nn.Module | None = getattr(model, getter)()
        return module
    return None
