"""What all Triton kernels share: starting on their tensors' GPU or in the interpreter, and rounding as torch does."""

import threading
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
COARSE = INTERPRETED
"""The interpreter's cost is for each program rather than each element, so there a program's part grows with the job."""

_interpreter = threading.Lock()  # It works by patching triton.language, so it runs one kernel at a time.


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **options: Any) -> None:
    if programs == 0:
        return
    if INTERPRETED:
        with _interpreter, np.errstate(all="ignore"):
            kernel[(programs,)](first, *arguments, **options)
        return
    with torch.cuda.device(first.get_device()):
        # Unless told, Triton rounds a product and the sum that follows it only once.
        kernel[(programs,)](first, *arguments, **{"enable_fp_fusion": False, **options})


def cover(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def tile(count: int, width: int, columns: int, elements: int) -> tuple[int, int]:
    """The rows and columns of one program's part of [count, width]: up to `columns` wide, and `elements` in all."""
    if COARSE:
        columns = min(power_of_two(width), max(columns, power_of_two(width // 4)))
        return max(1, min(max(16, power_of_two(count) // 2), (1 << 18) // columns)), columns
    columns = min(power_of_two(width), columns)
    return max(1, min(elements // columns, 128)), columns


@triton.jit
def widen(value: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    if value.dtype == tl.bfloat16:
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(WIDE)


@triton.jit
def narrow(value: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """To nearest, ties to even."""
    if tl.bfloat16 == TYPE:
        bits = value.to(tl.uint32, bitcast=True)
        upper = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = upper.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(TYPE)
    return result
