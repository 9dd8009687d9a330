"""Parts of 128 KiB to 2 MiB go through the outboxes in some calls and straight from a peer's memory in others."""

import ctypes
import os

import pytest
import torch
import torch.distributed as dist

from spola.compat.distributed import all_gather_single
from spola.launch import launch

PART = 40_000
CALLS = 40  # Of each kind. One call in 32 tries the way that is not preferred.
_PR_SET_DUMPABLE = 4


def values(call, rank, count):
    return torch.arange(count, dtype=torch.int32) * 7 + 1000 * call + rank


def exchange_many():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for call in range(CALLS):
        out = torch.empty(ranks * PART, dtype=torch.int32)
        all_gather_single(out, values(call, rank, PART))
        assert torch.equal(out, torch.cat([values(call, peer, PART) for peer in range(ranks)]))
    for call in range(2 * CALLS):
        ours = values(call, rank, ranks * PART)
        out = ours if call >= CALLS and rank == 1 else torch.empty_like(ours)  # One rank alone works in place.
        dist.all_to_all_single(out, ours)
        assert torch.equal(
            out, torch.cat([values(call, peer, ranks * PART).chunk(ranks)[rank] for peer in range(ranks)])
        )
    for call in range(CALLS):  # Rank 0's parts are all of one size, and the others' are not.
        sizes = [PART + 5 * rank * peer for peer in range(ranks)]
        dist.all_to_all_single(
            out := torch.empty(sum(sizes)), torch.full((sum(sizes),), 1.0 * call + rank), sizes, sizes
        )
        assert torch.equal(out, (torch.arange(ranks) + 1.0 * call).repeat_interleave(torch.tensor(sizes)))
    return True


@pytest.mark.ranks(2, 3, backend="spola")
def test_either_way_gives_the_same_bytes():
    assert exchange_many()


def test_a_system_that_forbids_such_reads_changes_no_result():
    def refused():
        if dist.get_rank() == 1:
            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)
            if os.geteuid() == 0:  # Root may read anyone, but nobody else may read root.
                os.seteuid(65534)
        return exchange_many()

    assert launch(refused, ranks=2, backend="spola", threads=1)
