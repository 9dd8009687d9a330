"""How often the host would wait for a GPU, counted without one."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import spola
from spola.exchange.transports import handshake
from tests.exchange.devices import pack_as_larger_groups_do
from tests.exchange.oracle import Batch, apply_experts, batches, layer, make, place, same_bits
from tests.kernels.comparing import grouped_linear

WAY = ("collective", "triton")
aten = torch.ops.aten


class Reads(TorchDispatchMode):
    """Sees the operations that need a tensor's values on the host, in backward too."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        if reads and "output_size" not in kwargs:
            self.seen.append(str(function))
        return function(*args, **kwargs)


@contextmanager
def waits():
    """Also sees the reads that are no operations, and tensors made from Python's values, which wait as well."""
    seen = []

    def spies(owner, *names):
        def spy(name, real):
            return lambda *args, **kwargs: seen.append(name) or real(*args, **kwargs)

        return mock.patch.multiple(owner, **{name: spy(name, getattr(owner, name)) for name in names})

    with Reads(seen), spies(Tensor, "tolist", "numpy", "new_tensor"), spies(torch, "tensor", "as_tensor"):
        yield seen


def test_the_count_sees_each_kind_of_wait():
    x = torch.arange(4.0, requires_grad=True)
    y, ids = x[x > 1].sum(), torch.arange(4)
    for call in [
        lambda: ids.tolist(),
        lambda: ids.numpy(),
        ids.bincount,
        y.item,
        y.backward,
        lambda: ids.new_tensor([1]),
    ]:
        with waits() as seen:
            call()
        assert seen, call


@pytest.mark.ranks(1)
@pytest.mark.parametrize("capacity", [None, 64])
def test_the_gpu_tests_can_make_one_rank_use_its_groups_all_to_all(capacity):
    (ours,), exchange = batches([9], 32, 3, 4), spola.Exchange(4, transport="collective")
    pack_as_larger_groups_do(exchange, ours, capacity=capacity)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sends:
        routed = exchange.dispatch(ours.x, ours.ids, capacity=capacity)
        assert_close(exchange.combine(routed.rows, routed), ours.x * (ours.ids >= 0).sum(1, keepdim=True))
    assert sends.call_count == (3 if capacity else 4)


def as_among_gpus():
    return mock.patch.object(handshake, "reads_are_free", return_value=False)


def step(exchange, x, ids, weights, matrices, **options):
    """Dispatch, and a function for all the rest of a layer's forward and backward."""
    routed = exchange.dispatch(x, ids, weights if "quant" in options else None, mask=ids[:, 0] != 1, **options)

    def finish():
        rows = grouped_linear(routed.dequantize(), routed.counts, matrices)
        assert len(routed.origin) == len(rows)
        if routed.weights is None:
            return torch.autograd.grad(exchange.combine(rows, routed, weights).sum(), [x, weights, matrices])
        return torch.autograd.grad(
            exchange.combine(rows * routed.weights[:, None], routed).sum(), [x, weights, matrices]
        )

    return finish


def inputs(device):
    """Every option at once: replicas, a shared expert, a mask, and then `options`."""
    placement = [list(range(5))] if place()[1] == 1 else [[0, 1, 2, 4], [2, 3]]
    exchange = make(4, WAY, shared_experts=1, placement=placement)
    ours = batches([5, 3], 16, 2, 4)[place()[0]]
    matrices = torch.ones(len(exchange.local_experts), 16, 16)
    x, weights, matrices = (tensor.to(device).requires_grad_() for tensor in (ours.x, ours.weights, matrices))
    options = {"align": 4, "quant": spola.Quant("int8", smooth=torch.ones(5, 16, device=device))}
    return (exchange, x, ours.ids.to(device), weights, matrices), options


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("capacity", [None, 40], ids="triton-capacity-{}".format)
def test_a_layer_waits_once_in_dispatch_and_never_with_a_capacity(capacity):
    with as_among_gpus():
        arguments, options = inputs("cpu")
        step(*arguments, capacity=capacity)
        for each in ({}, options):
            with waits() as seen:
                finish = step(*arguments, capacity=capacity, **each)
                assert len(seen) == (capacity is None), seen
                seen.clear()
                finish()
                assert not seen


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("capacity", [None, 40], ids="triton-capacity-{}".format)
def test_a_layer_runs_on_a_device_that_cannot_be_read(capacity):
    """Meta tensors refuse any read, and to mix with the CPU's. Only the one read of the sizes is stood in for."""
    sizes = np.array([[4, 3, 0, 1, 1, 1, 1]] * 2)
    (exchange, *tensors), options = inputs("meta")
    with (
        mock.patch("triton.runtime.interpreter.InterpretedFunction.run"),
        mock.patch.object(dist, "all_to_all_single"),
        mock.patch.object(
            handshake.Handshakes, "exchange", side_effect=lambda _, flags, __: handshake.Reply(flags, sizes, sizes)
        ) as hold,
        mock.patch.object(Tensor, "tolist", return_value=[2] * 5 + [0]) as tolist,
    ):
        for each in ({}, options):
            gradients = step(exchange, *tensors, capacity=capacity, **each)()
            assert [(grad.is_meta, grad.shape) for grad in gradients] == [(True, tensors[i].shape) for i in (0, 2, 3)]
    assert hold.call_count + tolist.call_count == (0 if capacity else 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("capacity", [None, 40])
def test_among_gpus_a_rank_that_needs_no_gradient_still_joins_backward(capacity):
    ours, first = batches([9], 16, 2, 4)[dist.get_rank()], dist.get_rank() == 0
    alone = Batch(ours.x.clone().requires_grad_(), ours.ids, ours.weights.clone().requires_grad_())
    with as_among_gpus():
        exchange = spola.Exchange(4, transport="collective")
        routed = exchange.dispatch(ours.x.requires_grad_(first), ours.ids, capacity=capacity)
    y = exchange.combine(apply_experts(exchange, routed), routed, ours.weights.requires_grad_(first))
    assert same_bits(y, layer(alone))
    y.sum().backward()
    layer(alone).sum().backward()
    if first:
        assert_close((ours.x.grad, ours.weights.grad), (alone.x.grad, alone.weights.grad))


@pytest.mark.ranks(2)
def test_among_gpus_dispatch_refuses_on_every_rank_and_the_other_calls_on_their_own():
    x, ids, odd = torch.ones(3, 4), torch.zeros(3, 1, dtype=torch.int64), dist.get_rank() == 1
    with as_among_gpus():
        exchange = spola.Exchange(2, transport="collective")
        for bad, message in [(ids + 7, "holds 7 on rank 1"), (ids.float(), "rank 1, expert_ids is float32")]:
            with pytest.raises(ValueError, match=message):
                exchange.dispatch(x, bad if odd else ids)
        routed = exchange.dispatch(x, ids)
        if odd:
            with pytest.raises(ValueError, match="rows is a NoneType"):
                exchange.combine(None, routed)
            with pytest.raises(ValueError, match="capacity is 0"):
                exchange.dispatch(x, ids, capacity=0)
        routed = exchange.dispatch(x, ids, capacity=8, align=1 + odd)
        assert exchange.combine(routed.rows, routed).isnan().all()
    with pytest.raises(ValueError, match="Rank 1 gave dispatch other arguments than rank 0"):
        exchange.check()
