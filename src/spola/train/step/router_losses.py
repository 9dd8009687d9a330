"""The losses on routers' logits, as tallies that add up over layers, so that each pipeline stage adds its own.

A micro-batch has T tokens, padding included, for which `real` [T] is False. Its L layers choose K of E experts each.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

Tallies = dict[str, Tensor]


def add(total: Mapping[str, Tensor], more: Mapping[str, Tensor]) -> Tallies:
    return {**total, **{name: total[name] + value if name in total else value for name, value in more.items()}}


def example_tallies(probabilities: Tensor, chosen: Tensor, positions: Tensor, examples: int) -> Tallies:
    """From [L, T, E], the experts [L, T, K] and `positions` [T], of which `examples` are 0."""
    experts, real, example = probabilities.shape[-1], positions >= 0, (positions == 0).cumsum(0)
    places = (example[:, None] * experts + chosen.clamp(min=0)).flatten()
    counts = places.new_zeros((examples + 1) * experts)  # Integers, whose sums do not depend on a GPU's order.
    counts.scatter_add_(0, places, (real[:, None] & (chosen >= 0)).long().flatten())
    return {"probabilities": probabilities.sum(0), "counts": counts.view(-1, experts)}


def global_tallies(probabilities: Tensor, shares: Tensor, real: Tensor) -> Tallies:
    """With given `shares` [L, E] of the tokens that chose each expert."""
    return {"global": ((probabilities * real[:, None]).sum(1) * shares).sum() * shares.shape[1]}


def z_tallies(router_logits: Tensor, real: Tensor) -> Tallies:
    """The squared log-sum-exp of `router_logits` [L, T, E]."""
    return {"z": (router_logits.logsumexp(-1).square() * real).sum()}


def summed_example_balance(tallies: Tallies, positions: Tensor) -> Tensor:
    """transformers' auxiliary loss of each example alone, over all `layers`."""
    counts, real, example = tallies["counts"], positions >= 0, (positions == 0).cumsum(0)
    own = counts[example].float() * real[:, None]  # [T, E]: those of each token's example.
    lengths = torch.zeros_like(counts[:, 0]).scatter_add_(0, example, real.long())
    rows = (lengths[example, None] * tallies["layers"]).clamp(min=1).float()  # The example's tokens in all layers.
    return (tallies["probabilities"] * (own / rows.square())).sum() * counts.shape[1]
