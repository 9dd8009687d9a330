"""A layer's routed experts, for use behind any router."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from spola.models.expert_layer import kept_layer


def _relu_squared(x: Tensor) -> Tensor:
    return x.relu().square()


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": _relu_squared,
}


def require_sizes(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < least:
            raise ValueError(f"{name} is {size!r}, but it must be an integer of at least {least}.")


class Experts(nn.Module):
    """`num_experts` feed-forward networks, of which your own router chooses some for each token.

    An expert computes `down(activation(gate(x)) * up(x))` through `expert_hidden` channels, or without `gated`
    `down(activation(up(x)))`. `activation` is "silu", "gelu", "gelu_tanh", "relu", "relu2" or any function.

    The layer is built whole and runs in one process. `fleet.distributed_model` spreads it over the ranks, which must
    then call forward and backward equally often; their numbers of tokens may differ, and may be 0.

    Example:
        router, experts = torch.nn.Linear(32, 8), spola.Experts(hidden=32, expert_hidden=64, num_experts=8)
        x = torch.randn(4, 16, 32)
        weights, expert_ids = router(x).sigmoid().topk(2)
        experts(x, expert_ids, weights).square().mean().backward()
    """

    # transformers' convention, so that one mechanism spreads both kinds.
    has_bias = has_post_expert_norm = is_transposed = False
    calls_its_layer = True

    def __init__(
        self,
        hidden: int,
        expert_hidden: int,
        num_experts: int,
        activation: str | Callable[[Tensor], Tensor] = "silu",
        gated: bool = True,
    ) -> None:
        super().__init__()
        require_sizes(1, hidden=hidden, expert_hidden=expert_hidden, num_experts=num_experts)
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}, but it must be a function or one of {list(_ACTIVATIONS)}.")
        self.hidden, self.expert_hidden, self.num_experts, self.has_gate = hidden, expert_hidden, num_experts, gated
        self.act_fn = activation if callable(activation) else _ACTIVATIONS[activation]
        first = nn.Parameter(torch.empty(num_experts, (2 if gated else 1) * expert_hidden, hidden))
        self.register_parameter("gate_up_proj" if gated else "up_proj", first)
        self.down_proj = nn.Parameter(torch.empty(num_experts, hidden, expert_hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Linear` draws its weights."""
        for weight in self.parameters(recurse=False):
            nn.init.uniform_(weight, -(weight.shape[2] ** -0.5), weight.shape[2] ** -0.5)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Shapes depend on the routing.
    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """The sum of each token's experts' results, times their `weights`. It is [..., hidden], as `x` is.

        `expert_ids` and `weights` are [..., K]. An id of -1 is an empty slot.
        """
        fits = expert_ids.ndim == x.ndim and expert_ids.shape[:-1] == x.shape[:-1] and weights.shape == expert_ids.shape
        if x.shape[-1:] != (self.hidden,) or not fits:
            raise ValueError(
                f"x is {list(x.shape)}, expert_ids {list(expert_ids.shape)} and weights {list(weights.shape)}, but "
                f"this layer takes [..., {self.hidden}], and [..., K] for the other two."
            )
        flat = (tensor.reshape(x.shape[:-1].numel(), tensor.shape[-1]) for tensor in (x, expert_ids, weights))
        y: Tensor = kept_layer(self).compute(*flat)
        return y if x.ndim == 2 else y.view(x.shape)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return self.act_fn(gate) * up

    def extra_repr(self) -> str:
        return f"{self.num_experts} x ({self.hidden} -> {self.expert_hidden} -> {self.hidden})"
