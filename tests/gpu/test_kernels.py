"""The GPU forms of attention, the loss and the experts, against their references on the CPU."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import spola
from spola.kernels import attention_blocks, cross_entropy
from spola.kernels.attention import span_attention_reference
from tests.gpu.conftest import ON_GPUS

pytestmark = [pytest.mark.ranks(1, backend=ON_GPUS), pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])]


def on_both(inputs, dtype):
    """Leaves with equal values, on the GPU in that type and on the CPU in float32."""
    rounded = [tensor.to(dtype) for tensor in inputs]
    return [[one.to(*place, copy=True).requires_grad_() for one in rounded] for place in (["cuda"], [torch.float32])]


def assert_near(results, leaves, dtype):
    """In their values, and in the gradients of their squares."""
    both = ([y, *torch.autograd.grad(y.float().square().sum(), x)] for y, x in zip(results, leaves, strict=True))
    for ours, theirs in zip(*both, strict=True):
        assert (ours.cpu() - theirs).norm() < (1e-4 if dtype == torch.float32 else 0.03) * theirs.norm()


@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_in_blocks_on_the_fused_kernel(dtype, has_sinks):
    torch.manual_seed(0)
    places = torch.arange(1100)
    first_keys = torch.stack([places // 300 * 300, (places - 127).clamp(min=0)])
    inputs = [*(torch.randn(2, heads, 1100, 64) for heads in (4, 2, 2)), *[torch.randn(4) + 3] * has_sinks]
    ours, theirs = on_both(inputs, dtype)
    with mock.patch.object(attention_blocks, "without_plans", partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION)):
        result = attention_blocks.block_attention(*ours[:3], first_keys, 0.1, *ours[3:])
        assert_near(
            [result, span_attention_reference(*theirs[:3], first_keys, 0.1, *theirs[3:])], [ours, theirs], dtype
        )


@pytest.mark.parametrize(("scale", "cap"), [(1.0, 0.0), (0.5, 3.0)])
def test_the_loss_in_several_chunks(dtype, scale, cap):
    torch.manual_seed(0)
    leaves, targets = on_both([torch.randn(512, 8), torch.randn(1000, 8) / 2], dtype), torch.randint(1000, (512,))
    ours, theirs = (cross_entropy.Head([tuple(pair)], scale=scale, cap=cap) for pair in leaves)
    with mock.patch.object(cross_entropy, "GPU_LOGITS_BYTES", 200_000):
        loss = cross_entropy.summed_cross_entropy(ours, targets.cuda(), dtype)
    assert_near([loss, cross_entropy.summed_cross_entropy_reference(theirs, targets)], leaves, dtype)


def test_experts_of_which_one_gets_no_token(dtype):
    torch.manual_seed(0)
    plain, ids = spola.Experts(64, 32, 5), torch.randint(4, (203, 3))
    leaves, both = on_both([torch.randn(203, 64), torch.rand(203, 3)], dtype), [copy.deepcopy(plain).cuda(), plain]
    results = [experts(x, ids.to(x.device), weights) for experts, (x, weights) in zip(both, leaves, strict=True)]
    assert_near(results, [[*own, *experts.parameters()] for own, experts in zip(leaves, both, strict=True)], dtype)
