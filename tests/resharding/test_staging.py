import pytest
import torch
import torch.distributed as dist

from spola.resharding.runtime.transport import Peers


@pytest.mark.ranks(2)
def test_a_gpus_messages_cross_gloo_through_the_host():
    """CPU tensors stand in for the GPU's. One with gaps shows the staging, since Gloo would refuse it."""
    rank, arrived = dist.get_rank(), torch.zeros(10, dtype=torch.uint8)[::2]
    peers = Peers(dist.group.WORLD, rank, (0, 1), torch.device("cuda"))
    peers.swap([(1 - rank, torch.arange(5, dtype=torch.uint8) + rank)], [(1 - rank, arrived)])
    assert arrived.tolist() == [value + 1 - rank for value in range(5)]
