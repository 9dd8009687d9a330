"""The core's two forms: one for many rows, which packs its operands, and one for few, which streams the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spola import _core
from spola.kernels.grouped import Term, check_terms
from spola.kernels.grouped.library import check_storages
from spola.kernels.native import readable, stack
from spola.kernels.quantised.tensor import Quantised
from spola.memory import pool
from spola.memory.tensors import TYPES, dense, is_dense


@dataclass
class Packed:
    """csrc/products. It converts its operands a piece at a time, and rounds each sum once."""

    dtype: torch.dtype
    unit: str

    def products(
        self, terms: Sequence[Term], counts: Any, bias: Tensor | None = None, *, scale: float = 1, dtype: Any = None
    ) -> Tensor:
        if bias is not None:
            terms = [*terms, (torch.ones(len(terms[0][0]), 1, dtype=torch.float32, device="cpu"), bias[:, None])]
        check_terms(terms, counts)
        held = [(readable(rows, in_rows=False), _readable(weight)) for rows, weight in terms]
        out = pool.empty((sum(counts), held[0][1].shape[2]), dtype or self.dtype)
        operands = [
            (stack(rows), weight.native() if isinstance(weight, Quantised) else stack(weight)) for rows, weight in held
        ]
        _core.grouped_products(self.unit, stack(out), operands, counts, scale, torch.get_num_threads())
        return out

    def outer_products(self, out: Tensor, lefts: Tensor, rights: Tensor, counts: Any, *, adds: bool = False) -> None:
        check_terms([(lefts, out), (rights, out.new_empty(()).expand(len(out), out.shape[2], out.shape[2]))], counts)
        if out.stride(2) != 1 and out.shape[2] > 1:
            out, lefts, rights = out.mT, rights, lefts
        lefts, rights, threads = (
            readable(lefts, in_rows=False),
            readable(rights, in_rows=False),
            torch.get_num_threads(),
        )
        _core.grouped_outer_products(self.unit, stack(out), stack(lefts), stack(rights), counts, adds, threads)


def _readable(weight: Tensor) -> Tensor:
    return weight if isinstance(weight, Quantised) else readable(weight, in_rows=False)


def streamed_products(rows: Tensor, counts: Sequence[int], weight: Tensor, lanes: int = 16) -> Tensor:
    """In float32. `weight` must be the transpose of a dense or quantised [L, N, H]."""
    check_terms([(rows, weight)], counts)
    check_storages(rows=rows)
    rows, (_, inputs, outputs) = dense(rows.float()), weight.shape
    result = pool.empty((rows.shape[0], outputs), torch.float32)
    addresses, threads = (result.data_ptr(), rows.data_ptr()), torch.get_num_threads()
    if isinstance(weight, Quantised):
        weight.matrices.native.stream_products(*addresses, counts, threads, lanes)
    else:
        _core.grouped_product(
            *addresses, weight.data_ptr(), TYPES[weight.dtype], outputs, inputs, counts, threads, lanes
        )
    return result


@dataclass
class Streamed(Packed):
    """For inference. With few rows a product waits for memory, not for arithmetic, so it reads weights as they lie."""

    def products(
        self, terms: Sequence[Term], counts: Any, bias: Tensor | None = None, *, scale: float = 1, dtype: Any = None
    ) -> Tensor:
        (rows, weight), *others = terms
        if scale != 1 or not (weight.is_transposed if isinstance(weight, Quantised) else is_dense(weight.mT)):
            return super().products(terms, counts, bias, scale=scale, dtype=dtype)
        result = streamed_products(rows, counts, weight)
        if others:
            result += super().products(others, counts, dtype=torch.float32)
        if bias is not None:
            result += bias if len(bias) == 1 else bias.repeat_interleave(torch.tensor(counts, dtype=torch.int64), 0)
        return result.to(dtype or self.dtype)
