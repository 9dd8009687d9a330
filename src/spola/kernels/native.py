"""What the core's training kernels share: which instructions they use, and how a tensor reaches them."""

import functools
import os

import torch
from torch import Tensor

from spola import _core
from spola.memory.tensors import TYPES, dense, memory_problem

NATIVE_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_ONLY_IN_TORCH = ("amx_bf16", "avx512_fp16", "amx_fp16")
_SWITCH = "SPOLA_CPU_PRODUCTS"


def is_native(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype in NATIVE_TYPES for tensor in tensors)


@functools.cache
def has_instructions(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies that type as it is. If not, float32 is several times faster."""
    return dtype not in _INSTRUCTIONS or any(map(torch.cpu.get_capabilities().get, _INSTRUCTIONS[dtype]))


def unit_for(dtype: torch.dtype) -> str:
    """The core's widest instructions for products in `dtype`. All but avx512_bf16 multiply in float32."""
    return _choose(dtype, os.environ.get(_SWITCH))[0]


def prefers_torch(dtype: torch.dtype) -> bool:
    """Whether torch's products are the faster, as with AMX, or ours have not been timed against them, as on Arm."""
    return _choose(dtype, os.environ.get(_SWITCH))[1]


@functools.cache
def _choose(dtype: torch.dtype, asked: str | None) -> tuple[str, bool]:
    units, capabilities = _core.units(), torch.cpu.get_capabilities()
    if asked and asked not in (*units, "torch"):
        raise ValueError(f"{_SWITCH} is {asked!r}, but on this CPU it must be torch or one of {', '.join(units)}.")
    allowed = units[: units.index(asked) + 1] if asked in units else units
    unit = next(name for name in reversed(allowed) if dtype == torch.bfloat16 or not name.endswith("bf16"))
    has_better = any(capabilities.get(name) for name in _INSTRUCTIONS.get(dtype, ()) if name in _ONLY_IN_TORCH)
    return unit, asked == "torch" if asked else has_better or unit == "baseline"


def stack(tensor: Tensor) -> _core.Stack:
    """A CPU tensor of two to four axes, with any strides. The caller keeps it alive."""
    if problem := memory_problem(tensor):
        raise ValueError(f"A tensor {problem}.")
    return _core.Stack(tensor.data_ptr(), TYPES[tensor.dtype], tensor.shape, tensor.stride())


def readable(tensor: Tensor, *, in_rows: bool = True) -> Tensor:
    """The tensor, or a copy that the core can read: plain, and with the last axis side by side if `in_rows`."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg() and tensor.data_ptr()
    return tensor if is_plain and (not in_rows or tensor.stride(-1) == 1) else dense(tensor)


def address(tensor: Tensor | None) -> int:
    """Of a dense tensor."""
    return 0 if tensor is None else tensor.data_ptr()


def autocast_type(tensor: Tensor) -> torch.dtype:
    """The type that autocast would multiply `tensor` in."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    casts = torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else tensor.dtype
