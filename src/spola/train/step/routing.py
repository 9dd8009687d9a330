"""Watches where a model's routers send the tokens, keeps padding out of the experts, and moves the routers' biases."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from spola.models.expert_layer import holds_experts
from spola.parallel.experts import exchange_of

# What transformers' models call the bias that takes part in choosing experts, but not in weighting them.
BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")


class Routing:
    """The model's L layers of up to E experts.

    While `padding` [T] is set, those tokens visit no expert. While `chosen` is a list, each layer that runs adds its
    number and its tokens' experts [T, K].
    """

    def __init__(self, model: nn.Module) -> None:
        layers = {name: module for name, module in model.named_modules() if holds_experts(module)}
        self.names = list(layers)
        self.sizes = [len(module.get_parameter("down_proj")) for module in layers.values()]
        self.padding: Tensor | None = None
        self.chosen: list[tuple[int, Tensor]] | None = None
        self._biases: dict[int, tuple[nn.Module, str]] = {}  # By place, since sharding swaps tensors.
        for number, (name, module) in enumerate(layers.items()):
            module.register_forward_pre_hook(partial(self._see, number), with_kwargs=True, prepend=True)
            for owner in model.get_submodule(name.rpartition(".")[0]).modules():
                for leaf in BIASES:
                    if isinstance(getattr(owner, leaf, None), Tensor):
                        self._biases[number] = owner, leaf

    @property
    def has_biases(self) -> bool:
        return bool(self._biases)

    def widen_biases(self) -> None:
        """bfloat16 would round their small steps away."""
        for owner, leaf in self._biases.values():
            if (bias := getattr(owner, leaf)).dtype != torch.float32:
                wide = bias.detach().float()
                setattr(owner, leaf, nn.Parameter(wide, False) if isinstance(bias, nn.Parameter) else wide)

    @torch.no_grad()
    def move_biases(self, counts: Tensor, rate: float) -> None:
        """Up by `rate` for each expert with fewer than its layer's mean of `counts` [L, E], and down for the busier."""
        for number, (owner, leaf) in self._biases.items():
            bias, own = getattr(owner, leaf), counts[number, : self.sizes[number]]
            change = (rate * torch.sign(own.sum() - own * len(own))).view(bias.shape)
            if isinstance(bias, DTensor):
                change = DTensor.from_local(change, bias.device_mesh, [Replicate()] * bias.device_mesh.ndim)
            bias += change

    def _see(
        self, number: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        ids = args[1] if len(args) > 1 else kwargs["top_k_index"]
        if self.chosen is not None:
            self.chosen.append((number, ids))
        if self.padding is None or not exchange_of(module):  # Only the exchange knows empty slots.
            return None
        ids = ids.masked_fill(self.padding[:, None], -1)
        return ((args[0], ids, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"top_k_index": ids})
