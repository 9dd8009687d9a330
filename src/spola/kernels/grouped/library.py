"""torch's own products, an expert at a time: for AMX, Arm and float64, and for devices that have no form of ours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spola.kernels.grouped import Term, check_terms
from spola.kernels.quantised.tensor import Quantised
from spola.memory.tensors import storage_problem

_CAST_ELEMENTS = 1 << 22  # Of a matrix that changes its type or is widened, this much exists twice.


def check_storages(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and (problem := storage_problem(tensor)):
            raise ValueError(f"In a product of experts, {name} {problem}.")


@dataclass
class Library:
    dtype: torch.dtype
    arithmetic: torch.dtype

    def products(
        self, terms: Sequence[Term], counts: Any, bias: Tensor | None = None, *, scale: float = 1, dtype: Any = None
    ) -> Tensor:
        check_terms(terms, counts)
        check_storages(bias=bias)
        result = terms[0][0].new_empty((sum(counts), terms[0][1].shape[2]), dtype=self.arithmetic)
        targets = result.split_with_sizes(counts)
        for number, (rows, weight) in enumerate(terms):
            check_storages(rows=rows, weight=weight)
            sources = rows.to(self.arithmetic).split_with_sizes(counts)
            for expert in filter(counts.__getitem__, range(len(counts))):
                for columns in self._pieces(weight):
                    matrix = weight[expert, :, columns].to(self.arithmetic)
                    targets[expert][:, columns].addmm_(sources[expert], matrix, beta=min(number, 1), alpha=scale)
        for target, row in zip(targets, bias, strict=True) if bias is not None else ():
            target.add_(row, alpha=scale)
        return result.to(dtype or self.dtype)

    def outer_products(self, out: Tensor, lefts: Tensor, rights: Tensor, counts: Any, *, adds: bool = False) -> None:
        check_storages(rows=lefts, gradient=rights)
        parts = (tensor.to(self.arithmetic).split_with_sizes(counts) for tensor in (lefts, rights))
        for target, left, right in zip(out, *parts, strict=True):
            if out.dtype == self.arithmetic:
                target.addmm_(left.T, right, beta=adds)
                continue
            for columns in self._pieces(out):
                piece = target[:, columns]
                product = torch.empty_like(piece, dtype=self.arithmetic).addmm_(left.T, right[:, columns], beta=0)
                (piece.add_ if adds else piece.copy_)(product)

    def _pieces(self, matrices: Tensor) -> Iterator[slice]:
        _, rows, columns = matrices.shape
        is_ready = matrices.dtype == self.arithmetic and not isinstance(matrices, Quantised)
        each = max(
            64, columns if is_ready else _CAST_ELEMENTS * (1 if matrices.is_cpu else 16) // max(1, rows) // 64 * 64
        )
        return (slice(first, first + each) for first in range(0, columns, each))
