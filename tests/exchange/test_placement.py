"""Shared experts, placements with replicas, `align`, the figures, and `spola.balance`."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import spola
from tests.exchange.devices import needs_handshakes
from tests.exchange.oracle import WAYS, Batch, apply_experts, arrivals, batches, layer, make, place, same_bits

each_way = pytest.mark.parametrize("way", WAYS, ids="-".join)

PLACEMENTS = {
    "default": None,
    "shared on a rank of their own": [[0, 1, 2], [3, 4], [5, 6]],
    "replicas in any order": [[4, 0, 5], [6, 3, 1, 0], [2, 0, 6, 4]],
    "all on one rank": [[], list(range(7)), []],
}


def with_shared(batch, experts, shared, visits=None):
    ids = torch.arange(experts, experts + shared).repeat(len(batch.x), 1)
    ids = ids if visits is None else ids.where(visits[:, None], -1)
    return Batch(batch.x, torch.cat([batch.ids, ids], 1), torch.cat([batch.weights, torch.ones_like(ids)], 1))


def rows_of(exchange, routed):
    """(expert, source, token, slot) of each row."""
    ids = torch.tensor(exchange.local_experts, dtype=torch.int64).repeat_interleave(routed.counts)
    return [(expert, *origin) for expert, origin in zip(ids.tolist(), routed.origin.tolist(), strict=True)]


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.ranks(3)
@each_way
@pytest.mark.parametrize("name", PLACEMENTS)
def test_any_placement_gives_the_bits_and_gradients_of_a_rank_alone(way, name):
    exchange, rank = make(5, way, shared_experts=2, placement=PLACEMENTS[name]), dist.get_rank()
    expected = PLACEMENTS[name] or [[0, 1, 5, 6], [2, 3, 5, 6], [4, 5, 6]]
    assert exchange.placement == [sorted(ids) for ids in expected]
    everyone = batches([14, 0, 9], 33, 3, 5, torch.float64, torch.float64)
    ours = everyone[rank]
    alone = Batch(ours.x.clone().requires_grad_(), ours.ids, ours.weights.clone().requires_grad_())
    routed = exchange.dispatch(ours.x.requires_grad_(), ours.ids)
    y = exchange.combine(apply_experts(exchange, routed), routed, ours.weights.requires_grad_())
    whole = layer(with_shared(alone, 5, 2))
    assert same_bits(y, whole)
    y.square().sum().backward()
    whole.square().sum().backward()
    assert_close((ours.x.grad, ours.weights.grad), (alone.x.grad, alone.weights.grad))

    rows = from_all(rows_of(exchange, routed))
    assert rows[rank] == sorted(rows[rank])
    assert sorted(row for part in rows for row in part) == arrivals([with_shared(b, 5, 2) for b in everyone], range(7))
    assert all(source == rank for expert, source, _, _ in rows[rank] if expert >= 5 and expert in expected[source])


@pytest.mark.ranks(3)
@each_way
@pytest.mark.parametrize("tokens", [1, 30])
def test_copies_of_an_expert_get_equal_shares(way, tokens):
    exchange = make(2, way, placement=[[0], [0, 1], [0]])
    routed = exchange.dispatch(torch.ones(tokens, 4), torch.zeros(tokens, 1, dtype=torch.int64))
    assert routed.counts[0] == tokens


@pytest.mark.ranks(1, 2)
@each_way
@pytest.mark.parametrize("shape", [(12,), (12, 2)])
def test_a_masked_token_skips_the_shared_experts_and_they_have_the_weight_one(way, shape):
    ours, exchange = batches([12], 16, 2, 4)[dist.get_rank()], make(4, way, shared_experts=1)
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(dist.get_rank())) < 0.5
    kept = mask.view(12, -1)
    routed = exchange.dispatch(ours.x, ours.ids, ours.weights, mask=mask)
    assert routed.weights[routed.origin[:, 2] == 2].tolist() == [1] * int(kept.any(1).sum())
    y = exchange.combine(apply_experts(exchange, routed) * routed.weights[:, None], routed)
    assert same_bits(y, layer(with_shared(Batch(ours.x, ours.ids.where(kept, -1), ours.weights), 4, 1, kept.any(1))))
    with pytest.raises(ValueError, match="holds 4 on rank 0, but there are 4 experts"):
        exchange.dispatch(ours.x, torch.full_like(ours.ids, 4))


@pytest.mark.ranks(1, 2, 3)
@each_way
@pytest.mark.parametrize("align", [2, 16])
def test_align_pads_each_expert_with_zeros_that_combine_and_backward_skip(way, align):
    ours, exchange = batches([11, 0, 6], 40, 2, 3)[place()[0]], make(4, way)  # Nobody asks for expert 3.
    plain = exchange.dispatch(ours.x, ours.ids, ours.weights)
    padded = exchange.dispatch(ours.x, ours.ids, ours.weights, align=align)
    assert padded.counts.tolist() == [-(-count // align) * align for count in plain.counts.tolist()]
    places = [torch.arange(whole) < count for whole, count in zip(padded.counts, plain.counts, strict=True)]
    real = torch.cat([torch.ones(0, dtype=torch.bool), *places])
    for name, filler in (("rows", 0), ("weights", 0), ("origin", -1)):
        assert torch.equal(getattr(padded, name)[real], getattr(plain, name))
        assert (getattr(padded, name)[~real] == filler).all()

    alone = Batch(ours.x.clone().requires_grad_(), ours.ids, ours.weights.clone().requires_grad_())
    routed = exchange.dispatch(ours.x.requires_grad_(), ours.ids, align=align)
    results = apply_experts(exchange, routed) + torch.where(real, 0, torch.nan)[:, None]
    results.retain_grad()
    y = exchange.combine(results, routed, ours.weights.requires_grad_())
    assert same_bits(y, layer(alone))
    y.square().sum().backward()
    layer(alone).square().sum().backward()
    assert_close((ours.x.grad, ours.weights.grad), (alone.x.grad, alone.weights.grad))
    assert not results.grad[~real].any()


@pytest.mark.ranks(2)
@each_way
def test_align_with_more_experts_than_a_meeting_has_counts_for(way):
    ours, exchange = batches([20], 4, 2, 1000)[dist.get_rank()], make(1000, way)
    routed = exchange.dispatch(ours.x, ours.ids, align=4)
    assert len(routed.rows) == routed.counts.sum() > 40
    assert same_bits(exchange.combine(apply_experts(exchange, routed), routed, ours.weights), layer(ours))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ([[[0, 4], [1, 3]]] * 2, "leaves out expert 2;"),
        ([[[0, 1], [2, 3]]] * 2, "leaves out expert 4;.*Shared experts have the ids from 4 on"),
        ([[[0, 1, 2], [3, 4, 5]]] * 2, "gives rank 1 expert 5, but the ids are 0 to 4"),
        ([[[0, 1, 1], [2, 3, 4]]] * 2, "gives rank 0 expert 1 twice"),
        ([[[0, 1, 2, 3, 4]]] * 2, "has 1 lists.*2 ranks"),
        ([[0, 1]] * 2, r"placement is \[0, 1\]"),
        ([[[0, 1], [2, 3, 4]], [[0, 1], [2, 4]]], r"gives rank 1: \[2, 3, 4\] on rank 0, \[2, 4\] on rank 1"),
        ([[[0, 1], [2, 3, 4]], None], r"gives rank 0: \[0, 1\] on rank 0, none on rank 1"),
    ],
)
def test_a_bad_placement_is_refused_by_name_on_every_rank(placements, message):
    with pytest.raises(ValueError, match=message):
        spola.Exchange(4, shared_experts=1, placement=placements[dist.get_rank()])


@needs_handshakes
@pytest.mark.ranks(3)
@each_way
def test_stats_show_the_hot_expert_and_the_slow_rank(way):
    exchange, everyone = make(5, way, shared_experts=1), batches([20], 8, 2, 5)
    ours = everyone[dist.get_rank()]
    exchange.dispatch(ours.x, ours.ids)
    exchange.stats(reset=True)
    routed = exchange.dispatch(ours.x, ours.ids, align=8)
    time.sleep(0.4 if dist.get_rank() == 2 else 0)
    exchange.combine(routed.rows, routed)
    stats = exchange.stats()
    dist.all_reduce(stats.rows)
    assert stats.rows.tolist() == [*(sum(int((b.ids == e).sum()) for b in everyone) for e in range(5)), 60]
    assert stats.waited[dist.get_rank()] == 0
    if dist.get_rank() != 2:
        assert stats.waited.argmax() == 2
        assert stats.waited[2] > 0.2


def rank_loads(loads, placement):
    copies = torch.tensor([expert for ids in placement for expert in ids]).bincount(minlength=len(loads))
    return torch.stack([(torch.as_tensor(loads) / copies)[ids].sum() for ids in placement])


def test_balance_evens_out_zipf_loads():
    loads = 1 / (1 + torch.randperm(64, generator=torch.Generator().manual_seed(0)))
    placement = spola.balance(loads, 8, 8)
    assert [len(ids) for ids in placement] == [9] * 8
    assert rank_loads(loads, placement).max() <= 1.01 * loads.sum() / 8


def test_balance_always_gives_a_valid_placement_within_its_places():
    draw = random.Random(0)
    for _ in range(400):
        experts, ranks, spare = draw.randint(1, 20), draw.randint(1, 9), draw.choice([0, 1, 5, 30, 1000])
        loads = [draw.choice([0, 1, 1, draw.random(), 100 * draw.random()]) for _ in range(experts)]
        placement = spola.balance(loads, ranks, spare)
        assert len(placement) == ranks
        assert set().union(*placement) == set(range(experts))
        assert all(ids == sorted(set(ids)) and len(ids) <= -(-(experts + spare) // ranks) for ids in placement)
        assert sum(map(len, placement)) <= experts + spare


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, -2], 2, 0), "expert 1 is -2"),
        (([float("nan")], 2, 0), "expert 0 is nan"),
        (([], 2, 0), r"shape \[0\]"),
        (([1], 0, 0), "ranks is 0"),
        (([1], 1, 0.5), "spare is 0.5"),
    ],
)
def test_balance_names_a_bad_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        spola.balance(*arguments)
