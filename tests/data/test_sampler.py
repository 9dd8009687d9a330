import itertools
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings, strategies as st
from torch.utils.data import DataLoader

from spola.data import DistributedBatchSampler


def stream(num_samples, length, seed=0, start=0):
    return DistributedBatchSampler(num_samples, length, seed=seed).global_ids(start)


@pytest.mark.parametrize(
    ("num_samples", "seed", "start", "ids"),
    [
        (5, 0, 0, [4, 0, 2, 1, 3, 2, 3, 0, 4, 1]),
        (20, 0, 0, [1, 9, 13, 0, 15, 19]),
        (21, 0, 0, [18, 4, 2, 15, 8, 16]),
        (100, 0, 0, [41, 18, 57, 16, 78, 4, 59, 56]),
        (100, 1, 0, [58, 35, 24, 45, 95, 82, 80, 8]),
        (100, -7, 96, [27, 40, 47, 21, 77, 15, 30, 70]),
        (10**10, 5, 10**12, [1920544516, 7422445755, 6942271624]),
        (2**63 - 1, 0, 0, [3889269130665978614, 1331009539003417427]),
    ],
)
def test_the_permutation_is_the_one_that_checkpoints_depend_on(num_samples, seed, start, ids):
    """Never change these numbers: every run that resumed would silently repeat and skip samples."""
    assert stream(num_samples, len(ids), seed, start) == ids


@settings(max_examples=60, deadline=None, database=None)
@given(st.integers(1, 70), st.integers(1, 30), st.integers(1, 5), st.integers(0, 220), st.integers(0, 3), st.booleans())
def test_ranks_split_one_stream_from_any_position(num_samples, batch, ranks, consumed, epochs, shuffle):
    whole = stream(num_samples, 3 * num_samples, seed=3) if shuffle else list(range(num_samples)) * 3
    assert all(sorted(epoch) == list(range(num_samples)) for epoch in np.reshape(whole, (3, -1)))
    left = whole[consumed : epochs * num_samples]
    batches = [torch.tensor(left[i : i + batch]) for i in range(0, len(left), batch)]
    for rank in range(ranks):
        sampler = DistributedBatchSampler(
            num_samples,
            batch,
            rank=rank,
            world_size=ranks,
            seed=3,
            shuffle=shuffle,
            consumed_samples=consumed,
            epochs=epochs,
        )
        assert list(sampler) == list(sampler) == [ids.tensor_split(ranks)[rank].tolist() for ids in batches]
        assert len(sampler) == len(batches)


@pytest.mark.parametrize("num_samples", [2, 3, 4, 5, 21])
def test_no_epoch_repeats_an_order_while_another_is_left(num_samples):
    epochs = min(math.factorial(num_samples), 500)
    orders = np.reshape(stream(num_samples, epochs * num_samples), (epochs, -1))
    assert len(np.unique(orders, axis=0)) == epochs


def test_neighbouring_seeds_share_no_epoch():
    orders = np.reshape([stream(30, 300, seed) for seed in range(10)], (100, 30))
    assert len(np.unique(orders, axis=0)) == 100


@pytest.mark.parametrize("num_samples", [7, 21, 32, 33])
def test_every_pair_of_samples_is_as_likely_to_open_an_epoch(num_samples):
    pairs = num_samples * (num_samples - 1)
    orders = np.reshape(stream(num_samples, 4 * pairs * num_samples), (-1, num_samples))
    counts = Counter(map(tuple, orders[:, :2]))
    chi_square = sum((counts[pair] - 4) ** 2 / 4 for pair in itertools.permutations(range(num_samples), 2))
    assert abs(chi_square - pairs) < 4 * math.sqrt(2 * pairs)


def test_starting_far_into_a_huge_set_takes_little_memory():
    tracemalloc.start()
    ids = next(iter(DistributedBatchSampler(10**10, 64, consumed_samples=10**12)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(ids)) == 64
    assert 10**9 < max(ids) < 10**10
    assert peak < 2**20


def test_a_prefetching_loader_does_not_move_the_position():
    sampler = DistributedBatchSampler(50, 8, consumed_samples=44)
    loader = DataLoader(range(50), batch_sampler=sampler, num_workers=2, prefetch_factor=4)
    for _ in range(2):
        assert torch.cat(list(itertools.islice(loader, 3))).tolist() == stream(50, 24, start=44)


@pytest.mark.ranks(3)
def test_rank_and_world_size_come_from_the_process_group():
    assert next(iter(DistributedBatchSampler(9, 2, shuffle=False))) == [[0], [1], []][dist.get_rank()]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"num_samples": 0}, "num_samples is 0"),
        ({"global_batch": 2.5}, "global_batch is 2.5"),
        ({"rank": 2, "world_size": 2}, "rank is 2, but must be an integer from 0 to 1"),
        ({"world_size": 2}, "Pass rank too"),
        ({"consumed_samples": -1}, "consumed_samples is -1"),
        ({"epochs": -1}, "epochs is -1"),
        ({"seed": "1"}, "seed is '1'"),
    ],
)
def test_a_bad_argument_is_named(wrong, message):
    with pytest.raises(ValueError, match=message):
        DistributedBatchSampler(**{"num_samples": 10, "global_batch": 2} | wrong)
