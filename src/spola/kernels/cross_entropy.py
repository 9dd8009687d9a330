"""A language model's head and its loss as one operation, which holds the logits of a few tokens at a time.

Gradients are computed along with the loss, while those logits exist, so no product is done twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from spola import _core
from spola.compat.distributed import all_gather_single
from spola.group.team import team_of
from spola.kernels.grouped import Form
from spola.kernels.grouped.linear import form_for
from spola.kernels.grouped.projection import empty_gradient
from spola.kernels.native import address, stack
from spola.kernels.quantised.tensor import is_quantised
from spola.memory import pool
from spola.tracing import traced

LOGITS_BYTES, GPU_LOGITS_BYTES = 96 << 20, 512 << 20


@dataclass(frozen=True)
class Head:
    """The logits of T tokens over V words: `cap * tanh(scale * z / cap)`, or `scale * z` if `cap` is 0."""

    terms: Sequence[tuple[Tensor, Tensor]]
    """Inputs [T, K] and weights [V, K], whose products add up to z."""
    replaced: tuple[Tensor, Tensor] | None = None
    """Some words [N], and their own columns [T, N] of z."""
    scale: float = 1.0
    cap: float = 0.0
    group: dist.ProcessGroup | None = None
    """Ranks with the same inputs, whose weights each have only the words from `first_word` on."""
    first_word: int = 0

    def logits_reference(self) -> Tensor:
        z = torch.stack([inputs @ weight.T for inputs, weight in self.terms]).sum(0)
        return transform(z if self.replaced is None else z.index_copy(1, *self.replaced), self.scale, self.cap)


def transform(z: Tensor, scale: float, cap: float) -> Tensor:
    return cap * (z * (scale / cap)).tanh() if cap else z * scale


def summed_cross_entropy(head: Head, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """In float32, over `targets` (int64 [T]), which the caller has checked. Products are in `dtype`."""
    tensors = [tensor for term in head.terms for tensor in term]
    form = form_for(dtype, *head.terms[0], [len(targets)])
    values = None if head.replaced is None else head.replaced[1]
    result: Tensor = _Loss.apply(
        head, form, (targets - head.first_word).contiguous(), torch.is_grad_enabled(), values, *tensors
    )
    return result


def summed_cross_entropy_reference(head: Head, targets: Tensor) -> Tensor:
    return functional.cross_entropy(head.logits_reference(), targets, reduction="sum")


class _Loss(torch.autograd.Function):
    @staticmethod
    @traced("loss")
    def forward(ctx: Any, head: Head, form: Form, targets: Tensor, trains: bool, *tensors: Tensor) -> Tensor:
        needed = [trains and is_needed for is_needed in ctx.needs_input_grad[4:]]
        ctx.grads = grads = [empty_gradient(t) if wanted else None for t, wanted in zip(tensors, needed, strict=True)]
        words = len(head.terms[0][1])
        total_words = words if head.group is None else _largest(words, head.group)
        most = LOGITS_BYTES if targets.is_cpu else GPU_LOGITS_BYTES
        count = max(1, -(-len(targets) * total_words * form.dtype.itemsize // most))
        if not targets.is_cpu:  # The CPU's products convert as they read. Here each chunk would do it twice.
            head = replace(head, terms=[(x, w if is_quantised(w) else w.to(form.dtype)) for x, w in head.terms])
        each, loss = max(1, -(-len(targets) // count)), targets.new_zeros((), dtype=torch.float64)
        for first in range(0, max(1, len(targets)), each):
            loss += _take_chunk(head, form, targets, slice(first, first + each), grads)
        for grad in (grads[0], *grads[1::2]):  # Each peer has the part that comes from its own words.
            if grad is not None and head.group is not None:
                dist.all_reduce(grad, group=head.group)
        return loss.float()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = vars(ctx).pop("grads")  # Handed over, so that autograd need not copy them.
        return None, None, None, None, *(None if own is None else own.mul_(grad) for own in grads)


class _NativeSoftmax:
    def __init__(self, z: Tensor, targets: Tensor, scale: float, cap: float) -> None:
        self._kernel, self._tokens = _core.CrossEntropy(stack(z), address(targets), scale, cap), len(z)

    def forward(self) -> Tensor:
        """float32 [2, T]: each token's log-sum-exp, and its target's logit, or 0 if a peer has that word."""
        both = pool.empty((2, self._tokens), torch.float32)
        self._kernel.forward(address(both[0]), address(both[1]), torch.get_num_threads())
        return both

    def backward(self, totals: Tensor) -> None:
        """Overwrites z with the loss's gradient."""
        self._kernel.backward(address(totals), torch.get_num_threads())


class _Softmax:
    """The same in torch's operations."""

    def __init__(self, z: Tensor, targets: Tensor, scale: float, cap: float) -> None:
        self._z, self._scale, self._cap = z, scale, cap
        self._logits = z.float() if (scale, cap) == (1, 0) else transform(z.float(), scale, cap)
        self._columns = targets.clamp(0, z.shape[1] - 1)[:, None]
        self._is_own = self._columns == targets[:, None]

    def forward(self) -> Tensor:
        return torch.stack([self._logits.logsumexp(1), (self._logits.gather(1, self._columns) * self._is_own)[:, 0]])

    def backward(self, totals: Tensor) -> None:
        slopes = (self._logits / self._cap).square_().neg_().add_(1) if self._cap else None
        grad = self._logits.sub_(totals[:, None]).exp_().scatter_add_(1, self._columns, -self._is_own.float())
        torch.mul(grad if slopes is None else grad.mul_(slopes), self._scale, out=self._z)


def _largest(number: int, group: dist.ProcessGroup) -> int:
    dist.all_reduce(most := torch.tensor(number, device=team_of(group).device), dist.ReduceOp.MAX, group)
    return int(most)


def _take_chunk(head: Head, form: Form, targets: Tensor, tokens: slice, grads: Sequence[Tensor | None]) -> Tensor:
    """The loss of these tokens. It writes their part of `grads`: of the replaced columns, then of each term."""
    targets = targets[tokens]
    counts = [len(targets)]
    z = form.products([(inputs[tokens], weight.T[None]) for inputs, weight in head.terms], counts)
    if head.replaced is not None:
        columns = head.replaced[0] - head.first_word
        is_own = (columns >= 0) & (columns < z.shape[1])
        z[:, columns[is_own]] = head.replaced[1][tokens, is_own].to(z.dtype)
    kernel = (_NativeSoftmax if z.is_cpu else _Softmax)(z, targets, head.scale, head.cap)
    totals, scores = both = kernel.forward()
    if head.group is not None:
        all_gather_single(peers := both.new_empty(head.group.size() * 2, len(targets)), both, head.group)
        totals, scores = peers[::2].logsumexp(0), peers[1::2].sum(0)
    if any(grad is not None for grad in grads):
        kernel.backward(totals)
    if head.replaced is not None:
        if grads[0] is not None:
            grads[0][tokens].zero_()[:, is_own] = z[:, columns[is_own]].to(grads[0].dtype)
        z[:, columns[is_own]] = 0
    for (inputs, weight), grad_inputs, grad_weight in zip(head.terms, grads[1::2], grads[2::2], strict=True):
        if grad_inputs is not None:
            grad_inputs[tokens] = form.products([(z, weight[None])], counts, dtype=grad_inputs.dtype)
        if grad_weight is not None:
            form.outer_products(grad_weight[None], z, inputs[tokens], counts, adds=tokens.start > 0)
    return torch.sum(totals - scores, dtype=torch.float64)
