import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.exchange.devices import needs_handshakes
from tests.exchange.oracle import WAYS, Batch, apply_experts, batches, expert, layer, make, place, same_bits

pytestmark = pytest.mark.parametrize("way", WAYS, ids="-".join)


def leaves(batch, x=True, weights=True):
    return Batch(batch.x.clone().requires_grad_(x), batch.ids, batch.weights.clone().requires_grad_(weights))


def upstream(y):
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(place()[0])).to(y.dtype)


def through_exchange(batch, experts, way, weights_at="combine"):
    exchange = make(experts, way)
    if weights_at == "dispatch":
        routed = exchange.dispatch(batch.x, batch.ids, batch.weights)
        return exchange.combine(apply_experts(exchange, routed) * routed.weights[:, None], routed)
    routed = exchange.dispatch(batch.x, batch.ids)
    return exchange.combine(apply_experts(exchange, routed), routed, batch.weights)


def check_gradients(batch, experts, way, weights_at, **needs):
    ours, alone = leaves(batch, **needs), leaves(batch)
    y = through_exchange(ours, experts, way, weights_at)
    y.backward(upstream(y))
    layer(alone).backward(upstream(y))
    for got, expected in [(ours.x, alone.x), (ours.weights, alone.weights)]:
        if got.requires_grad:
            assert_close(got.grad, expected.grad)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("weights_at", ["dispatch", "combine"])
def test_gradients_equal_those_of_a_rank_alone(way, weights_at):
    batch = batches([9, 0, 14], 70, 3, 4, torch.float64, torch.float64)[place()[0]]  # The third rank has no expert.
    check_gradients(batch, 4, way, weights_at)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weights_at", ["dispatch", "combine"])
@pytest.mark.parametrize(("x", "weights"), [(True, False), (False, True)])
def test_rank_whose_inputs_need_no_gradient_still_joins_backward(way, weights_at, x, weights):
    first = dist.get_rank() == 0
    check_gradients(
        batches([9], 16, 2, 4)[dist.get_rank()], 4, way, weights_at, x=x and first, weights=weights and first
    )


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_token_gradients_are_summed_in_float32_in_slot_order(way, dtype):
    batch = leaves(batches([17], 150, 4, 6, dtype, torch.bfloat16)[dist.get_rank()])
    y = through_exchange(batch, 6, way)
    y.backward(grad := upstream(y))
    with torch.no_grad():
        total = torch.zeros(y.shape)
        for slot in range(4):
            term = expert((grad.float() * batch.weights[:, slot, None].float()).to(dtype), batch.ids[:, slot])
            total += term.float() * (batch.ids[:, slot, None] >= 0)
        dots = (expert(batch.x[:, None], batch.ids).float() * grad[:, None].float()).sum(2) * (batch.ids >= 0)
    assert same_bits(batch.x.grad, total.to(dtype))
    assert_close(batch.weights.grad, dots.bfloat16())


@pytest.mark.ranks(2)
def test_rank_without_rows_may_make_its_result_from_scratch(way):
    batch = batches([6], 8, 2, 1)[dist.get_rank()]
    ours, alone, exchange = leaves(batch), leaves(batch), make(1, way)
    routed = exchange.dispatch(ours.x, ours.ids)
    results = routed.rows * 1 if exchange.local_experts else torch.empty(0, 8)
    exchange.combine(results, routed, ours.weights).sum().backward()
    layer(alone).sum().backward()
    assert_close(ours.x.grad, alone.x.grad)


@pytest.mark.ranks(2)
def test_expert_weights_get_the_gradient_of_all_ranks_tokens_and_an_unused_expert_zero(way):
    everyone = batches([7], 8, 2, 3)  # Nobody asks for expert 3.
    ours, exchange = everyone[dist.get_rank()], make(4, way)
    matrices = torch.randn(4, 8, 5, generator=torch.Generator().manual_seed(1), requires_grad=True)
    local = matrices.detach()[exchange.local_experts].requires_grad_()
    routed = exchange.dispatch(ours.x, ours.ids)
    results = [rows @ matrix for rows, matrix in zip(routed.rows.split(routed.counts.tolist()), local, strict=True)]
    exchange.combine(torch.cat(results), routed, ours.weights).square().sum().backward()
    for b in everyone:
        torch.einsum("th,tkho,tk->to", b.x, matrices[b.ids], b.weights * (b.ids >= 0)).square().sum().backward()
    assert_close(local.grad, matrices.grad[exchange.local_experts])
    assert not matrices.grad[3].any()


@pytest.mark.ranks(1, 2)
def test_large_results_may_be_changed_in_place(way):
    batch = batches([300], 256, 2, 4)[dist.get_rank()]
    ours, alone, exchange = leaves(batch), leaves(batch), make(4, way)
    routed = exchange.dispatch(ours.x, ours.ids)
    routed.rows.mul_(2)
    exchange.combine(apply_experts(exchange, routed), routed, ours.weights).mul_(3).sum().backward()
    (6 * layer(alone)).sum().backward()
    assert_close(ours.x.grad, alone.x.grad)


@needs_handshakes
@pytest.mark.ranks(2)
def test_no_graph_is_made_unless_some_rank_needs_it(way):
    batch = batches([5], 8, 2, 4)[dist.get_rank()]
    assert not through_exchange(batch, 4, way).requires_grad
    with torch.inference_mode():
        assert same_bits(through_exchange(leaves(batch), 4, way), layer(batch))
