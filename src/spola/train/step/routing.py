"""Watches where a model's routers send the tokens, keeps padding out of the experts, and moves the routers' biases."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional

from spola.compat.transformers_models import router_classes
from spola.models.absent import Absent
from spola.models.expert_layer import ExpertLayer, block_of, expert_layers

# What transformers' models call the bias that takes part in choosing experts, but not in weighting them.
BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")


def _find_biases(model: nn.Module) -> dict[int, tuple[nn.Module, str]]:
    """By the layer's number, where its bias is. Sharding swaps the tensors themselves."""
    return {
        number: (owner, leaf)
        for number, name in enumerate(expert_layers(model))
        for owner in block_of(model, name).modules()
        for leaf in BIASES
        if isinstance(getattr(owner, leaf, None), Tensor)
    }


def widen_biases(model: nn.Module) -> None:
    """bfloat16 would round their small steps away."""
    for owner, leaf in _find_biases(model).values():
        if (bias := getattr(owner, leaf)).dtype != torch.float32:
            wide = bias.detach().float()
            setattr(owner, leaf, nn.Parameter(wide, False) if isinstance(bias, nn.Parameter) else wide)


class Routing:
    """The model's L layers of up to E experts.

    While `padding` [T] is set, those tokens visit no expert. While `chosen` is a list, each layer that runs adds its
    number and its tokens' experts [T, K]. Where a router may also choose to do nothing, that slot is -1.
    """

    def __init__(self, model: nn.Module, layers: dict[str, ExpertLayer]) -> None:
        self.names, self.sizes = list(layers), [layer.num_experts for layer in layers.values()]
        self.padding: Tensor | None = None
        self.chosen: list[tuple[int, Tensor]] | None = None
        self._biases = _find_biases(model)
        self.has_biases = bool(self._biases)
        # Such a choice has a bias but no weights. The model gives it a weight of 0 at some real expert.
        self._may_skip = {
            number for number, place in self._biases.items() if getattr(*place).numel() > self.sizes[number]
        }
        kinds = router_classes(model)
        recorded = [any(isinstance(module, kinds) for module in block_of(model, name).modules()) for name in layers]
        self.has_logits = recorded if any(recorded) else [True] * len(layers)
        """For each layer. One that routes by a table has none."""
        for number, layer in enumerate(layers.values()):
            layer.on_routing = partial(self._see, number)

    @torch.no_grad()
    def move_biases(self, counts: Tensor, rate: float) -> None:
        """Up by `rate` for each expert with fewer than its layer's mean of `counts` [L, E], and down for the busier."""
        for number, (owner, leaf) in self._biases.items():
            bias, own = getattr(owner, leaf), counts[number, : self.sizes[number]]
            if isinstance(bias, Absent):
                continue
            change = rate * torch.sign(own.sum() - own * len(own))
            change = functional.pad(change, (0, bias.numel() - len(own))).view(bias.shape)
            if isinstance(bias, DTensor):
                change = DTensor.from_local(change, bias.device_mesh, [Replicate()] * bias.device_mesh.ndim)
            bias += change

    def _see(self, number: int, ids: Tensor, weights: Tensor) -> Tensor:
        if number in self._may_skip:
            ids = ids.masked_fill(weights == 0, -1)
        if self.chosen is not None:
            self.chosen.append((number, ids))
        return ids if self.padding is None else ids.masked_fill(self.padding[:, None], -1)
