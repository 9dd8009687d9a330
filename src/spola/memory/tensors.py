"""Tensors as the native core sees them: an element type and contiguous bytes."""

import ctypes

import torch

from spola import _core
from spola.memory import pool
from spola.memory.checks import is_dense, memory_problem

TYPES: dict[torch.dtype, _core.Type] = {getattr(torch, kind.name): kind for kind in _core.Type}
NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

Span = tuple[int, int]
"""An address and a number of bytes."""


def check_memory(tensor: torch.Tensor, written: bool = False) -> None:
    if problem := memory_problem(tensor, written):
        raise ValueError(f"A tensor {problem}.")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor itself if it is dense, and else a dense copy. Raises `ValueError` if it has no values to copy."""
    if is_dense(tensor):
        return tensor
    check_memory(tensor)
    return pool.empty(tensor.shape, tensor.dtype).copy_(tensor.detach())


def span(tensor: torch.Tensor) -> Span:
    return tensor.data_ptr(), tensor.nbytes


def bytes_at(where: Span) -> torch.Tensor:
    """A uint8 tensor over memory that the caller keeps alive."""
    address, nbytes = where
    if nbytes == 0:
        return pool.empty((0,), torch.uint8)
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    """A copy that autograd does not see, like a write by the core, on any thread and into any kind of tensor."""
    with torch.inference_mode():
        target.data.copy_(source)


def describe(tensor: object) -> str:
    """For messages: `float32[4, 8]`."""
    if not isinstance(tensor, torch.Tensor):
        return f"a {type(tensor).__name__}"
    if tensor.is_nested:
        return "a nested tensor"
    return f"{NAMES[tensor.dtype]}{list(tensor.shape)}"
