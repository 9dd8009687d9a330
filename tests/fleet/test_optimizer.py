"""Training loops as users write them."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import spola
from spola import fleet
from spola.group.errors import MismatchError
from spola.parallel.step import gradients
from tests.fleet import loops
from tests.fleet.loops import CLIP, LR, assert_same, batch, build, distribute, share, start, summed_loss

two_ranks = pytest.mark.ranks(2, backend="spola")
LAYOUTS = [{}, {"ep": 2}, {"sharding": 2}, {"sharding": 2, "stage": 3}]
CLEARINGS = [
    lambda model, optimizer: optimizer.zero_grad(),
    lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    lambda model, optimizer: optimizer.clear_grad(),
    lambda model, optimizer: model.zero_grad(),
    lambda model, optimizer: model.zero_grad(set_to_none=False),
]


def sgd(model, **options):
    return fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), lr=LR), **options)


def mean_loss(model, step):
    """Without loss_scale: the step follows the mean of the ranks' losses."""
    return summed_loss(model, *share(*batch(step, 2))) / 8


def plain_backward(plain, step, factor=1.0):
    (summed_loss(plain, *batch(step, 2)) / 8 / fleet.data_num() * factor).backward()


@two_ranks
@pytest.mark.parametrize("merge", [None, 2])
def test_every_way_to_clear_gradients_is_right_even_between_forward_and_backward(merge):
    for layout in LAYOUTS:
        start(**layout, merge=merge)
        plain, model = distribute("moe")
        alone, optimizer = torch.optim.SGD(plain.parameters(), lr=LR), sgd(model)
        for number, clear in enumerate(CLEARINGS):
            alone.zero_grad()
            for step in range(number, number + (merge or 1)):
                loss = mean_loss(model, step)
                clear(model, optimizer)
                loss.backward()
                optimizer.step()
                plain_backward(plain, step, 1 / (merge or 1))
            alone.step()
            assert_same(model, plain)


@pytest.mark.ranks(4, backend="spola")
def test_backward_passes_add_up_and_each_leaves_whole_gradients():
    for layout in ({"ep": 2, "mp": 2}, {"sharding": 2, "ep": 2}):
        start(**layout)
        plain, model = distribute("moe")
        for step in range(2):
            (summed_loss(model, *share(*batch(step, 4))) / 8).backward()
            (summed_loss(plain, *batch(step, 4)) / 8 / fleet.data_num()).backward()
            assert_same(model, plain)


@two_ranks
def test_a_merge_communicates_and_updates_only_on_its_last_step_and_may_keep_the_sum():
    start(merge=3).gradient_merge_configs["avg"] = False
    plain, model = distribute("dense")
    optimizer = sgd(model)
    for step in range(3):
        assert_same(model, plain, gradients=False)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            mean_loss(model, step).backward()
            norm = optimizer.clip_grad_norm_(CLIP)
            optimizer.step()
        assert all_reduce.called == (norm is not None) == (step == 2)
        plain_backward(plain, step)
    assert norm == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), CLIP).item(), rel=1e-5)
    torch.optim.SGD(plain.parameters(), lr=LR).step()
    assert_same(model, plain)


@two_ranks
def test_buckets_leave_while_backward_runs_in_one_order_whatever_a_rank_has_used():
    start(ep=2)
    with mock.patch.object(gradients, "BUCKET_BYTES", 200):
        plain, model = distribute("moe")
        model.idle.requires_grad_(False), plain.idle.requires_grad_(False)
        loss = mean_loss(model, 0)
    early = []
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        model.embed.weight.register_hook(lambda _: early.extend(c.kwargs["async_op"] for c in all_reduce.mock_calls))
        loss.backward()
    plain_backward(plain, 0)
    assert_same(model, plain)
    # Rank 1 has no gradient for `rare`, and so holds its buckets back until the end.
    assert early.count(True) >= 4 if dist.get_rank() == 0 else not early


@two_ranks
def test_parameters_can_be_frozen_and_thawed_later():
    for layout in ({}, {"sharding": 2}):
        start(**layout)
        plain, model = distribute("moe")
        for thawed in (False, True, False):
            for one in (plain, model):
                one.zero_grad()
                one.blocks[0].requires_grad_(thawed)
            mean_loss(model, 0).backward()
            plain_backward(plain, 0)
            assert_same(model, plain)


@two_ranks
def test_a_users_own_reentrant_checkpoints_and_input_gradients_work():
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True)

    start()
    torch.manual_seed(0)
    plain, x = Net(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(2, 3)
    model = fleet.distributed_model(copy.deepcopy(plain))
    model(*share(x)).square().mean().backward()
    plain(x).square().mean().backward()
    assert_same(model, plain)
    other = fleet.distributed_model(nn.Linear(3, 1))
    if dist.get_rank() == 0:  # It needs no peer.
        assert torch.equal(torch.autograd.grad(other(x.requires_grad_()).sum(), x)[0][0], other.weight[0])


@two_ranks
def test_an_evaluation_between_backward_and_step_leaves_no_stale_weights():
    start(sharding=2)
    plain, model = distribute("moe")
    alone, optimizer = torch.optim.SGD(plain.parameters(), lr=LR), sgd(model)
    for step, with_gradients in enumerate((False, True, False)):
        optimizer.zero_grad(), alone.zero_grad()
        mean_loss(model, step).backward()
        with torch.set_grad_enabled(with_gradients):
            mean_loss(model, 9)
        plain_backward(plain, step)
        optimizer.step(), alone.step()
        assert_same(model, plain)


@pytest.mark.ranks(1, 2, backend="spola")
def test_an_optimizer_built_too_early_is_refused_on_every_layout():
    for layout in ({}, {"ep": dist.get_world_size()}):
        start(**layout)
        model = build("moe")
        early = torch.optim.AdamW(model.parameters())
        with pytest.raises(ValueError, match=r"Call fleet\.distributed_model first"):
            fleet.distributed_optimizer(early)
        fleet.distributed_model(model)
        with pytest.raises(ValueError, match=r"Call fleet\.distributed_model first"):
            fleet.distributed_optimizer(early)


def test_a_strategy_that_comes_too_late_is_refused_but_a_merge_is_taken():
    strategy = start()
    model = fleet.distributed_model(nn.Linear(2, 1))
    strategy.gradient_merge, strategy.gradient_merge_configs = True, {"k_steps": 4}
    sgd(model, strategy=strategy)
    assert fleet.loss_scale(8) == 0.5
    strategy.recompute = True
    with pytest.raises(ValueError, match="recompute has changed since the model was distributed"):
        sgd(model)


@two_ranks
def test_loss_scale_is_zero_without_labels_and_a_bad_count_raises_on_every_rank():
    start()
    assert fleet.loss_scale(torch.tensor(0)) == 0
    with pytest.raises(ValueError, match="one number of at least 0"):
        fleet.loss_scale(-dist.get_rank())


@pytest.mark.ranks(4, backend="spola")
def test_fused_adamw_with_a_scheduler_resumes_from_one_layout_into_the_next(tmp_path):
    plain = build("moe")
    alone = torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1e-4)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(alone, 0.5)]
    chain = [{"sharding": 2, "mp": 2, "ep": 2}, {"ep": 4}, {"sharding": 4}, {"mp": 4, "ep": 2}, {"sharding": 2}]
    for step, layout in enumerate(chain):
        start(**layout)
        model = fleet.distributed_model(build("moe", seed=step))
        inner = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, fused=True)
        optimizer = fleet.distributed_optimizer(inner, max_grad_norm=CLIP)
        schedules[1:] = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        if step:
            spola.load_checkpoint(tmp_path / str(step - 1), model, optimizer)
        loops.plain_step(plain, alone, *batch(step, 8))
        loops.parallel_step(model, optimizer, *batch(step, 8))
        for schedule in schedules:
            schedule.step()
        assert optimizer.get_lr() == 0.01 * 0.5 ** (step + 1)
        assert_same(model, plain)
        spola.save_checkpoint(tmp_path / str(step), model, optimizer, {})


def test_it_is_a_torch_optimizer_with_paddles_names():
    start()
    model = fleet.distributed_model(nn.Linear(2, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), lr=0.1))
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    optimizer.step(lambda: model(torch.ones(2)).sum().backward())
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.set_lr(0.5)
    assert (optimizer.get_lr(), steps) == (0.5, [1])
    optimizer.set_state_dict(saved)
    assert (optimizer.get_lr(), optimizer.state[model.bias]["step"]) == (0.1, 1)
    with pytest.raises(ValueError, match="belongs to no distributed model"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.ranks(4, backend="spola")
@pytest.mark.parametrize("amp", [{"use_pure_bf16": True}, {"init_loss_scaling": 64}], ids=["bfloat16", "float16"])
def test_mixed_precision_computes_in_16_bits_and_updates_float32_masters(amp):
    start(sharding=2, mp=2, ep=2, recompute=True, merge=2, amp=amp)
    plain, seen = build("moe").bfloat16().float(), set()
    model = fleet.distributed_model(build("moe").bfloat16())
    model.blocks[1].up.register_forward_hook(lambda _, args, output: seen.add(output.dtype))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), lr=1e-3), max_grad_norm=CLIP)
    norm = loops.plain_step(plain, torch.optim.SGD(plain.parameters(), lr=1e-3), *batch(0, 4))
    loops.parallel_step(model, optimizer, *batch(0, 4), merge=2)
    assert seen == {torch.bfloat16 if "use_pure_bf16" in amp else torch.float16}
    assert optimizer.grad_norm == pytest.approx(norm, rel=0.05)
    assert {parameter.dtype for parameter in model.parameters() if parameter.requires_grad} == {torch.float32}
    assert 0 < abs(model.gain.item() - build("moe").bfloat16().gain.item()) < 1e-3, "lost in bfloat16"


@two_ranks
def test_float16_scales_the_loss_and_all_ranks_skip_an_overflow_on_one():
    start(amp={"init_loss_scaling": 2**20, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5, "incr_every_n_steps": 2})
    model = fleet.distributed_model(nn.Linear(1, 1, bias=False))
    optimizer, scales, before = sgd(model), [], model.weight.item()
    for size in (dist.get_rank(), 2**-30, 2**-30):  # Unscaled, the small ones would be zero in float16.
        optimizer.clear_grad()
        optimizer.minimize(model(torch.ones(1)).sum() * size)
        scales.append(optimizer.state_dict()["param_groups"][0]["loss_scale"])
        assert model.weight.item() == pytest.approx(before)
    assert (scales, model.weight.grad.item()) == ([2**19, 2**19, 2**20], 2**-30)
    model(torch.ones(1)).sum().backward()
    with pytest.warns(UserWarning, match="the loss was not scaled"):
        optimizer.step()
    assert model.weight.item() == pytest.approx(before - LR)


@two_ranks
def test_a_strategy_that_changes_after_init_must_change_alike_on_all_ranks():
    strategy = start()
    _, model = distribute("dense")
    sgd(model, strategy=strategy if dist.get_rank() else None)
    if dist.get_rank():
        sgd(model)
    strategy.gradient_merge, strategy.gradient_merge_configs = True, {"k_steps": 2 + dist.get_rank()}
    for given in (strategy, None):
        with pytest.raises(MismatchError, match="merge_steps: 2 on rank 0, 3 on rank 1"):
            sgd(model, strategy=given)


@two_ranks
def test_hooks_see_the_users_groups_and_what_a_step_writes_into_them_stays():
    class Counting(torch.optim.SGD):
        def step(self):
            super().step()
            for group in self.param_groups:
                group["count"] = group.get("count", 0) + 1

    def halve(optimizer, *_):
        (group,) = optimizer.param_groups
        group["lr"] /= 2

    start(ep=2)
    _, model = distribute("moe")
    inner = Counting(model.parameters(), lr=1.0, foreach=True)
    optimizer = fleet.distributed_optimizer(inner)
    optimizer.minimize(mean_loss(model, 0))
    assert optimizer.param_groups[0]["count"] == 1
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(halve)
    optimizer.register_step_post_hook(halve)
    optimizer.minimize(mean_loss(model, 1))
    assert optimizer.get_lr() == LR / 4
    assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))


@two_ranks
def test_a_wrapper_that_skips_the_init_of_optimizer_steps():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.state, self.defaults, self.inner = (
                inner.param_groups,
                inner.state,
                inner.defaults,
                inner,
            )

        def step(self):
            self.inner.step()

    start()
    _, model = distribute("dense")
    weight = next(model.parameters())
    before = weight.detach().clone()
    fleet.distributed_optimizer(Wrapper(torch.optim.SGD(model.parameters(), LR))).minimize(mean_loss(model, 0))
    torch.testing.assert_close(weight, before - LR * weight.grad)
