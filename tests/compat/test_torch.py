"""What Spola assumes of torch's private names. After an upgrade, a failure here says which one has changed."""

import gc
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from spola.compat import autograd, compiler, distributed, dtensor, profiler, tensors
from spola.compat.distributed import finish_backward


def leaf():
    return torch.ones(2, requires_grad=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_forward_and_its_replay_can_be_told_from_plain_code(reentrant):
    def look(x):
        seen.append((autograd.in_checkpoint(), autograd.in_reentrant_checkpoint(), autograd.in_backward()))
        return x.sin().sin()

    seen = []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            look(leaf())
    checkpoint(look, leaf(), use_reentrant=reentrant).sum().backward()
    assert seen == [(False, False, False)] * 3 + [(True, reentrant, False), (True, False, True)]


def test_nodes_are_numbered_in_the_order_of_the_forward_pass():
    x, seen = leaf(), []
    first = autograd.next_node_number()
    for y in (a := x.sin(), b := a.cos()):
        y.grad_fn.register_prehook(lambda _: seen.append(autograd.running_node_number()))
    b.sum().backward()
    assert seen == [first + 1, first]
    assert autograd.running_node_number() is None


def test_a_callback_that_is_queued_twice_runs_after_all_others():
    def hook(_):
        autograd.at_end_of_backward(lambda: autograd.at_end_of_backward(lambda: order.append("ours")))
        autograd.at_end_of_backward(lambda: order.append(x.grad.tolist()))

    x, order = leaf(), []
    (y := x * 3).register_hook(hook)
    y.sum().backward()
    assert order == [[3, 3], "ours"]


def test_backward_fills_grad_and_autograd_grad_does_not():
    x, seen = leaf(), []
    (y := x * 3).register_hook(lambda _: seen.append(autograd.fills_grad()))
    torch.autograd.grad(y.sum(), x)
    (y := x * 3).register_hook(lambda _: seen.append(autograd.fills_grad()))
    y.sum().backward()
    assert seen == [False, True]


def test_the_compiler_stays_out_of_marked_code():
    class Plain:
        def run(self, x):
            return x.tan()

    @compiler.never_compiled
    class Marked:
        def run(self, x):
            return x.sin()

    graphs, cosine = [], compiler.eager(lambda x: x.cos())
    for function in (Plain().run, Marked().run, lambda x: cosine(x.exp())):
        compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
        assert torch.equal(compiled(torch.ones(2)), function(torch.ones(2)))
    methods = {node.target for graph in graphs for node in graph.graph.nodes if node.op == "call_method"}
    assert methods == {"tan", "exp"}


def test_the_profiler_has_a_switch_and_shows_a_range():
    assert profiler.is_profiling() is getattr(*profiler.SWITCH) is False
    with torch.profiler.profile() as profile, profiler.Range("ours"):
        assert profiler.is_profiling() is True
    assert "ours" in {event.name for event in profile.events()}


@pytest.mark.ranks(2)
@pytest.mark.ranks(2, backend="spola")
def test_a_group_gives_its_store_its_timeout_and_the_renamed_collectives():
    group, rank = dist.new_group(timeout=timedelta(seconds=77)), dist.get_rank()
    assert distributed.timeout_of(group) == 77
    group.set_timeout(timedelta(seconds=55))
    assert distributed.timeout_of(group) == 55
    distributed.store_of(group).set(f"from {rank}", "here")
    assert distributed.store_of(group).get(f"from {1 - rank}") == b"here"
    distributed.all_gather_single(both := torch.empty(2), torch.tensor([rank + 1.0]), group)
    distributed.reduce_scatter_single(own := torch.empty(1), both, group=group)
    assert (both.tolist(), own.item()) == ([1, 2], 2 * rank + 2)


@pytest.mark.ranks(1, backend="spola")
def test_ddps_reducer_keeps_the_work_that_it_is_handed():
    distributed.keep_forward_pass_work()
    model, work = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), dist.all_reduce(torch.ones(1), async_op=True)
    work.wait()
    model.reducer._set_forward_pass_work_handle(work, False)
    work = weakref.ref(work)
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    gc.collect()
    assert work() is not None


@pytest.mark.ranks(2)
def test_a_dtensor_gives_its_part_and_is_made_from_it():
    mesh, known = dist.init_device_mesh("cpu", (2,)), torch.arange(15.0).view(3, 5)
    x, part = distribute_tensor(known, mesh, [Shard(0)]), known.chunk(2)[dist.get_rank()]
    assert torch.equal(dtensor.values(x), part)
    assert dtensor.values(x).data_ptr() == dtensor.local(x).data_ptr()
    spec = dtensor.DTensorSpec(mesh, (Shard(0),), dtensor.TensorMeta(known.shape, known.stride(), known.dtype))
    assert dtensor.spec_of(x) == spec
    assert spec.num_shards == 2
    for made in (
        dtensor.with_spec(part, spec),
        dtensor.like(x, part),
        dtensor.as_part_of((3, 5), part, mesh, [Shard(0)]),
    ):
        assert torch.equal(dtensor.whole(made + 1), known + 1)
    even = distribute_tensor(known[:2], mesh, [Shard(0)])
    assert isinstance(even.redistribute(mesh, [Replicate()], async_op=True).to_local(), dtensor.AsyncCollectiveTensor)
    strided = distribute_tensor(torch.arange(8), mesh, [dtensor.StridedShard(0, split_factor=2)], src_data_rank=None)
    assert strided.to_local().tolist() == [2 * dist.get_rank() + step for step in (0, 1, 4, 5)]


def test_odd_tensors_can_be_told_from_plain_ones():
    plain = torch.ones(3)
    assert [tensors.is_view(x) for x in (plain, plain[1:])] == [False, True]
    assert [tensors.is_immutable_zero(x) for x in (plain, torch._efficientzerotensor(3))] == [False, True]
    assert not tensors.is_in_transform(plain)
    for transform in (torch.func.vmap, torch.func.functionalize):
        assert transform(lambda x: x * tensors.is_in_transform(x))(plain).all()
    assert [part.tolist() for part in tensors.inner_tensors((plain * 2).to_sparse())] == [[[0, 1, 2]], [2, 2, 2]]


def test_a_write_to_many_tensors_is_counted_in_each():
    both = [torch.ones(1), torch.ones(2)]
    tensors.multiply_each(both, 3.0)
    assert [(x.sum().item(), tensors.count_of_writes(x)) for x in both] == [(3, 1), (6, 1)]


def test_a_storage_that_is_kept_in_place_cannot_be_freed():
    storage = (x := torch.arange(4)).untyped_storage()
    kept = [tensors.keep_in_place(storage), tensors.keep_in_place(x.untyped_storage())]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not resizable"):
            storage.resize_(0)
        kept.pop(0)
    storage.resize_(64)
    assert x.tolist() == [0, 1, 2, 3]


def test_a_layer_runs_with_other_parameters_and_keeps_its_own():
    layer, x, other = nn.Linear(2, 2), torch.ones(2), 2 * torch.eye(2)
    before = layer(x)
    assert torch.equal(tensors.with_parameters(layer, weight=other)(x), 2 + layer.bias)
    with tensors.swapped_parameters(layer, {"weight": other, "bias": None}):
        assert layer(x).tolist() == [2, 2]
    assert torch.equal(layer(x), before)


def test_wrappers_keep_their_module_under_these_names():
    layer = nn.Linear(1, 1)
    assert dict(torch.compile(layer).named_children()) == {tensors.COMPILED_CHILD: layer}
    assert dict(checkpoint_wrapper(layer).named_children()) == {tensors.CHECKPOINTED_CHILD: layer}


def test_trees_are_walked_and_operations_seen():
    class Seeing(tensors.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    tree, seen = {"a": [torch.ones(1), "text"]}, []
    with Seeing():
        assert tensors.tree_leaves(tensors.tree_map_only(torch.Tensor, torch.neg, tree))[1] == "text"
    assert seen == [torch.ops.aten.neg.default]
    assert tensors.tree_any_only(torch.Tensor, torch.is_floating_point, tree)


def test_a_wrapper_tensor_has_a_shape_without_memory_and_sees_every_operation():
    class Wrapper(torch.Tensor):
        __torch_function__ = tensors.without_torch_function

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return torch.tensor(7)

    wrapper = tensors.make_wrapper(Wrapper, (1 << 30, 1 << 30), dtype=torch.bool)
    assert (wrapper.shape[0], type(wrapper.sum()), wrapper.sum()) == (1 << 30, torch.Tensor, 7)


def test_a_copy_and_a_reshape_reach_a_subclass_under_these_names():
    class Recorder(tensors.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen = []
    with Recorder():
        torch.ones(2, 3).double().T.reshape(-1)
    assert {tensors.TO_COPY, tensors.UNSAFE_VIEW} <= set(seen)


@pytest.mark.ranks(2)
def test_fsdp_reduces_the_gradients_that_it_has_held_back():
    layer = fully_shard(torch.nn.Linear(2, 2, bias=False), mesh=init_device_mesh("cpu", (2,)))
    layer.set_requires_gradient_sync(False)
    layer(torch.full((1, 2), 1.0 + dist.get_rank())).sum().backward()
    assert layer.weight.grad is None
    layer.set_requires_gradient_sync(True)
    finish_backward(layer)
    assert layer.weight.grad.to_local().tolist() == [[1.5, 1.5]]
