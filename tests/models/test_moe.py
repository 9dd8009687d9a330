import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import spola
from spola.parallel.weights.given import Given
from tests.parallel.models import own_part, spread


def new_layer(top_k=2, shared_experts=2):
    torch.manual_seed(0)
    return spola.MoE(6, 5, 4, top_k, shared_experts=shared_experts).double()


def token_by_token(layer, x, ids=None):
    def expert(token, gate_up, down):
        gate, up = (gate_up @ token).chunk(2)
        return down @ (functional.silu(gate) * up)

    results = []
    for t, token in enumerate(x.reshape(-1, 6)):
        logits = layer.router.weight @ token
        chosen = logits.argsort(descending=True)[: layer.top_k] if ids is None else ids[t]
        weights = logits[chosen].softmax(0) if layer.top_k > 1 else logits.softmax(0)[chosen]
        outputs = [expert(token, layer.experts.gate_up_proj[e], layer.experts.down_proj[e]) for e in chosen]
        shared = 0 if layer.shared is None else expert(token, *layer.shared.parameters())
        results.append(weights @ torch.stack(outputs) + shared)
    return torch.stack(results).view(x.shape)


def gradients(layer, x, y):
    return torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize(("top_k", "shared_experts"), [(1, 0), (2, 2), (4, 1)])
def test_values_and_gradients_equal_a_loop_over_tokens(top_k, shared_experts):
    layer, x = new_layer(top_k, shared_experts), torch.randn(2, 7, 6, dtype=torch.float64, requires_grad=True)
    ours, expected = layer(x), token_by_token(layer, x)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients(layer, x, ours), gradients(layer, x, expected))


def test_balance_loss_is_the_mean_over_sequences():
    layer, x = new_layer(), torch.randn(3, 9, 6, dtype=torch.float64)
    losses = []
    for sequence in x:
        probabilities = layer.router(sequence).softmax(-1)
        shares = probabilities.topk(2).indices.flatten().bincount(minlength=4).double() / 18
        losses.append(4 * shares @ probabilities.mean(0))
    layer(x)
    both = layer.balance_loss, sum(losses) / 3
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer.router.weight) for loss in both))
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert layer(x[:0]).shape == (0, 9, 6)
    assert layer.balance_loss == 0


@pytest.mark.ranks(3)
@pytest.mark.parametrize("same_tokens", [False, True])
def test_spread_layer_equals_one_process(same_tokens):
    whole, layer = new_layer(), new_layer()
    x = torch.randn(4, 6, dtype=torch.float64, requires_grad=True)
    expected = token_by_token(whole, x)
    spread(Given(layer))  # The last rank gets no experts, and no tokens.
    mine = slice(None) if same_tokens else slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    if same_tokens:
        layer.experts.expert_layer.tensor_group = dist.group.WORLD
    y = checkpoint(layer, x[mine], use_reentrant=False)
    torch.testing.assert_close(y, expected[mine])
    for ours, theirs in zip(gradients(layer, x, y), gradients(whole, x, expected), strict=True):
        if type(ours) is torch.Tensor and not same_tokens:
            dist.all_reduce(ours)
        torch.testing.assert_close(*own_part(ours, theirs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_replay_keeps_the_routing_of_its_own_forward(reentrant):
    layer, inputs = new_layer(), torch.randn(3, 200, 6, dtype=torch.float64, requires_grad=True)
    routings, drift = [], torch.zeros(200, 6, dtype=torch.float64)
    layer.experts.register_forward_pre_hook(lambda _, args: routings.append(args[1]))
    outputs = [checkpoint(lambda x: layer(x + drift), x, use_reentrant=reentrant) for x in inputs]
    drift.normal_(std=0.05)
    for index in (1, 0, 2):
        outputs[index].sum().backward()
        assert torch.equal(routings[-1], routings[index])
        assert not torch.equal(layer.router(inputs[index] + drift).topk(2).indices, routings[index])
    assert len(routings) == 6


@pytest.mark.parametrize("passes", [2, 66])  # More than the layer remembers.
def test_reentrant_replay_never_takes_the_routing_of_another_forward(passes):
    layer, inputs = new_layer(), torch.randn(passes, 20, 6, dtype=torch.float64, requires_grad=True)
    routings = []
    layer.experts.register_forward_pre_hook(lambda _, args: routings.append(args[1]))
    outputs = [checkpoint(layer, x, use_reentrant=True) for x in inputs]
    for index in (0, 0, 1, passes - 1):
        outputs[index].sum().backward(retain_graph=True)
        assert torch.equal(routings[-1], routings[index])


def test_balance_loss_under_checkpoints_has_its_gradient_or_says_why_not():
    layer, x = new_layer(), torch.randn(9, 6, dtype=torch.float64, requires_grad=True)
    expected = gradients(layer, x, layer(x) + layer.balance_loss)
    y = checkpoint(layer, x, use_reentrant=False)
    torch.testing.assert_close(gradients(layer, x, y + layer.balance_loss), expected)
    checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        layer.balance_loss  # noqa: B018


@pytest.mark.ranks(2)
def test_compiled_layer_equals_the_eager_one():
    layer = new_layer()
    spread(Given(layer))
    compiled = torch.compile(layer, backend="aot_eager")
    x = torch.randn(2, 2, 5, 6, dtype=torch.float64)[dist.get_rank()].requires_grad_()
    expected = gradients(layer, x, layer(x) + layer.balance_loss)
    for forward in (compiled, lambda x: checkpoint(compiled, x, use_reentrant=False)):
        for ours, theirs in zip(gradients(layer, x, forward(x) + layer.balance_loss), expected, strict=True):
            torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spola.MoE(6, 5, 4, 5), "top_k is 5, but there are only 4"),
        (lambda: spola.MoE(6, 0, 4, 1), "expert_hidden is 0"),
        (lambda: spola.MoE(6, 5, 4, 1, shared_experts=-1), "shared_experts is -1"),
        (lambda: spola.MoE(6, 5, 4, 1)(torch.ones(2, 12)), r"\[2, 12\], but this layer takes \[..., 6\]"),
        (lambda: spola.MoE(6, 5, 4, 1).balance_loss, "there has been none"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
