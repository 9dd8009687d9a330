"""A `capacity` fixes the number of rows. What does not fit is loud."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import spola
from tests.exchange.devices import needs_handshakes
from tests.exchange.oracle import WAYS, Batch, apply_experts, batches, layer, make, place, same_bits

pytestmark = pytest.mark.parametrize("way", WAYS, ids="-".join)
SMOOTHED = spola.Quant("fp8", smooth=torch.linspace(0.5, 2, 5 * 20).view(5, 20))


def round_trip(exchange, x, ids, **options):
    routed = exchange.dispatch(x, ids, **options)
    return exchange.combine(apply_experts(exchange, routed), routed)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize(("quant", "align"), [(None, 1), ("int8", 4), (SMOOTHED, 1)], ids=["plain", "int8", "smoothed"])
def test_the_rows_are_the_usual_ones_and_then_padding(way, quant, align):
    ours, exchange = batches([7, 0, 4], 20, 3, 4)[place()[0]], make(4, way, shared_experts=1)
    usual = exchange.dispatch(ours.x, ours.ids, ours.weights, quant=quant, align=align)
    fixed = exchange.dispatch(ours.x, ours.ids, ours.weights, quant=quant, align=align, capacity=48)
    size = len(usual.rows)
    assert fixed.counts.tolist() == [*usual.counts[:-1].tolist(), usual.counts[-1] + 48 - size]
    for name, filler in [("rows", 0), ("weights", 0), ("origin", -1), *([("scales", 0)] if quant else [])]:
        assert len(getattr(fixed, name)) == 48
        assert same_bits(getattr(fixed, name)[:size], getattr(usual, name))
        assert (getattr(fixed, name)[size:].float() == filler).all()
    assert same_bits(*(exchange.combine(apply_experts(exchange, routed), routed) for routed in (fixed, usual)))
    exchange.check()


@pytest.mark.ranks(1, 2, 3)
def test_results_and_gradients_are_those_of_a_rank_alone(way):
    ours, exchange = batches([7, 2, 4], 20, 3, 4)[place()[0]], make(4, way)  # The third rank has no expert.
    alone = Batch(ours.x.clone().requires_grad_(), ours.ids, ours.weights.clone().requires_grad_())
    routed = exchange.dispatch(ours.x.requires_grad_(), ours.ids, capacity=39)
    assert len(routed.rows) == (39 if exchange.local_experts else 0)
    y = exchange.combine(apply_experts(exchange, routed), routed, ours.weights.requires_grad_())
    assert same_bits(y, layer(alone))
    y.square().sum().backward()
    layer(alone).square().sum().backward()
    assert_close((ours.x.grad, ours.weights.grad), (alone.x.grad, alone.weights.grad))


@pytest.mark.ranks(1, 2)
def test_a_fault_gives_nan_on_every_rank_and_raises_at_the_next_check(way):
    (rank, ranks), exchange, x = place(), make(4, way), torch.ones(6, 8)
    fits, last = torch.full((6, 1), 3), ranks - 1
    for ids, options, message in [
        (fits, {"capacity": 6 * ranks - 1}, f"Rank {last} got up to 1 more rows than its capacity"),
        (fits, {"capacity": 2}, f"Rank {last} got up to {6 * ranks - 2} more rows"),
        (torch.arange(6)[:, None] % 2 + 2, {"capacity": 8, "align": 8}, f"Rank {last} got up to 8 more rows"),
        (fits + (rank == 0), {"capacity": 16}, "holds 4 on rank 0, but there are 4 experts"),
        (fits - 10 * (rank == last), {"capacity": 16}, f"holds -7 on rank {last}"),
    ]:
        assert len(exchange.dispatch(x, ids, **options).rows) == options["capacity"]
        assert round_trip(exchange, x, ids, **options).isnan().all()
        assert same_bits(round_trip(exchange, x, fits, capacity=6 * ranks), x * (1 + 3 / 8))
        with pytest.raises(ValueError, match=message):
            exchange.check()
        exchange.check()


@needs_handshakes
@pytest.mark.ranks(2)
def test_a_bad_capacity_is_refused_on_every_rank(way):
    exchange, x, ids = make(4, way), torch.ones(6, 8), torch.zeros(6, 1, dtype=torch.int64)
    for options, message in [
        ({"capacity": 0}, "rank 1, capacity is 0"),
        ({"capacity": 1.5}, "rank 1, capacity is 1.5"),
        ({"capacity": 12, "align": 8}, r"capacity is 12.*multiple of align \(8\)"),
        ({"capacity": 32}, "capacity=16.*capacity=32"),
        ({}, "Rank 0 called .* but rank 1 called dispatch"),
    ]:
        with pytest.raises(ValueError, match=message):
            exchange.dispatch(x, ids, **(options if dist.get_rank() == 1 else {"capacity": 16}))
