"""`reshard`, `reshard_into` and `Plan.run` on real ranks."""

from functools import cache
from random import Random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from spola import Layout, plan_reshard, reshard, reshard_into
from tests.resharding.cases import Case, messages, numbered, random_case, random_shape

LINE, GRID = (0, 1, 2, 3), ((0, 1), (2, 3))
MESHES = [LINE, GRID, (3, 1, 0, 2), ((0, 2), (1, 3)), (((0,), (1,)), ((2,), (3,))), (0, 1), (2, 3), (1, 2, 3), (2,)]


def on_four_ranks(test):
    return pytest.mark.ranks(4)(pytest.mark.ranks(4, backend="spola")(test))


on_two_hosts = pytest.mark.ranks("aabb", backend="spola")


@cache
def mesh_of(ranks):
    return DeviceMesh("cpu", torch.tensor(ranks))


def wrap(local, ranks, placements, shape):
    stride = torch.empty(shape).stride()
    if not shape and not local.numel():
        local = local.new_zeros(())  # from_local takes a scalar's shape from its local tensor.
    return DTensor.from_local(local, mesh_of(ranks), placements, shape=torch.Size(shape), stride=stride)


def spread(whole, ranks, placements):
    return wrap(Case(ranks, placements).shard(whole, dist.get_rank()).clone(), ranks, placements, whole.shape)


def from_all(results):
    """For each of this rank's results, that of every rank."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, results)
    return list(zip(*gathered, strict=True))


def random_moves(seed, count):
    random = Random(seed)
    for _ in range(count):
        shape, old = random_shape(random), random.choice(MESHES)
        new = random.choice([old, *random.choices(MESHES, k=2)])
        cases = [random_case(random, torch.tensor(ranks), len(shape), random.random() < 0.5) for ranks in (old, new)]
        yield shape, old, new, *cases


@on_four_ranks
def test_slicing_a_replicated_tensor_sends_nothing():
    rank, whole = dist.get_rank(), numbered((4, 8))
    source = Layout.from_dims_mapping(LINE, [-1, -1])
    for mapping, expected in (([0, -1], whole[rank : rank + 1]), ([-1, 0], whole[:, 2 * rank : 2 * rank + 2])):
        plan = plan_reshard((4, 8), source, Layout.from_dims_mapping(LINE, mapping))
        assert [plan.received(peer) + plan.sent(peer) for peer in LINE] == [0] * 4
        assert torch.equal(plan.run(whole), expected)
        with messages() as sizes:
            assert torch.equal(plan.run(whole), expected)
        assert not sizes, "the ranks compared this plan again"


@on_four_ranks
@on_two_hosts
def test_random_reshards_and_their_gradients_are_slices_of_known_tensors():
    rank, moves, results = dist.get_rank(), list(random_moves(0, 120)), []
    for shape, old, new, source, target in moves:
        x = wrap(source.local(source.terms(shape), rank), old, source.placements, shape).requires_grad_()
        y = reshard(x, mesh_of(new), target.placements)
        assert (y.shape, y.device_mesh, list(y.placements)) == (shape, mesh_of(new), target.placements)
        whole = [Replicate() if placement.is_partial() else placement for placement in target.placements]
        (gradient,) = torch.autograd.grad(y, x, wrap(target.shard(numbered(shape), rank), new, whole, shape))
        assert gradient.device_mesh == x.device_mesh
        assert torch.equal(gradient.to_local(), source.shard(numbered(shape), rank)), (shape, source, target)
        results.append(y.to_local().detach())
    for (shape, _, _, source, target), locals_by_rank in zip(moves, from_all(results), strict=True):
        target.assert_holds(source.value(source.terms(shape)), locals_by_rank)


@on_four_ranks
def test_a_random_state_dict_arrives_whole_in_any_order_of_keys():
    rank, moves, sources, targets = dist.get_rank(), list(random_moves(1, 150)), {}, {}
    for index, (shape, old, new, source, target) in enumerate(moves):
        sources[f"w{index}"] = wrap(source.local(source.terms(shape), rank), old, source.placements, shape)
        targets[f"w{index}"] = wrap(target.shard(torch.ones(shape), rank), new, target.placements, shape)
    reshard_into(targets, dict(Random(rank).sample(list(sources.items()), len(sources))), scratch_bytes=8192)
    results = from_all([tensor.to_local().clone() for tensor in targets.values()])
    for (shape, _, _, source, target), locals_by_rank in zip(moves, results, strict=True):
        target.assert_holds(source.value(source.terms(shape)).float(), locals_by_rank)


@on_four_ranks
def test_a_state_dict_travels_packed_in_the_narrower_type_and_reuses_its_plans():
    wholes = {f"layer{size}": numbered((4, size), torch.float32) for size in range(1, 41)}
    sources = {key: torch.nn.Parameter(spread(whole, (0, 1), [Shard(0)])) for key, whole in wholes.items()}
    targets = {key: spread(0 * whole.bfloat16(), (2, 3), [Replicate()]) for key, whole in wholes.items()}
    targets = {key: torch.nn.Parameter(tensor) for key, tensor in targets.items()}
    reshard_into(targets, sources)
    with messages() as sizes, mock.patch.object(Layout, "__init__", None):
        reshard_into(targets, sources)
    assert sizes[6:] == [sum(w.numel() for w in wholes.values())] * 2, "after a header to and from each peer"
    for key, whole in wholes.items():
        assert torch.equal(
            targets[key].to_local(), Case((2, 3), [Replicate()]).shard(whole, dist.get_rank()).bfloat16()
        )


@on_four_ranks
def test_tied_targets_get_a_pending_sum_once():
    pending = wrap(numbered((4, 3)) * dist.get_rank(), LINE, [Partial()], (4, 3))
    tied = spread(torch.zeros(4, 3), LINE, [Replicate()])
    reshard_into({"input": tied, "output": tied}, {"input": pending, "output": pending})
    assert torch.equal(tied.to_local(), 6 * numbered((4, 3), torch.float32))


@on_four_ranks
def test_replicas_of_a_wider_type_all_get_the_unrounded_sum():
    pending = wrap(torch.full((8,), 1 if dist.get_rank() else 256).bfloat16(), LINE, [Partial()], (8,))
    wide = spread(torch.zeros(8), LINE, [Replicate()])
    reshard_into({"sum": wide}, {"sum": pending})
    assert wide.to_local().tolist() == [259] * 8


@on_four_ranks
def test_an_outsider_hears_the_type_on_every_run_of_a_plan_that_sends_nothing():
    plan = plan_reshard((3,), Layout([0], [Replicate()]), Layout(LINE, [Partial()]))
    for _ in range(2):
        assert plan.run(torch.empty(0) if dist.get_rank() else torch.arange(3)).dtype == torch.int64


@on_four_ranks
def test_large_tensors_go_in_several_rounds_behind_the_first_message():
    rank, shape = dist.get_rank(), (1030, 1027)
    whole = numbered(shape)
    for old, new in ((Shard(0), Shard(1)), (Shard(1), Replicate()), (Partial(), Shard(1)), (Partial(), Replicate())):
        source, target = Case((0, 1), [old]), Case((1, 0), [new])
        moved = plan_reshard(shape, source.layout, target.layout).run(source.shard(whole, rank), scratch_bytes=12 << 20)
        assert torch.equal(moved, target.shard(whole * (1 + old.is_partial()), rank))


@on_four_ranks
def test_parameters_under_fsdp_and_tensor_parallelism_reach_any_layout():
    mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), numbered((7, 3))
    module = torch.nn.Linear(3, 7, bias=False)
    module.weight = torch.nn.Parameter(distribute_tensor(whole, mesh["tp"], [Shard(0)], src_data_rank=None))
    columns = reshard(module.weight, mesh["tp"], [Shard(1)])
    assert torch.equal(columns.to_local(), whole.chunk(2, 1)[dist.get_rank() % 2])
    fully_shard(module, mesh=mesh["dp"])
    moved = reshard(module.weight.detach(), mesh_of((1, 2, 3)), [Shard(-1)])
    assert torch.equal(moved.to_local(), Case((1, 2, 3), [Shard(1)]).shard(whole, dist.get_rank()))


@on_four_ranks
def test_results_are_ordinary_dtensors_for_torchs_operations_and_autograd():
    a, b = numbered((6, 8)).requires_grad_(), numbered((8, 5)) - 20
    x = spread(a.detach(), LINE, [Shard(0)]).requires_grad_()
    # The gradient of a replicated input to a sharded product arrives as Partial.
    product = reshard(x, mesh_of(GRID), [Shard(-1), Replicate()]) @ spread(b, GRID, [Shard(0), Shard(1)])
    assert product.placements[0] == Partial()
    loss = reshard(product, mesh_of(LINE), [Shard(1)]).square().sum().full_tensor()
    expected = (a @ b).square().sum()
    (gradient,), (expected_gradient,) = torch.autograd.grad(loss, x), torch.autograd.grad(expected, a)
    assert (loss, gradient.placements) == (expected, (Shard(0),))
    assert torch.equal(gradient.full_tensor(), expected_gradient)
    pending = x.detach().redistribute(placements=[Replicate()], async_op=True)
    assert torch.equal(
        reshard(pending, mesh_of(LINE), [Shard(1)]).t().contiguous().view(-1).full_tensor(), a.T.flatten()
    )


@on_four_ranks
def test_a_gradient_crosses_to_a_disjoint_mesh_whatever_layout_it_takes():
    rank, whole = dist.get_rank(), numbered((4, 3))
    x = spread(whole, (0, 1), [Shard(0)]).requires_grad_()
    y = reshard(x, mesh_of((2, 3)), [Replicate()])
    (y.to_local(grad_placements=[Partial()] if rank > 1 else None).square().sum() * rank).backward()
    assert torch.equal(x.grad.to_local(), Case((0, 1), [Shard(0)]).shard(10 * whole, rank))
    total = reshard(y.detach().sum(), mesh_of(LINE), [Replicate()])  # Outsiders hold a zero in place of a scalar.
    assert total.to_local() == whole.sum()


@on_four_ranks
def test_run_gives_outsiders_the_sources_type_and_a_second_derivative():
    rank, whole = dist.get_rank(), numbered((5, 3))
    source, target = Case((0, 1), [Shard(0)]), Case((1, 2), [Shard(1)])
    plan = plan_reshard(whole.shape, source.layout, target.layout)
    if rank == 3:  # In neither mesh, so the others do not wait for it.
        assert plan.run(torch.empty(0)).shape == (0,)
        return
    moved = plan.run(source.shard(whole, rank).requires_grad_() if rank < 2 else torch.empty(0))
    assert (moved.dtype, moved.requires_grad) == (torch.float64, True)
    assert torch.equal(moved, target.shard(whole, rank))
    local = source.shard(whole, rank).requires_grad_()
    (first,) = torch.autograd.grad(plan.run(local).pow(3).sum(), local, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), local)
    assert torch.equal(first, 3 * local**2)
    assert torch.equal(second, 6 * local)


@on_four_ranks
def test_meshes_hold_ranks_of_the_group_that_is_given():
    group, whole = dist.new_group([1, 3]), numbered((4, 6))
    plan = plan_reshard(whole.shape, Layout([0, 1], [Shard(0)]), Layout([1, 0], [Shard(1)]))
    if dist.get_rank() % 2:
        assert torch.equal(plan.run(whole.chunk(2)[group.rank()], group), whole.chunk(2, 1)[1 - group.rank()])
    else:
        with pytest.raises(ValueError, match="not in the group"):
            plan.run(whole, group)


@on_four_ranks
def test_any_dtype_and_any_strides_move():
    rank, source, target = dist.get_rank(), Case(LINE, [Shard(0)]), Case(LINE, [Shard(1)])
    numbers = numbered((9, 6), torch.float32)
    wholes = [numbers.to(dtype) for dtype in (torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.int64)]
    wholes += [numbers % 3 == 0, (numbers * (1 + 2j)).conj(), numbers.view(6, 9).T, numbers[:, :1].expand(9, 6)]
    for whole in wholes:
        for other in (target, Case(LINE, [Replicate()])):
            moved = plan_reshard(whole.shape, source.layout, other.layout).run(source.shard(whole, rank))
            assert (moved.dtype, moved.tolist()) == (whole.dtype, other.shard(whole, rank).tolist())


@pytest.mark.ranks(2, backend="spola")
def test_a_compiled_function_may_reshard_and_the_profiler_names_the_call():
    whole, pair = numbered((4, 6)), (0, 1)
    x, mesh = spread(whole, pair, [Shard(0)]).requires_grad_(), mesh_of(pair)
    compiled = torch.compile(lambda x: reshard(x * 2, mesh, [Shard(1)]).square(), backend="eager")
    compiled(x).full_tensor().sum().backward()
    assert torch.equal(x.grad.full_tensor(), 8 * whole)
    with torch.profiler.profile() as profile:
        reshard_into({"x": x}, {"x": reshard(x, mesh, [Shard(1)])})
    assert {"spola::reshard", "spola::reshard_into"} <= {event.name for event in profile.events()}


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


@on_four_ranks
def test_no_rank_builds_the_whole_tensor():
    rank, whole = dist.get_rank(), numbered((64, 64))
    for source in (Case(LINE, [Shard(0)]), Case(GRID, [Shard(0), Partial()])):
        for target in (Case(LINE, [Shard(1)]), Case(GRID, [Shard(1), Replicate()]), Case((3, 0), [Shard(0)])):
            local = source.shard(whole, rank).clone()
            with LargestTensor() as largest:
                plan_reshard(whole.shape, source.layout, target.layout).run(local)
            assert 0 < largest.nbytes <= whole.nbytes / 2
