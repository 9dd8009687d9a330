"""What an exchange must give, worked out by one rank alone from every rank's input."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

import spola
from tests.exchange.devices import ON_GPU, OnGpu

WAYS = [("shared", "native"), ("shared", "torch"), ("collective", "native"), ("collective", "torch")]
WAYS = [("collective", "triton"), *(WAYS[-1:] if ON_GPU else WAYS)]
ON_HOSTS = ("auto", "native")
"""conftest.py puts the ranks of this way on several hosts."""
WAYS += [] if ON_GPU else [ON_HOSTS]


@dataclass
class Batch:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def make(experts, way, group=None, **options):
    exchange = spola.Exchange(experts, group, transport=way[0], kernels=way[1], **options)
    return OnGpu(exchange) if ON_GPU else exchange


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batches(tokens, hidden, slots, experts, dtype=torch.float32, weight_dtype=torch.float32, seed=0, empty_slots=True):
    """Every rank's input. Rank r has `tokens[r % len(tokens)]` tokens."""
    random = torch.Generator().manual_seed(seed)
    made = []
    for rank in range(place()[1]):
        count = tokens[rank % len(tokens)]
        x = torch.randn(count, hidden, generator=random, dtype=torch.float64).to(dtype)
        ids = torch.randint(-1 if empty_slots else 0, experts, (count, slots), generator=random)
        made.append(Batch(x, ids, torch.rand(count, slots, generator=random, dtype=torch.float64).to(weight_dtype)))
    return made


def held(experts, rank):
    chunks = torch.arange(experts).chunk(place()[1])
    return chunks[rank].tolist() if rank < len(chunks) else []


def arrivals(everyone, experts):
    """(expert, source, token, slot) of each row for these experts, in order."""
    return sorted(
        (expert, source, token, slot)
        for source, batch in enumerate(everyone)
        for token, ids in enumerate(batch.ids.tolist())
        for slot, expert in enumerate(ids)
        if expert in experts
    )


def expert(rows, ids):
    """A stand-in for experts that gives each its own function, with the same bits wherever a row is computed."""
    return rows * (1 + ids[..., None] / 8).to(rows.dtype)


def apply_experts(exchange, routed):
    ids = torch.tensor(exchange.local_experts, dtype=torch.int64).repeat_interleave(routed.counts)
    return expert(routed.dequantize(), ids)


def layer(batch, weighted=True):
    """The whole layer for one rank's tokens, with no exchange."""
    wide = torch.float64 if batch.x.dtype == torch.float64 else torch.float32
    total = torch.zeros(batch.x.shape, dtype=wide)
    for slot in range(batch.ids.shape[1]):
        term = expert(batch.x, batch.ids[:, slot]).to(wide)
        if weighted:
            term = term * batch.weights[:, slot, None].to(wide)
        total = total + torch.where(batch.ids[:, slot, None] >= 0, term, 0)
    return total.to(batch.x.dtype)


def same_bits(a, b):
    """Any NaN counts as any other."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    a, b = a.double(), b.double()
    return bool((((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())).all())
