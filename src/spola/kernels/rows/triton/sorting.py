"""Routing: a stable counting sort with no atomics. Each program counts a chunk of the keys, and later places it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spola.kernels import triton_launch
from spola.kernels.rows import Sorted, reference
from spola.kernels.triton_launch import cover, launch, power_of_two

_CHUNK = 128
_MOST_BINS = 4096  # Every key is compared with every bin, so beyond this a comparison sort is faster.


@triton.jit(do_not_specialize=["count", "chunks"])
def _count(
    tallies: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    chunks: tl.tensor,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    at = chunk * CHUNK + tl.arange(0, CHUNK)
    wide = tl.load(keys + at, at < count, -1)
    key = tl.where((wide < -1) | (wide > BINS), BINS, wide).to(tl.int32)
    for first in range(0, BINS + 1, STEP):
        bins = first + tl.arange(0, STEP)
        tally = tl.sum((key[None, :] == bins[:, None]).to(tl.int32), 1)
        tl.store(tallies + bins.to(tl.int64) * chunks + chunk, tally, bins <= BINS)


@triton.jit(do_not_specialize=["count", "chunks", "size", "align", "room"])
def _place(
    places: tl.tensor,
    sources: tl.tensor,
    counts: tl.tensor,
    keys: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    chunks: tl.tensor,
    size: tl.tensor,
    align: tl.tensor,
    room: tl.tensor,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """`ends[bin, chunk]` is the number of the bin's keys up to the chunk's end."""
    chunk = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, CHUNK)
    at = chunk * CHUNK + lane
    wide = tl.load(keys + at, at < count, -1)
    filled = (wide >= 0) & (wide < BINS)
    key = tl.where(filled, wide, -1).to(tl.int32)
    from_here_on = tl.sum(((key[None, :] == key[:, None]) & (lane[None, :] >= lane[:, None])).to(tl.int32), 1)
    within = tl.load(ends + wide * chunks + chunk, filled, 0) - from_here_on
    place = within
    for first in range(0, BINS + 1, STEP):
        bins = first + tl.arange(0, STEP)
        total = tl.load(ends + (bins.to(tl.int64) + 1) * chunks - 1, bins <= BINS, 0)
        tl.store(counts + bins, total, (bins <= BINS) & (chunk == 0))
        span = tl.where(room > 0, room, (total + align - 1) // align * align)
        place += tl.sum(tl.where(bins[None, :] < key[:, None], span[None, :], 0), 1)
    placed = filled & (place < size) & ((room == 0) | (within < room))
    tl.store(places + at, tl.where(placed, place, -1), at < count)
    tl.store(sources + place, at, placed)


def sort_keys(keys: Tensor, bins: int, size: int, align: int = 1, room: int = 0) -> Sorted:
    if bins > _MOST_BINS:
        return reference.sort_keys(keys, bins, size, align, room)
    keys, count = keys.contiguous(), keys.numel()
    chunk = min(1024, max(64, power_of_two(count // 4))) if triton_launch.COARSE else _CHUNK
    chunks = max(1, cover(count, chunk))
    sizes = {"BINS": bins, "STEP": min(32, power_of_two(bins + 1)), "CHUNK": chunk}
    tallies = keys.new_empty((bins + 1, chunks))
    launch(_count, chunks, tallies, keys, count, chunks, **sizes)
    places, sources, counts = torch.empty_like(keys), keys.new_full((size,), -1), keys.new_empty(bins + 1)
    launch(_place, chunks, places, sources, counts, keys, tallies.cumsum(1), count, chunks, size, align, room, **sizes)
    return Sorted(places, sources, counts)
