"""Compares a kernel and its gradients with a reference in float64."""

import contextlib

import torch

from spola.kernels.grouped.linear import project
from spola.kernels.grouped.projection import Projection

TOLERANCES = {torch.float32: 3e-6, torch.float16: 5e-3, torch.bfloat16: 2e-2}


def assert_near(found, exact, dtype):
    """By the largest error over the largest value, which one misplaced element would break."""
    assert found.shape == exact.shape
    if exact.numel():
        assert (found.double() - exact).abs().max() <= TOLERANCES[dtype] * exact.abs().max()


def assert_same_function(ours, reference, inputs, dtype):
    """Both take the `inputs`. Those that require a gradient are compared in that too."""
    wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    found, exact = ours(*inputs), reference(*wide)
    assert_near(found.detach(), exact.detach(), dtype)
    grad = torch.randn(found.shape).to(found.dtype)
    found.backward(grad)
    exact.backward(grad.double())
    for tensor, twin in zip(inputs, wide, strict=True):
        if twin.requires_grad:
            assert_near(tensor.grad, twin.grad, dtype)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def with_gradients(function, inputs):
    result = function(*inputs)
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)
    return [result, *torch.autograd.grad(result, inputs, grad)]


def assert_threads_change_no_bit(function, inputs):
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(with_gradients(function, inputs))
    assert all(map(torch.equal, *results))


def saved_bytes(function, leaving_out=()):
    """The memory that `function()` keeps for backward."""
    storages = set()

    def pack(tensor):
        storages.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(map(len, storages - {tensor.untyped_storage() for tensor in leaving_out}))


def grouped_linear(rows, counts, weight, bias=None):
    return project(rows, counts, Projection(weight, bias))
