"""One linear map of grouped rows, with its bias and its LoRA adapters, and its gradients. Outside autograd."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spola.kernels.grouped import Counts, Form
from spola.kernels.grouped.accumulation import gradient_so_far
from spola.memory.tensors import empty_on

Factors = tuple[Tensor, Tensor, float]
"""LoRA's A [L, r, in] and B [L, out, r] for L experts, and its scale."""


class Projection(NamedTuple):
    """The adapted weight is never formed, since it would be as large as the model: each adapter is one more term."""

    weight: Tensor
    """[L, in, out], or a transposed view of [L, out, in]."""
    bias: Tensor | None = None
    """[L, out]."""
    adapters: Sequence[Factors] = ()

    def tensors(self) -> list[Tensor | None]:
        return [self.weight, self.bias, *(factor for a, b, _ in self.adapters for factor in (a, b))]

    @property
    def scales(self) -> list[float]:
        return [scale for _, _, scale in self.adapters]

    @staticmethod
    def of(tensors: Iterator[Tensor], scales: Sequence[float]) -> "Projection":
        """Takes what `tensors` gave from the front of an iterator."""
        return Projection(next(tensors), next(tensors), [(next(tensors), next(tensors), scale) for scale in scales])

    def forward(
        self, form: Form, rows: Tensor, counts: Counts, shares: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """[R, out], and each adapter's narrow rows [R, r]. Each row gets its share [R] of the bias, or all of it."""
        narrow = [form.products([(rows, a.mT)], counts, scale=scale) for a, _, scale in self.adapters]
        terms = [(rows, self.weight), *((own, b.mT) for own, (_, b, _) in zip(narrow, self.adapters, strict=True))]
        if self.bias is None or shares is None:
            return form.products(terms, counts, self.bias), narrow
        return form.products([*terms, (shares[:, None], self.bias[:, None])], counts), narrow

    def narrow_gradients(self, form: Form, grad: Tensor, counts: Counts) -> list[Tensor]:
        """Of each adapter's narrow rows before their scale."""
        return [form.products([(grad, b)], counts, scale=scale) for _, b, scale in self.adapters]

    def rows_gradient(
        self, form: Form, grad: Tensor, grad_narrow: Sequence[Tensor], counts: Counts, dtype: torch.dtype
    ) -> Tensor:
        through_adapters = ((own, a) for own, (a, _, _) in zip(grad_narrow, self.adapters, strict=True))
        return form.products([(grad, self.weight.mT), *through_adapters], counts, dtype=dtype)

    def gradients(
        self,
        form: Form,
        inputs: Sequence[Tensor | None],
        grads: Sequence[Tensor],
        counts: Counts,
        needed: Sequence[bool],
        shares: Tensor | None = None,
    ) -> list[Tensor | None]:
        """Of those of `tensors()` that are `needed`. `inputs` are the rows and the narrow rows, and `grads` are those
        of the result and of the narrow rows. The weight's is None if it has been added to `gradient_so_far`."""
        (rows, *narrow), (grad, *grad_narrow) = inputs, grads
        if shares is None and needed[1]:
            shares = grad.new_ones(len(grad))
        factors: list[tuple[Tensor | None, Tensor | None]] = [
            (rows, grad),
            (None if shares is None else shares[:, None], grad),
        ]
        factors += [pair for own, its in zip(narrow, grad_narrow, strict=True) for pair in ((its, rows), (grad, own))]
        results: list[Tensor | None] = []
        for tensor, (lefts, rights), is_needed in zip(self.tensors(), factors, needed, strict=True):
            if not is_needed:
                results.append(None)
                continue
            assert tensor is not None
            assert lefts is not None
            assert rights is not None
            total = gradient_so_far(tensor) if tensor is self.weight else None
            out = empty_gradient(tensor) if total is None else total
            form.outer_products(out if out.ndim == 3 else out[:, None], lefts, rights, counts, adds=out is total)
            results.append(None if out is total else out)
        return results

    @staticmethod
    def needs_rows(needed: Sequence[bool]) -> bool:
        """Whether `gradients` reads the rows: for the weight, or for an A."""
        return any(needed[::2])


def empty_gradient(parameter: Tensor) -> Tensor:
    """With the strides of a parameter or of its transpose, which spares autograd a copy."""
    if parameter.ndim > 1 and parameter.stride(-2) == 1 and parameter.stride(-1) != 1:
        return empty_gradient(parameter.mT).mT
    return empty_on(parameter.shape, parameter.dtype, parameter.device)
