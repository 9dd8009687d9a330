import math

import pytest
import torch
from transformers.activations import ACT2FN

from spola import _core
from spola.kernels.experts import Experts, Source, run_experts, run_experts_reference
from spola.kernels.experts.activation import Activation, recognise
from spola.kernels.grouped.projection import Projection
from tests.kernels.comparing import assert_same_function, assert_threads_change_no_bit, saved_bytes

ACTIVATIONS = [
    Activation(),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("relu"),
    Activation("relu_squared", "none"),
    Activation("swish", "even_columns", slope=1.702, limit=1.5, offset=1.0),
]


def draw(counts, activation=ACTIVATIONS[0], dtype=torch.float32, hidden=40, inner=21):
    """Rows, routing weights, and each projection's weight, bias, A and B."""
    torch.manual_seed(0)
    tensors, experts = [torch.randn(sum(counts), hidden).to(dtype), torch.rand(sum(counts))], len(counts)
    for inputs, outputs in ((hidden, inner * (1 if activation.gate == "none" else 2)), (inner, hidden)):
        tensors += [torch.randn(experts, outputs, inputs).mT / inputs**0.5, torch.randn(experts, outputs)]
        tensors += [torch.randn(experts, 4, inputs) / inputs**0.5, torch.randn(experts, outputs, 4)]
    return [tensor.requires_grad_() for tensor in tensors]


def bind(run, counts, activation=ACTIVATIONS[0], **options):
    def call(rows, weights, *tensors):
        up, down = (Projection(weight, bias, [(a, b, 0.3)]) for weight, bias, a, b in (tensors[:4], tensors[4:]))
        return run(rows, counts, weights, Experts(up, activation, down), **options)

    return call


def compare(counts, inputs, activation=ACTIVATIONS[0]):
    both = (bind(run, counts, activation) for run in (run_experts, run_experts_reference))
    assert_same_function(*both, inputs, inputs[0].dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: f"{activation.function}-{activation.gate}")
def test_each_activation_equals_the_reference(activation):
    compare(counts := [30, 0, 7], draw(counts, activation), activation)


@pytest.mark.parametrize("counts", [[70, 0, 1, 13], [0, 0], []])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_and_gradients_equal_the_reference_on_every_unit(unit, counts, dtype):
    compare(counts, draw(counts, dtype=dtype))


@pytest.mark.parametrize("trained", range(10))
def test_any_one_input_can_train_alone(trained):
    inputs = draw(counts := [9, 4])
    compare(counts, [tensor.requires_grad_(number == trained) for number, tensor in enumerate(inputs)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_change_no_bit(monkeypatch, dtype):
    monkeypatch.setenv("SPOLA_CPU_PRODUCTS", _core.units()[-1])
    counts = [700, 3, 0, 150]
    assert_threads_change_no_bit(bind(run_experts, counts), draw(counts, dtype=dtype, hidden=200, inner=130))


def test_backward_keeps_only_the_tokens_and_the_narrow_activations():
    inputs = draw(counts := [32, 32], hidden=64, inner=8)
    tokens = inputs[0].detach()[:8].clone()
    inputs[0] = tokens.repeat(8, 1).requires_grad_()
    ours = bind(run_experts, counts, source=Source(tokens, lambda kept: kept.repeat(8, 1)))
    assert saved_bytes(lambda: ours(*inputs), inputs[1:]) == tokens.nbytes + 64 * (2 * 8 + 4 + 4) * 4
    assert_same_function(ours, bind(run_experts_reference, counts), inputs, torch.float32)


def test_nan_and_extreme_inputs_come_through_as_in_the_reference():
    values = torch.tensor([math.nan, -1e4, -100, -20, 0, 20, 100, 1e4])[:, None]
    ones = torch.ones(1, 1, 1)
    for activation in ACTIVATIONS:
        experts = Experts(Projection(torch.ones(1, 1, 1 + (activation.gate != "none"))), activation, Projection(ones))
        both = (run(values, [8], torch.ones(8), experts) for run in (run_experts, run_experts_reference))
        torch.testing.assert_close(*both, equal_nan=True)


@pytest.mark.parametrize("name", sorted(ACT2FN))
def test_each_of_transformers_activations_is_recognised_rightly_or_not_at_all(name):
    function, x = ACT2FN[name].float(), torch.randn(50, 16) * 8
    found = recognise(lambda x: function(x[:, :8]) * x[:, 8:], 16, True, [])
    assert found is not None or name not in ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2")
    if found is not None:
        torch.testing.assert_close(found.reference(x), function(x[:, :8]) * x[:, 8:], atol=2e-5, rtol=1e-5)


def test_a_limit_that_the_module_does_not_name_is_not_passed_over():
    clamped = Activation(limit=50.0).reference
    assert recognise(clamped, 16, True, [7.0]) is None
    assert recognise(clamped, 16, True, [7.0, 50.0]) == Activation(limit=50.0)
