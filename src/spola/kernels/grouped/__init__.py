"""Matrix products of rows that are grouped by expert, as `dispatch` delivers them.

A `Form` computes them outside autograd, for R rows in L groups. `linear` makes them differentiable.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

Counts = Sequence[int] | Tensor
"""The rows of each expert. As a tensor they stay on the GPU, where one Triton kernel does all the products."""
Term = tuple[Tensor, Tensor]
"""Rows [R, K] and weights [L, K, N], of any types and strides."""


class Form(Protocol):
    dtype: torch.dtype
    """What it multiplies in, unless the device has no instructions for that."""

    def products(
        self, terms: Sequence[Term], counts: Any, bias: Tensor | None = None, *, scale: float = 1, dtype: Any = None
    ) -> Tensor:
        """[R, N]: `scale` times the sum of the terms' products and `bias` [L, N], by default in the form's type."""

    def outer_products(self, out: Tensor, lefts: Tensor, rights: Tensor, counts: Any, *, adds: bool = False) -> None:
        """Writes or `adds` each group's `lefts.T @ rights` to `out` [L, K, N]. A group without rows gives zeros."""


def as_counts(counts: Tensor) -> Counts:
    return counts if counts.is_cuda else counts.tolist()


def check_terms(terms: Sequence[Term], counts: Sequence[int]) -> None:
    outputs = terms[0][1].shape[-1]
    for rows, weight in terms:
        if rows.ndim != 2 or len(rows) != sum(counts) or weight.shape != (len(counts), rows.shape[1], outputs):
            raise ValueError(
                f"The rows are {list(rows.shape)} and counted as {list(counts)}, which does not fit the weights "
                f"{list(weight.shape)}: [R, H] needs [L, H, N], and L counts that add up to R."
            )
