"""Large CPU results in reused memory.

Fresh memory costs a page fault for each page, which takes several times as long as filling it.
"""

import contextlib
import functools
import math
import mmap
import os
import weakref
from collections.abc import Sequence

import torch

_SMALL = 128 << 10  # Below this, malloc reuses memory by itself.
_LIMIT = int(os.environ.get("SPOLA_POOL_MIB", 2048)) << 20

# Oldest first. A tensor can die on any thread, even in the middle of `_take`, so every change is one dict operation.
_idle: dict[mmap.mmap, int] = {}


@functools.cache
def _like(dtype: torch.dtype) -> torch.Tensor:
    """`new_empty` on this takes half the time of `torch.empty` with keywords."""
    return _real(torch.empty(0, dtype=dtype, device="cpu"))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is not torch.Tensor:
        raise ValueError(
            f"torch made a {type(tensor).__name__} where Spola needs memory for a result. Make the call outside of "
            "FakeTensorMode and the like."
        )
    return tensor


def _take(nbytes: int) -> mmap.mmap:
    fitting = [(size, block) for block, size in reversed(_idle.copy().items()) if nbytes <= size <= 2 * nbytes]
    for _, block in sorted(fitting, key=lambda pair: pair[0]):
        if _idle.pop(block, None):
            return block
    # With room to spare, since the next result is seldom just as large. Pages that nobody touches cost nothing.
    block = mmap.mmap(-1, nbytes + nbytes // 8, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    if len(block) > _LIMIT:
        return
    _idle[block] = len(block)
    idle = _idle.copy()
    excess = sum(idle.values()) - _LIMIT
    for oldest, size in idle.items():
        if excess <= 0:
            break
        _idle.pop(oldest, None)
        excess -= size


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty` on the CPU. The memory is used again once the tensor and all its views are gone."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _SMALL:  # torch parses loose sizes sooner than a tuple.
        return _real(_like(dtype).new_empty(*shape) if shape else _like(dtype).new_empty(()))
    block = _take(nbytes)
    lease = memoryview(block)[:nbytes]
    weakref.finalize(lease, _give_back, block).atexit = False
    # Through `set_`, because autograd forbids changing a function's result in place if it is a view.
    storage = torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()
    return _real(_like(dtype).new_empty(0)).set_(storage).resize_(shape)


def release_memory() -> int:
    """Gives the memory of results that are gone back to the system, and returns the number of bytes.

    Spola keeps up to `SPOLA_POOL_MIB` (default 2048) of it for later results.

    Example:
        freed = spola.release_memory()
    """
    return sum(_idle.pop(block, 0) for block in _idle.copy())
