"""`pp_degree` and `fleet.forward_backward`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import spola
from spola import fleet
from tests.fleet.loops import CLIP, LR, assert_same, batch, distribute, plain_step, share, start, summed_loss


def micro_step(model, optimizer, tokens, labels, cuts=(1, 3)):
    """Micro-batches of uneven sizes."""
    tokens, labels = share(tokens, labels)
    scale = fleet.loss_scale((labels != -100).sum())

    def loss(output, wanted):
        logits = getattr(output, "logits", output)
        return functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="sum") * scale

    optimizer.zero_grad()
    total = fleet.forward_backward(
        model, list(zip(tokens.tensor_split(cuts), labels.tensor_split(cuts), strict=True)), loss
    )
    optimizer.step()
    return total


@pytest.mark.ranks(2, 4, backend="spola")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["moe", "granitemoe"])
def test_stages_train_as_one_process(kind):
    within = [{}, {"pp": 1}] if dist.get_world_size() == 2 else [{}, {"ep": 2}, {"sharding": 2}, {"mp": 2}]
    for layout in [*within, {"recompute": True}]:
        start(**{"pp": 2} | layout)
        plain, model = distribute(kind)
        alone, inner = (torch.optim.SGD(one.parameters(), lr=LR, weight_decay=0.1) for one in (plain, model))
        optimizer = fleet.distributed_optimizer(inner, max_grad_norm=CLIP)
        for step in range(2):
            tokens, labels = batch(step, 6 * fleet.data_num())
            expected = summed_loss(plain, tokens, labels) / (labels != -100).sum()
            norm = plain_step(plain, alone, tokens, labels)
            loss = micro_step(model, optimizer, tokens, labels)
            assert optimizer.grad_norm == pytest.approx(norm, rel=1e-4)
            assert fleet.data_num() > 1 or loss.item() == pytest.approx(expected.item(), rel=1e-5)
            assert_same(model, plain)


@pytest.mark.ranks(2, backend="spola")
def test_a_checkpoint_within_a_gradient_merge_moves_between_numbers_of_stages(tmp_path):
    def begin(stages):
        start(pp=stages, merge=2)
        plain, model = distribute("moe")
        return plain, model, fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), lr=0.1))

    for before, after in [(2, 2), (2, 1), (1, 2)]:
        plain, model, optimizer = begin(before)
        for tokens, labels in (batch(0, 12), batch(1, 12)):
            (summed_loss(plain, tokens, labels) / (labels != -100).sum()).backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        micro_step(model, optimizer, *batch(0, 12))
        spola.save_checkpoint(tmp_path, model, optimizer)
        _, model, optimizer = begin(after)
        spola.load_checkpoint(tmp_path, model, optimizer)
        micro_step(model, optimizer, *batch(1, 12))
        assert_same(model, plain)


def squared(y, wanted):
    return (y - wanted).square().sum()


@pytest.mark.ranks(3, backend="spola")
def test_a_sequential_with_buffers_and_in_place_layers_is_saved_whole(tmp_path):
    torch.manual_seed(0)
    start(pp=3)
    layers = [(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)) for _ in range(3)]
    plain = nn.Sequential(*(layer for three in layers for layer in three))
    model, parts = fleet.distributed_model(copy.deepcopy(plain)), [(x, x.cos()) for x in torch.randn(12, 4).split(4)]
    sum(squared(plain(x), wanted) for x, wanted in parts).backward()
    fleet.forward_backward(model, parts, squared)
    assert_same(model, plain, tolerance=1e-2)  # A bias before a norm has only rounding for a gradient.
    spola.save_checkpoint(tmp_path, model)
    spola.load_checkpoint(
        tmp_path, whole := copy.deepcopy(plain).apply(lambda one: getattr(one, "reset_parameters", int)())
    )
    torch.testing.assert_close(whole.state_dict(), plain.state_dict())
    with torch.no_grad():
        loss = fleet.forward_backward(model.eval(), parts, squared)
        torch.testing.assert_close(loss, sum(squared(plain.eval()(x), wanted) for x, wanted in parts))


class Remembering(nn.Linear):
    def forward(self, x, memory):
        memory.append(y := super().forward(x + sum(memory)))
        return y


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.blocks = wiring, nn.ModuleList(Remembering(4, 4) for _ in range(4))

    def forward(self, x):
        memory, results = [], []
        for block in self.blocks[::-1] if self.wiring == "backwards" else self.blocks:
            results.append(x := block(x, memory))
        return x + results[0] if self.wiring == "skip" else x


@pytest.mark.ranks(2, backend="spola")
def test_what_blocks_leave_in_a_list_passes_on():
    torch.manual_seed(0)
    start(pp=2)
    plain, x = Wired("plain"), torch.randn(3, 4)
    model = fleet.distributed_model(copy.deepcopy(plain))
    squared(plain(x), x).backward()
    fleet.forward_backward(model, [(x, x)], squared)
    assert_same(model, plain)


@pytest.mark.ranks(2, backend="spola")
@pytest.mark.parametrize(("wiring", "reason"), [("skip", "more of an earlier stage"), ("backwards", "in order")])
def test_a_model_that_cannot_be_cut_is_refused_on_all_stages(wiring, reason):
    start(pp=2)
    model, x = fleet.distributed_model(Wired(wiring)), torch.ones(3, 4)
    with pytest.raises(ValueError, match=f"Wired cannot be cut into stages: .*{reason}"):
        fleet.forward_backward(model, [(x, x)], squared)
    fleet.state._meshes.clear()  # A refused call may leave a message on its way.


@pytest.mark.ranks(2, backend="spola")
def test_calls_that_would_see_only_one_stage_are_refused():
    start(pp=2)
    model, (tokens, labels) = distribute("qwen3_moe")[1], batch(0, 2)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="pipeline stages"):
            call(tokens)
    with pytest.raises(ValueError, match="aux_loss would count only the last stage"):
        fleet.forward_backward(model, [({"input_ids": tokens, "output_router_logits": True}, labels)], squared)
    fleet.state._meshes.clear()  # A refused call may leave a message on its way.


@pytest.mark.ranks(2, 4, backend="spola")
def test_balance_losses_and_a_weight_penalty_count_once_and_only_in_auxiliary():
    start(pp=2, ep=dist.get_world_size() // 2)
    (plain, model), (tokens, labels) = distribute("moe"), batch(0, 2)

    def extra(net, weights):
        penalty = sum(fleet.full_tensor(weight.square().sum()) for weight in weights if weight.requires_grad)
        return sum(block.moe.balance_loss for block in net.blocks) + 0.1 * penalty

    def loss(logits, wanted):
        return functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())

    (loss(plain(tokens), labels) + extra(plain, plain.parameters())).backward()
    fleet.forward_backward(model, [(tokens, labels)], loss, auxiliary=lambda: extra(model, fleet.own_parameters(model)))
    assert_same(model, plain)
    other = model.blocks[1 - fleet.state.state().mesh.stage]
    with pytest.raises(ValueError, match="Another pipeline stage has this layer"):
        _ = other.moe.balance_loss
    with pytest.raises(ValueError, match="own_parameters"):
        other.down.weight.sum().backward()


@pytest.mark.ranks(2, backend="spola")
def test_neither_an_input_of_nan_nor_too_little_memory_is_blamed_on_the_cut():
    start(pp=2)
    model, x = fleet.distributed_model(Wired("plain")), torch.full((3, 4), torch.nan)
    assert fleet.forward_backward(model, [(x, x)], squared).isnan()
    model = fleet.distributed_model(Wired("plain"))
    model.blocks[0].register_forward_hook(lambda *_: torch.empty(1 << 58))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="allocate memory"):
            fleet.forward_backward(model, [(x, x)], squared)
