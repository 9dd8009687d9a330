"""A whole Mixture-of-Experts layer, for users' own models."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from spola.compat.autograd import in_backward, in_reentrant_checkpoint
from spola.models.absent import IN_EVERY_STAGE, Absent
from spola.models.experts import Experts, require_sizes
from spola.models.routing.memory import RoutingMemory, may_be_replayed


class MoE(nn.Module):
    """Sends each token to the `top_k` best of `num_experts` gated experts, and to all `shared_experts`.

    It maps [..., hidden] to the same shape. A token's weights are the softmax of its `top_k` largest router logits; at
    `top_k=1` its weight is the probability among all experts, which gives the router a gradient. An expert computes
    `down(silu(gate(x)) * up(x))` through `expert_hidden` channels.

    The layer is built whole and runs in one process. `fleet.distributed_model` spreads its routed experts over the
    ranks, which must then call forward and backward equally often; their numbers of tokens may differ, and may be 0.

    Example:
        layer = spola.MoE(hidden=32, expert_hidden=64, num_experts=8, top_k=2, shared_experts=1)
        y = layer(torch.randn(4, 16, 32))
        (y.square().mean() + 0.01 * layer.balance_loss).backward()
    """

    def __init__(
        self, hidden: int, expert_hidden: int, num_experts: int, top_k: int, *, shared_experts: int = 0
    ) -> None:
        super().__init__()
        require_sizes(1, hidden=hidden, expert_hidden=expert_hidden, num_experts=num_experts, top_k=top_k)
        require_sizes(0, shared_experts=shared_experts)
        if top_k > num_experts:
            raise ValueError(f"top_k is {top_k}, but there are only {num_experts} experts to choose from.")
        self.hidden, self.num_experts, self.top_k = hidden, num_experts, top_k
        self.router = nn.Linear(hidden, num_experts, bias=False)
        self.experts = Experts(hidden, expert_hidden, num_experts)
        self.shared = SharedExperts(hidden, expert_hidden * shared_experts) if shared_experts else None
        self._memory = RoutingMemory()
        self._last: tuple[Tensor, Tensor, bool] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.hidden,):
            raise ValueError(f"x has the shape {list(x.shape)}, but this layer takes [..., {self.hidden}].")
        tokens = x.reshape(-1, self.hidden)
        logits = self.router(tokens)
        probabilities = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        ids = self._choose(probabilities, x.shape[:-1])
        weights = probabilities.gather(1, ids)
        if self.top_k > 1:
            weights = weights / weights.sum(-1, keepdim=True)
        y: Tensor = self.experts(tokens, ids, weights)
        if self.shared is not None:
            y = y + self.shared(tokens)
        return y.view(x.shape)

    @property
    def balance_loss(self) -> Tensor:
        """The last forward's auxiliary loss, to be added to the objective with a small factor such as 0.01.

        It is `num_experts` times the sum over experts of (share of the slots) x (mean probability), and so 1 under even
        routing. Each sequence, along the input's last axis but one, counts alone and the result is their mean, so it
        does not depend on how a batch is cut. In a pipeline, take it in `forward_backward`'s `auxiliary`.
        """
        if isinstance(self.router.weight, Absent):
            if not IN_EVERY_STAGE.get():
                raise ValueError(
                    "Another pipeline stage has this layer's balance_loss. Take it in fleet.forward_backward's "
                    "`auxiliary`, which every stage calls."
                )
            return self.router.weight.new_zeros(())
        if self._last is None:
            raise ValueError("balance_loss belongs to the layer's last forward, but there has been none.")
        probabilities, ids, cut_off = self._last
        if cut_off and self.router.weight.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "balance_loss has no gradient, because the layer ran under a reentrant checkpoint. Checkpoint it with "
                "use_reentrant=False, or read the loss under torch.no_grad() if it is only logged."
            )
        if probabilities.numel() == 0:
            return probabilities.sum()
        counts = torch.zeros_like(probabilities[:, 0]).scatter_add_(1, ids, probabilities.new_ones(ids.shape))
        return (counts * probabilities.mean(1)).sum(1).mean() * (self.num_experts / ids.shape[1])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _choose(self, probabilities: Tensor, shape: torch.Size) -> Tensor:
        """Each token's experts, [T, K]."""
        if in_backward() and (recalled := self._memory.recall(probabilities)) is not None:
            return recalled
        ids = probabilities.detach().topk(self.top_k).indices
        if may_be_replayed():
            self._memory.remember(probabilities, ids, probabilities.grad_fn)
        sequences, length = shape[:-1].numel(), shape[-1:].numel()
        self._last = (
            probabilities.view(sequences, length, self.num_experts),
            ids.view(sequences, length * self.top_k),
            in_reentrant_checkpoint(),
        )
        return ids

    def __getstate__(self) -> dict[str, Any]:
        """Without the last forward, whose graph cannot be copied."""
        return {**super().__getstate__(), "_last": None}  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"


class SharedExperts(nn.Module):
    """Experts that every token visits. Their sum is one wider expert, which is dense like the rest of the model."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden, 2 * width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(tokens).chunk(2, -1)
        result: Tensor = self.down_proj(functional.silu(gate) * up)
        return result
