"""The terms of the objective, each summed over tokens or examples so that no split of the batch can change the total.

A micro-batch has T tokens, padding included, for which `real` [T] is False. Its L layers choose K of E experts each.
"""

from torch import Tensor
from torch.nn import functional


def summed_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy of `logits` [..., V] over the `targets` [...] that are not IGNORED."""
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


def summed_example_balance(probabilities: Tensor, chosen: Tensor, positions: Tensor) -> Tensor:
    """transformers' auxiliary loss of each example alone, from [L, T, E], the experts [L, T, K] and `positions` [T]."""
    _, tokens, experts = probabilities.shape
    real, example = positions >= 0, (positions == 0).cumsum(0)
    places = (example[:, None] * experts + chosen).flatten()
    counts = places.new_zeros((tokens + 1) * experts)  # Integers, whose sums do not depend on a GPU's order.
    counts.scatter_add_(0, places, real[:, None].long().expand(chosen.shape).flatten())
    own = counts.view(-1, experts)[example].float() * real[:, None]  # [T, E]: those of each token's example.
    rows = own.sum(1, keepdim=True).clamp(min=1) / chosen.shape[-1]  # The example's tokens in all layers.
    return (probabilities.sum(0) * (own / rows.square())).sum() * experts


def summed_global_balance(probabilities: Tensor, shares: Tensor, real: Tensor) -> Tensor:
    """The same loss for each layer, averaged, but with given `shares` [L, E] of the tokens that chose each expert."""
    return ((probabilities * real[:, None]).sum(1) * shares).sum() * (shares.shape[1] / len(shares))


def summed_z_loss(router_logits: Tensor, real: Tensor) -> Tensor:
    """The squared log-sum-exp of `router_logits` [L, T, E], averaged over the layers."""
    return (router_logits.logsumexp(-1).square() * real).sum() / len(router_logits)
