from functools import partial

import pytest
import torch

from spola import _core
from spola.kernels import attention, cross_entropy
from spola.kernels.cross_entropy import Head, summed_cross_entropy, summed_cross_entropy_reference
from spola.kernels.norm import rms_norm, rms_norm_reference
from tests.kernels.comparing import assert_near, assert_same_function, assert_threads_change_no_bit

TYPES = torch.float32, torch.bfloat16, torch.float16


def draw(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(3, 50, 37), (1, 2, 5, 64), (0, 8)])
def test_norm_equals_the_reference(dtype, shape):
    ours, reference = partial(rms_norm, epsilon=0.1, dtype=dtype), partial(rms_norm_reference, epsilon=0.1)
    assert_same_function(ours, reference, draw(shape, shape[-1:], dtype=dtype), dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("samples", "channels"), [(2, 12), (1, 6)])
def test_rope_equals_the_reference(dtype, samples, channels):
    x, cos, sin = draw((2, 3, 7, 12), *[(samples, 7, channels)] * 2, dtype=dtype)
    assert_same_function(attention.apply_rope, attention.apply_rope_reference, [x, cos.detach(), sin.detach()], dtype)


def first_keys(*samples, window=10**9):
    starts = [
        torch.tensor([0, *lengths[:-1]]).cumsum(0).repeat_interleave(torch.tensor(lengths)) for lengths in samples
    ]
    return torch.stack(starts).maximum(torch.arange(len(starts[0])) - window + 1)


SPANS = {
    "packed": first_keys([150], [1, 70, 1, 1, 77]),
    "sliding": first_keys([150], [100, 50], window=9),
    "long": first_keys([1300]),
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("spans", SPANS)
def test_attention_equals_the_reference(unit, dtype, spans):
    (samples, length), options = SPANS[spans].shape, {"first_keys": SPANS[spans], "scale": 0.3}
    heads = 1 if spans == "long" else 2
    inputs = draw(
        (samples, 2 * heads, length, 19), (samples, heads, length, 19), (samples, heads, length, 8), dtype=dtype
    )
    ours = partial(attention.span_attention, **options, dtype=dtype)
    assert_same_function(ours, partial(attention.span_attention_reference, **options), inputs, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_sinks_equals_the_reference(dtype):
    def with_sinks(attend, **options):
        return lambda *inputs: attend(*inputs[:3], SPANS["packed"], 0.3, **options, sinks=inputs[3] * 3)

    inputs = draw((2, 4, 150, 16), *[(2, 2, 150, 16)] * 2, (4,), dtype=dtype)
    ours, reference = with_sinks(attention.span_attention, dtype=dtype), with_sinks(attention.span_attention_reference)
    assert_same_function(ours, reference, inputs, dtype)


def test_a_packed_example_has_the_bits_that_it_has_alone_and_never_reads_its_neighbour():
    inputs = [tensor.detach() for tensor in draw(*[(1, 2, 140, 16)] * 3, dtype=torch.bfloat16)]
    for tensor in inputs:
        tensor[:, :, :41] = torch.nan
    packed = attention.span_attention(*inputs, first_keys([41, 99]), 0.25, torch.bfloat16)
    alone = attention.span_attention(*(x[:, :, 41:] for x in inputs), first_keys([99]), 0.25, torch.bfloat16)
    assert torch.equal(packed[:, :, 41:], alone)


@pytest.mark.parametrize("keys", [[0, 2, 2], [0, 1, 0], [-1, 0, 0], [0, 0]])
def test_keys_that_are_no_spans_never_reach_the_kernel(keys):
    with pytest.raises(ValueError, match="first_keys must be"):
        attention.span_attention(*draw(*[(1, 1, 3, 4)] * 3), torch.tensor([keys]), 1.0, torch.float32)


def loss_of(run, targets, scale=1.0, cap=0.0, **options):
    def call(hidden, weight, narrow, b, own):
        return run(
            Head([(hidden, weight), (narrow, b)], (torch.tensor([3, 2090]), own), scale, cap), targets, **options
        )

    return call


def draw_head(tokens):
    inputs = draw((tokens, 12), (2100, 12), (tokens, 3), (2100, 3), (tokens, 2))
    return inputs, torch.cat([torch.tensor([3, 0, 2099]), torch.randint(2100, (tokens,))])[:tokens]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("tokens", "scale", "cap"), [(45, 0.2, 0.0), (45, 0.3, 2.0), (0, 1.0, 0.0)])
def test_loss_in_chunks_equals_the_reference(unit, monkeypatch, dtype, tokens, scale, cap):
    monkeypatch.setattr(cross_entropy, "LOGITS_BYTES", 2100 * 40)
    inputs, targets = draw_head(tokens)
    ours = loss_of(summed_cross_entropy, targets, scale, cap, dtype=dtype)
    assert_same_function(ours, loss_of(summed_cross_entropy_reference, targets, scale, cap), inputs, dtype)


def test_loss_of_large_logits_is_exact_and_nan_is_not_lost():
    inputs, targets = draw_head(5)
    with torch.no_grad():
        found = loss_of(summed_cross_entropy, targets, 300.0, dtype=torch.float32)(*inputs)
        assert_near(
            found, loss_of(summed_cross_entropy_reference, targets, 300.0)(*(x.double() for x in inputs)), found.dtype
        )
        inputs[1][1000, 0] = torch.nan
        assert loss_of(summed_cross_entropy, targets, dtype=torch.float32)(*inputs).isnan()


def test_threads_change_no_bit(monkeypatch):
    monkeypatch.setenv("SPOLA_CPU_PRODUCTS", _core.units()[-1])
    assert_threads_change_no_bit(partial(rms_norm, epsilon=1e-6, dtype=torch.float32), draw((900, 130), (130,)))
    attend = partial(attention.span_attention, first_keys=SPANS["packed"], scale=0.3, dtype=torch.bfloat16)
    assert_threads_change_no_bit(attend, draw((2, 4, 150, 16), *[(2, 2, 150, 16)] * 2))
    inputs, targets = draw_head(200)
    assert_threads_change_no_bit(loss_of(summed_cross_entropy, targets, dtype=torch.bfloat16), inputs)
