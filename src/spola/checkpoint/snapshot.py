"""A copy of the tensors to save, so that training can go on while they are written."""

import ctypes
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

_MADV_WIPEONFORK, _MADV_POPULATE_WRITE = 18, 23  # Linux's numbers; Python has no names for them.
_POPULATED_AT_ONCE = 2 << 20  # Other threads cannot map or unmap memory meanwhile.


def _allocate(nbytes: int, pinned: bool) -> torch.Tensor:
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    # After a DataLoader's fork the next snapshot would copy every page first, unless the child gets none of them.
    for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
        with suppress(OSError):  # Only advice: the kernel may not know it.
            memory.madvise(advice)
    result = torch.frombuffer(lease := memoryview(memory), dtype=torch.uint8)
    if pinned:  # torch's own pinned memory comes in powers of two.
        runtime: Any = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(result.data_ptr(), nbytes, 0))
        weakref.finalize(lease, _unpin, runtime, result.data_ptr(), os.getpid(), memory).atexit = False
    return result


def _unpin(runtime: Any, address: int, owner: int, _memory: mmap.mmap) -> None:
    if os.getpid() == owner:
        runtime.cudaHostUnregister(address)


def _populate(memory: torch.Tensor) -> None:
    """Has the kernel provide the pages. It writes nothing to them, so a snapshot may be taken meanwhile."""
    advise = ctypes.CDLL(None).madvise
    for start in range(0, len(memory), _POPULATED_AT_ONCE):
        length = min(_POPULATED_AT_ONCE, len(memory) - start)
        advise(ctypes.c_void_p(memory.data_ptr() + start), ctypes.c_size_t(length), _MADV_POPULATE_WRITE)


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Small tensors on the CPU, with one wait for each GPU, and not one for each tensor."""
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()
    return copies


class Snapshot:
    """Keeps its memory from one save to the next: touching fresh pages costs several times the copy itself."""

    def __init__(self) -> None:
        self._forms: list[tuple[torch.Size, torch.dtype]] = []
        self._copies: list[torch.Tensor] = []

    def reserve(self, tensors: Sequence[torch.Tensor]) -> None:
        """Makes room for tensors like these, and has a thread pay for its pages."""
        if (memory := self._make_room(tensors)) is not None and not any(tensor.is_cuda for tensor in tensors):
            threading.Thread(target=_populate, args=(memory,), name="spola-snapshot", daemon=True).start()

    def take(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Contiguous copies on the CPU, valid until the next call. Those from a GPU are only started."""
        self._make_room(tensors)
        for copy, tensor in zip(self._copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=tensor.is_cuda)
        return self._copies

    def _make_room(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Gives the memory if it is new."""
        forms = [(tensor.shape, tensor.dtype) for tensor in tensors]
        if forms == self._forms:
            return None
        self._forms, self._copies = [], []
        starts = list(itertools.accumulate((-(-tensor.nbytes // 64) * 64 for tensor in tensors), initial=0))
        memory = _allocate(starts[-1], pinned=any(tensor.is_cuda for tensor in tensors))
        self._copies = [
            memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=False)
        ]
        self._forms = forms
        return memory
