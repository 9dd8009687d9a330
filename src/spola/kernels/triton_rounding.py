"""Casts that round as torch's do. They use integer operations, since the interpreter's own casts round otherwise."""

import triton
import triton.language as tl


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
