"""Quantised dispatch, against rounding that is written out here row by row."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import spola
from tests.exchange.oracle import WAYS, Batch, apply_experts, batches, layer, make, place, same_bits

each_way = pytest.mark.parametrize("way", WAYS, ids="-".join)
each_kind = pytest.mark.parametrize("kind", ["int8", "fp8"])


def factors(experts, hidden):
    return torch.rand(experts, hidden, generator=torch.Generator().manual_seed(7)) + 0.5


def rounded(row, quant):
    """One float32 row's steps, its scales, and each element's scale."""
    limit = torch.tensor(127.0 if quant.kind == "int8" else 448.0)
    blocks = [row] if quant.kind == "int8" else row.split(128)
    scales = [torch.tensor(quant.scale) if quant.scale else block.abs().max() / limit for block in blocks]
    each = torch.cat([scale.expand(len(block)) for scale, block in zip(scales, blocks, strict=True)])
    steps = (row / each).clamp(-limit, limit)
    if quant.kind == "int8":
        return steps.round().to(torch.int8), scales[0], each
    return steps.to(torch.float8_e4m3fn), torch.stack(scales), each


def check_rows(exchange, everyone, quant, align=1):
    ours = everyone[place()[0]]
    routed = exchange.dispatch(ours.x, ours.ids, quant=quant, align=align)
    assert routed.origin.equal(exchange.dispatch(ours.x, ours.ids, align=align).origin)
    values = routed.dequantize()
    assert values.dtype == ours.x.dtype
    experts = torch.tensor(exchange.local_experts, dtype=torch.int64).repeat_interleave(routed.counts)
    for row, (source, token, _) in enumerate(routed.origin.tolist()):
        if source < 0:
            assert not any(part[row].float().any() for part in (routed.rows, routed.scales, values))
            continue
        exact = everyone[source].x[token].float() * (1 if quant.smooth is None else quant.smooth[experts[row]])
        steps, scales, each = rounded(exact, quant)
        assert same_bits(routed.rows[row], steps)
        assert same_bits(routed.scales[row], scales)
        assert same_bits(values[row], (steps.to(torch.promote_types(values.dtype, each.dtype)) * each).to(values.dtype))
        if quant.scale is None:
            step = each if quant.kind == "int8" else torch.maximum(exact.abs() / 8, each / 512)
            assert ((steps.float() * each - exact).abs() <= step * 0.5001).all()


@pytest.mark.ranks(1, 2, 3)
@each_way
@each_kind
def test_rows_equal_the_reference_and_come_back_within_half_a_step(way, kind):
    exchange = make(4, way, shared_experts=1)
    options = [{}, {"smooth": factors(5, 300)}, {"scale": 0.004}, {"scale": 0.01, "smooth": factors(5, 300)}]
    for seed, dtype in enumerate([torch.bfloat16, torch.float32, torch.float16, torch.float64]):
        for option in (options[0], options[1 + seed % 3]):
            everyone = batches([5, 0, 3], 300, 2, 4, dtype, seed=seed)
            check_rows(exchange, everyone, spola.Quant(kind, **option), align=1 + seed % 2 * 3)


@pytest.mark.ranks(2)
@each_way
@pytest.mark.parametrize(("tokens", "hidden"), [(150, 4000), (1, 140_000)], ids=["many rounds", "very wide"])
def test_large_quantised_dispatches(way, tokens, hidden):
    everyone, exchange = batches([tokens, 1], hidden, 1, 2, empty_slots=False), make(2, way)
    check_rows(exchange, everyone, spola.Quant("int8"), align=2)
    check_rows(exchange, everyone, spola.Quant("int8", smooth=factors(2, hidden)))


@each_way
@each_kind
def test_every_half_precision_value_rounds_as_in_torch(way, kind):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    batch = Batch(x[x.isfinite()].view(2, -1), torch.zeros(2, 1, dtype=torch.int64), None)
    check_rows(make(1, way), [batch], spola.Quant(kind, scale=1.0))


@each_way
@each_kind
@pytest.mark.parametrize("scale", [None, 0.5])
def test_zero_rows_give_zeros_and_nan_is_not_hidden(way, kind, scale):
    x = torch.zeros(4, 200)
    x[1], x[2, 3], x[3, 3] = 1e-44, torch.nan, -torch.inf
    quant = spola.Quant(kind, scale=scale)
    routed = make(1, way).dispatch(x, torch.zeros(4, 1, dtype=torch.int64), quant=quant)
    values = routed.dequantize()
    assert not routed.rows.float().any()
    assert not values[:2].any()
    assert values[2:, :128].isnan().all()
    assert values[2:, 128:].isnan().any() == (kind == "int8")


@pytest.mark.ranks(3)
@each_way
@each_kind
@pytest.mark.parametrize("smooth", [None, factors(4, 140)], ids=["plain", "smoothed"])
def test_gradients_pass_straight_through_the_rounding(way, kind, smooth):
    ours, exchange = batches([9, 0, 5], 140, 2, 4)[dist.get_rank()], make(4, way)  # The third rank has no expert.
    alone = ours.x.clone().requires_grad_()
    routed = exchange.dispatch(ours.x.requires_grad_(), ours.ids, quant=spola.Quant(kind, smooth=smooth))
    results = apply_experts(exchange, routed) if exchange.local_experts else torch.empty(0, 140)
    exchange.combine(results, routed, ours.weights).sum().backward()
    for ids, weights in zip(ours.ids.split(1, 1), ours.weights.split(1, 1), strict=True):
        layer(Batch(alone * (1 if smooth is None else smooth[ids[:, 0]]), ids, weights)).sum().backward()
    assert_close(ours.x.grad, alone.grad)


@pytest.mark.ranks("ab")
@pytest.mark.parametrize(
    ("quant", "token_bytes"),
    [(None, 4 * 4096), ("int8", 4096), (spola.Quant("int8", smooth=torch.ones(8, 4096)), 4 * 4096)],
    ids=["plain", "int8", "smoothed"],
)
def test_between_hosts_a_token_crosses_to_a_rank_once_unless_smoothed(quant, token_bytes):
    exchange, x = spola.Exchange(8, transport="collective"), torch.randn(200, 4096)
    ids = torch.arange(4).repeat(200, 1) + 4 * (1 - dist.get_rank())  # All four experts of the other rank.
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        exchange.dispatch(x, ids, quant=quant)
    assert sum(call.args[1].nbytes for call in spy.call_args_list) == pytest.approx(200 * token_bytes, rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "int4"}, "kind is 'int4'"),
        ({"kind": "int8", "scale": 0}, "scale is 0"),
        ({"kind": "int8", "scale": 1e300}, "scale is 1e"),
        ({"kind": "int8", "smooth": torch.ones(4)}, r"smooth is float32\[4\]"),
    ],
)
def test_a_bad_quant_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        spola.Quant(**arguments)
