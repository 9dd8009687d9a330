"""One suite over every transport and kernel set, compared bit for bit with a rank that works alone."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist

import spola
from tests.exchange.oracle import WAYS, Batch, apply_experts, arrivals, batches, held, layer, make, place, same_bits

pytestmark = pytest.mark.parametrize("way", WAYS, ids="-".join)
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def check_round_trip(exchange, everyone):
    ours = everyone[place()[0]]
    routed = exchange.dispatch(ours.x, ours.ids)
    experts = held(exchange.num_experts, place()[0])
    expected = arrivals(everyone, set(experts))
    assert exchange.local_experts == experts
    assert routed.origin.tolist() == [list(row[1:]) for row in expected]
    assert routed.counts.tolist() == [sum(row[0] == e for row in expected) for e in experts]
    assert routed.origin.dtype == routed.counts.dtype == torch.int64
    rows = [everyone[source].x[token] for _, source, token, _ in expected]
    assert same_bits(routed.rows, torch.stack(rows) if rows else ours.x[:0])
    results = apply_experts(exchange, routed)
    assert same_bits(exchange.combine(results, routed, ours.weights), layer(ours))
    assert same_bits(exchange.combine(results, routed), layer(ours, weighted=False))


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.ranks(2, backend="spola")
def test_round_trip_has_the_bits_of_the_reference(way):
    exchange = make(7, way)
    for seed, (dtype, weight_dtype) in enumerate(zip(FLOATS * 2, FLOATS + FLOATS[::-1], strict=True)):
        check_round_trip(exchange, batches([13, 5, 0, 9], 131, 3, 7, dtype, weight_dtype, seed))
    assert (exchange.transport, exchange.kernels) == (way[0].replace("auto", "hosts"), way[1])


def test_wide_rows_in_the_tiles_that_a_gpu_gets(way, monkeypatch):
    if way[1] == "triton":
        monkeypatch.setattr("spola.kernels.triton_launch.COARSE", False)
    exchange, (ours,) = make(3, way), batches([3], 2100, 2, 3, torch.bfloat16)
    check_round_trip(exchange, [ours])
    check_round_trip(exchange, batches([70], 5, 2, 3))
    for quant in ("int8", "fp8"):
        routed = exchange.dispatch(ours.x, ours.ids, quant=quant, align=2)
        expected = spola.Exchange(3).dispatch(ours.x, ours.ids, quant=quant, align=2)
        assert same_bits(routed.rows, expected.rows)
        assert same_bits(routed.scales, expected.scales)


def test_without_a_process_group_it_is_a_group_of_one(way):
    check_round_trip(make(4, way), batches([9], 20, 2, 4))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize(
    ("tokens", "hidden", "slots", "experts"),
    [
        pytest.param([0], 8, 2, 4, id="no tokens anywhere"),
        pytest.param([3], 8, 0, 4, id="no slots"),
        pytest.param([3], 0, 2, 4, id="no columns"),
        pytest.param([1], 1, 1, 1, id="ranks without experts"),
        pytest.param([6], 33, 40, 64, id="top-40"),
        pytest.param([900, 200], 1000, 4, 6, id="more than the buffers hold"),
        pytest.param([3, 2], 300_001, 2, 3, id="a row wider than the buffers"),
        pytest.param([20_000], 2, 3, 5, id="more slots than the buffers hold"),
    ],
)
@pytest.mark.long
def test_extreme_shapes(way, tokens, hidden, slots, experts):
    check_round_trip(make(experts, way), batches(tokens, hidden, slots, experts))


@pytest.mark.ranks(3)
def test_every_slot_may_go_to_one_expert(way):
    everyone = [Batch(b.x, torch.full_like(b.ids, 3), b.weights) for b in batches([400], 512, 4, 6)]
    check_round_trip(make(6, way), everyone)


@pytest.mark.ranks(2)
def test_ranks_may_differ_in_their_number_of_slots(way):
    check_round_trip(make(6, way), [batches([9], 16, 2, 6)[0], batches([7], 16, 5, 6)[1]])


@pytest.mark.ranks(1, 2)
def test_inputs_need_not_be_contiguous_or_int64(way):
    def strided(tensor):
        return tensor.T.repeat_interleave(2, dim=1)[:, ::2].T

    ours, exchange = batches([11], 24, 3, 5)[dist.get_rank()], make(5, way)
    routed = exchange.dispatch(strided(ours.x), strided(ours.ids.int()))
    y = exchange.combine(strided(apply_experts(exchange, routed)), routed, strided(ours.weights))
    assert same_bits(y, layer(ours))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shape", [(12,), (12, 3)])
def test_masked_slots_are_empty_whatever_they_hold(way, shape):
    ours, exchange = batches([12], 16, 3, 4)[dist.get_rank()], make(4, way)
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(dist.get_rank())) < 0.6
    kept = mask.view(12, -1)
    routed = exchange.dispatch(ours.x, ours.ids.where(kept, 99), mask=mask)
    y = exchange.combine(apply_experts(exchange, routed), routed, ours.weights.where(kept, torch.nan))
    assert same_bits(y, layer(Batch(ours.x, ours.ids.where(kept, -1), ours.weights)))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("weight_dtype", FLOATS, ids=str)
def test_weights_given_to_dispatch_travel_with_their_rows(way, weight_dtype):
    everyone = batches([8, 0, 5], 16, 3, 5, weight_dtype=weight_dtype)
    ours = everyone[dist.get_rank()]
    routed = make(5, way).dispatch(ours.x, ours.ids, ours.weights)
    expected = [everyone[source].weights[token, slot].item() for source, token, slot in routed.origin.tolist()]
    assert routed.weights.dtype == weight_dtype
    assert routed.weights.tolist() == expected != []


@pytest.mark.ranks(1, 2)
def test_combine_may_change_width_and_type(way):
    ours, exchange = batches([9], 40, 2, 4)[dist.get_rank()], make(4, way)
    routed = exchange.dispatch(ours.x, ours.ids)
    routed = dataclasses.replace(routed, rows=routed.rows[:, :7].double())
    y = exchange.combine(apply_experts(exchange, routed), routed, ours.weights)
    assert same_bits(y, layer(Batch(ours.x[:, :7].double(), ours.ids, ours.weights)))


@pytest.mark.ranks(1, 2)
def test_routed_owns_its_memory_and_many_combine_in_any_order(way):
    exchange = make(4, way)
    inputs = [batches([tokens], 256, 2, 4, seed=tokens)[dist.get_rank()] for tokens in (300, 4, 310, 305)]
    expected = [layer(batch) for batch in inputs]
    routed = [exchange.dispatch(batch.x, batch.ids) for batch in inputs]
    for batch in inputs:
        batch.x.zero_()
        batch.ids.zero_()
    results = {
        i: exchange.combine(apply_experts(exchange, routed[i]), routed[i], inputs[i].weights) for i in (2, 0, 3, 1)
    }
    assert all(same_bits(results[i], expected[i]) for i in range(4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        routed[0].counts = None


@pytest.mark.ranks(1, 2)
def test_nan_and_infinity_stay_in_their_own_tokens(way):
    everyone = batches([9], 150, 3, 4, torch.bfloat16)
    for batch in everyone:
        batch.x[2, 5], batch.x[4, 140], batch.x[7] = torch.nan, torch.inf, -torch.inf
    check_round_trip(make(4, way), everyone)


@pytest.mark.ranks(2)
def test_one_ranks_tensors_may_be_plain_while_anothers_are_not(way):
    exchange, everyone = make(4, way), batches([9], 16, 2, 4)
    check_round_trip(exchange, everyone)
    odd = everyone[1]
    everyone[1] = Batch(odd.x.T.contiguous().T, odd.ids, odd.weights.T.contiguous().T)
    check_round_trip(exchange, everyone)


@pytest.mark.ranks(2)
def test_a_deep_copy_works_beside_the_original(way):
    exchange = make(4, way)
    check_round_trip(exchange, batches([9], 16, 2, 4))
    check_round_trip(copy.deepcopy(exchange), batches([5], 16, 2, 4))
    check_round_trip(exchange, batches([7], 16, 2, 4))


@pytest.mark.ranks(4)
def test_subgroups_exchange_apart(way):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    ours, exchange = batches([10], 16, 2, 4)[dist.get_rank()], make(4, way, group)
    routed = exchange.dispatch(ours.x, ours.ids)
    assert exchange.local_experts == [[0, 1], [2, 3]][dist.get_rank() // 2]
    assert set(routed.origin[:, 0].tolist()) == {0, 1}
    assert same_bits(exchange.combine(apply_experts(exchange, routed), routed, ours.weights), layer(ours))
    dist.destroy_process_group(group)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_value_rounds_as_in_torch(way, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256).repeat(4, 1)
    weights = torch.tensor([1.0, 1.5, 0.3337, 2.0**-9]).repeat_interleave(256)[:, None]
    exchange = make(1, way)
    routed = exchange.dispatch(x, torch.zeros(1024, 1, dtype=torch.int64))
    y, expected = exchange.combine(routed.rows, routed, weights), (0 + x.float() * weights).to(dtype)
    assert torch.equal(y.isnan(), expected.isnan())
    assert same_bits(y[~y.isnan()], expected[~y.isnan()])
