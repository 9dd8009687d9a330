import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from spola.data import DistributedBatchSampler, MixtureSampler

SIZES, WEIGHTS = [30, 7, 50, 4, 25], [0.5, 0.1, 0, 0.15, 0.25]


def stream(length, start=0, sizes=SIZES, weights=WEIGHTS, **options):
    return MixtureSampler(sizes, weights, length, **options).global_ids(start)


def test_the_turns_are_the_ones_that_checkpoints_depend_on():
    """Never change these numbers: every run that resumed would silently repeat and skip samples."""
    assert stream(8, sizes=[10, 10, 10], weights=[2, 1, 1], shuffle=False) == [20, 0, 10, 1, 21, 2, 11, 3]


def test_each_corpus_keeps_its_share_and_goes_through_its_own_epochs():
    ids, firsts = np.array(stream(2000)), np.cumsum([0, *SIZES])
    owners = np.searchsorted(firsts, ids, "right") - 1
    sampler = MixtureSampler(SIZES, WEIGHTS, 1)
    for number, (size, weight) in enumerate(zip(SIZES, WEIGHTS, strict=True)):
        counts = np.cumsum(owners == number)
        assert np.abs(counts - weight * np.arange(1, 2001)).max() < 3
        assert [sampler.drawn(position)[number] for position in (1, 777, 2000)] == counts[[0, 776, 1999]].tolist()
        own = (ids[owners == number] - firsts[number]).tolist()
        assert own == (DistributedBatchSampler(size, len(own)).global_ids(0) if weight else [])


def test_one_position_addresses_the_mixture_on_any_rank_count():
    assert stream(50, 10**15 + 20) == stream(70, 10**15, weights=[10, 2, 0, 3, 5])[20:]
    shares = [
        next(iter(MixtureSampler(SIZES, WEIGHTS, 11, rank=r, world_size=3, consumed_samples=5))) for r in range(3)
    ]
    assert [sample for share in shares for sample in share] == stream(16)[5:]


def test_a_corpus_goes_on_from_its_start():
    assert stream(9, sizes=[30], weights=[1], starts=[25]) == DistributedBatchSampler(30, 9).global_ids(25)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        MixtureSampler([5, 5], weights, 1)


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.builds(range, st.integers(0, 50), st.integers(0, 60)), max_size=3), st.integers(0, 45))
def test_skipped_positions_are_passed_over_and_batches_stay_full(skip, position):
    whole = DistributedBatchSampler(21, 42).global_ids(0)
    left = [whole[at] for at in range(position, 42) if not any(at in span for span in skip)]
    sampler = DistributedBatchSampler(21, 4, consumed_samples=position, epochs=2, skip=skip)
    assert list(sampler) == [left[at : at + 4] for at in range(0, len(left), 4)]
    assert len(sampler) == -(-len(left) // 4)
    for batch in sampler:
        assert sampler.global_ids(position) == batch
        position = sampler.position_after(position)
        assert whole[position - 1] == batch[-1]
    assert sampler.global_ids(position) == []
