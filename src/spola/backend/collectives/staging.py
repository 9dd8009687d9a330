"""Gives the core contiguous bytes for tensors of any layout, however they overlap."""

from bisect import bisect_left, bisect_right

import torch
from torch import Tensor

from spola.memory import pool
from spola.memory.tensors import Span, alias, check_memory, hold, is_dense, overwrite, span


class Ranges:
    """A set of addresses. Each range goes from `start` up to `end`, which is not in it."""

    def __init__(self) -> None:
        self._bounds: list[int] = []  # Ascending; starts and ends alternate.

    def add(self, start: int, end: int) -> None:
        if start >= end:
            return
        first, last = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        # At an odd position a bound falls within a range, which then swallows it.
        self._bounds[first:last] = [bound for bound, position in ((start, first), (end, last)) if position % 2 == 0]

    def overlaps(self, start: int, end: int) -> bool:
        if start >= end:
            return False
        position = bisect_right(self._bounds, start)
        return position % 2 == 1 or (position < len(self._bounds) and self._bounds[position] < end)


def check_usable(tensor: Tensor, written: bool) -> None:
    if not tensor.is_cpu:
        raise ValueError(
            f"the spola backend takes CPU tensors, but got one on {tensor.device}. torch cannot pair it with NCCL in "
            "one group, so make a second: dist.new_group(backend='nccl')"
        )
    if tensor.layout != torch.strided and not tensor.is_nested:
        raise ValueError(f"only all_reduce takes a sparse tensor, in COO form, but this call got a {tensor.layout} one")
    if hasattr(tensor, "to_local"):
        raise ValueError("a collective takes plain tensors, but got a DTensor; pass its to_local()")
    check_memory(tensor, written)


class Staging:
    """The tensors of one call. It keeps them alive, and has copies stand in for those that the core cannot use.

    That is a tensor which is not dense, or which overlaps an earlier one while either is written. All copies are read
    before the call and written after it, so the results are as if the tensors lay apart.
    """

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._held: list[object] = []
        self._read, self._written = Ranges(), Ranges()
        self._before: list[tuple[Tensor, Tensor]] = []
        self._after: list[tuple[Tensor, Tensor]] = []

    def __call__(
        self, tensor: Tensor, *, read: bool = False, write: bool = False, in_place: Span | None = None, offset: int = 0
    ) -> Span:
        """The bytes that the call is to use for `tensor`.

        `in_place` is an output that the core can write over this input, if it lies exactly `offset` bytes into it.
        """
        self.keep(tensor)
        if tensor.is_cpu and tensor.layout == torch.strided and is_dense(tensor):
            start, nbytes = span(tensor)
            end = start + nbytes
            if in_place is not None and in_place[0] == start + offset:
                clashes = self._written.overlaps(start, in_place[0]) or self._written.overlaps(sum(in_place), end)
            else:
                clashes = self._written.overlaps(start, end) or (write and self._read.overlaps(start, end))
            (self._written if write else self._read).add(start, end)
            if not clashes:
                return start, nbytes
        else:
            check_usable(tensor, write)
        original, copy = alias(tensor), pool.empty(tensor.shape, tensor.dtype)
        if read:
            self._before.append((copy, original))
        if write:
            self._after.append((original, copy))
        return span(copy)

    def keep(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)

    def hold(self) -> None:
        """For a call that goes on after it has returned: the tensors' memory stays in place until `release`."""
        self._held = hold(*self._tensors)

    def release(self) -> None:
        self._held.clear()

    def fill(self) -> None:
        for target, source in self._before:
            overwrite(target, source)

    def deliver(self) -> None:
        for target, source in self._after:
            overwrite(target, source)
