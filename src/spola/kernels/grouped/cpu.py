"""Matrix products of rows that are grouped by expert, each by the fastest route that the processor has."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from spola import _core
from spola.memory import pool
from spola.memory.tensors import TYPES, dense, is_dense, storage_problem

NATIVE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_FEW_ROWS = 8  # For each expert that has any. Up to here a product waits for memory, not for arithmetic.


@functools.cache
def _cpu_arithmetic(dtype: torch.dtype) -> torch.dtype:
    capabilities = torch.cpu.get_capabilities()
    lacking = dtype in _INSTRUCTIONS and not any(map(capabilities.get, _INSTRUCTIONS[dtype]))
    return torch.float32 if lacking else dtype


def arithmetic(rows: Tensor) -> torch.dtype:
    """The type to multiply `rows` in. Where a CPU has no instructions for theirs, float32 is several times faster."""
    return _cpu_arithmetic(rows.dtype) if rows.is_cpu else rows.dtype


def check_storages(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and (problem := storage_problem(tensor)):
            raise ValueError(f"In a product of experts, {name} {problem}.")


def products(rows: Tensor, counts: Sequence[int], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows` [R, H], `weight` [L, H, N] and `bias` [L, N] give [R, N] in the rows' type, outside autograd."""
    if len(counts) != weight.shape[0] or rows.shape != (sum(counts), weight.shape[1]):
        raise ValueError(
            f"The rows are {list(rows.shape)} and counted as {list(counts)}, which does not fit the weights "
            f"{list(weight.shape)}: [R, H] needs [L, H, N], and L counts that add up to R."
        )
    check_storages(rows=rows, weight=weight, bias=bias)
    if _suits_core(rows, counts, weight):
        result = native_products(dense(rows.float()), counts, weight)
    else:
        result = _torch_products(rows.to(arithmetic(rows)), counts, weight)
    if bias is not None:
        for expert, part in enumerate(result.split_with_sizes(counts)):
            if part.shape[0]:
                part += bias[expert]
    return result.to(rows.dtype)


def weight_gradient(rows: Tensor, grad: Tensor, counts: Sequence[int], weight: Tensor) -> Tensor:
    """With the weight's strides, which spares autograd a copy."""
    check_storages(rows=rows)
    result, sources = torch.empty_like(weight, dtype=grad.dtype), rows.to(grad.dtype).split_with_sizes(counts)
    for source, part, target in zip(sources, grad.split_with_sizes(counts), result, strict=True):
        torch.mm(source.T, part, out=target)
    return result


def bias_gradient(grad: Tensor, counts: Sequence[int]) -> Tensor:
    return torch.stack([part.sum(0) for part in grad.split_with_sizes(counts)]) if counts else grad[:0]


def native_products(rows: Tensor, counts: Sequence[int], weight: Tensor, lanes: int = 16) -> Tensor:
    """The core's kernel, unchecked: `rows` are dense float32, and `weight` is the transpose of a dense [L, N, H]."""
    _, inputs, outputs = weight.shape
    result = pool.empty((rows.shape[0], outputs), torch.float32)
    addresses = result.data_ptr(), rows.data_ptr(), weight.data_ptr()
    _core.grouped_product(*addresses, TYPES[weight.dtype], outputs, inputs, counts, torch.get_num_threads(), lanes)
    return result


def _suits_core(rows: Tensor, counts: Sequence[int], weight: Tensor) -> bool:
    """torch is as fast only where there are many rows, and it can multiply them without widening the weights."""
    if not (rows.is_cpu and weight.is_cpu and rows.dtype in NATIVE_TYPES and weight.dtype in NATIVE_TYPES):
        return False
    widens = arithmetic(rows).itemsize > weight.itemsize
    return is_dense(weight.mT) and (widens or rows.shape[0] <= _FEW_ROWS * (len(counts) - counts.count(0)))


def _torch_products(rows: Tensor, counts: Sequence[int], weight: Tensor) -> Tensor:
    result, cast = rows.new_empty(len(rows), weight.shape[2]), None
    parts = zip(rows.split_with_sizes(counts), result.split_with_sizes(counts), strict=True)
    for expert, (source, target) in enumerate(parts):
        if len(source):
            matrix = weight[expert]
            if matrix.dtype != rows.dtype:  # One buffer for all, which stays in cache.
                matrix = cast = matrix.to(rows.dtype) if cast is None else cast.copy_(matrix)
            torch.mm(source, matrix, out=target)
    return result
