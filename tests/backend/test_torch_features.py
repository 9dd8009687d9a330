"""torch's own distributed features run on the backend unchanged."""

import copy
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.backend.data import near_and_far, place, values
from tests.ranks import Ranks


def new_model(seed=0, sparse=False):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(11, 7, sparse=sparse), torch.nn.Linear(7, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3)
    return torch.nn.Sequential(*layers)


def check_training(model, parameters):
    """Three steps, beside one process that sees all the data."""
    (rank, size), alone = place(), new_model()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, alone)]
    for step in range(3):
        batches = values(step, shape=(size, 4), dtype=torch.int64) % 11
        for trained, batch, optimizer in zip((model, alone), (batches[rank], batches), optimizers, strict=True):
            optimizer.zero_grad()
            trained(batch).square().mean().backward()
            optimizer.step()
    assert_close(parameters(), list(alone.parameters()))


@near_and_far
@pytest.mark.parametrize("variant", ["plain", "find unused", "hook", "sparse"])
def test_ddp(variant):
    model = new_model(dist.get_rank(), sparse=variant == "sparse")
    model = DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=variant == "find unused")
    if variant == "hook":
        model.register_comm_hook(None, allreduce_hook)
    check_training(model, lambda: list(model.parameters()))


def train_while_rank_1_leaves():
    model = DistributedDataParallel(new_model())
    if dist.get_rank() == 1:
        return dist.destroy_process_group()
    model(torch.arange(3)).sum().backward()


def test_ddp_names_a_peer_that_is_gone():
    with Ranks(2, "spola") as ranks:
        failure, _ = ranks.attempt(train_while_rank_1_leaves)
    assert "Rank 1 has left" in failure.message


@near_and_far
def test_fsdp2():
    model, mesh = new_model(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    check_training(model, lambda: [parameter.full_tensor() for parameter in model.parameters()])


@near_and_far
def test_dtensor():
    (rank, size), mesh = place(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    whole = values(0, shape=(2 * size + 1, size))
    sharded = distribute_tensor(whole if rank == 0 else torch.zeros_like(whole), mesh, [Shard(0)])
    assert torch.equal(sharded.redistribute(mesh, [Shard(1)]).to_local(), whole[:, rank : rank + 1])
    assert torch.equal((sharded.T @ sharded).full_tensor(), whole.T @ whole)
    partial = DTensor.from_local(whole * (rank + 1), mesh, [Partial("max")])
    assert torch.equal(partial.redistribute(mesh, [Replicate()]).to_local(), torch.maximum(whole, whole * size))


@pytest.mark.ranks(2, backend="spola")
def test_functional_collectives_under_torch_compile():
    def mix(x):
        x = functional.all_reduce(x * 2, "sum", dist.group.WORLD)
        x = functional.all_gather_tensor(x + dist.get_rank(), 0, dist.group.WORLD)
        x = functional.all_to_all_single(x * (dist.get_rank() + 1), None, None, dist.group.WORLD)
        return functional.reduce_scatter_tensor(x, "max", 0, dist.group.WORLD) + 1

    rank, summed = dist.get_rank(), 2 * (values(0) + values(1))
    got = torch.compile(mix, backend="aot_eager", fullgraph=True)(values(rank))
    assert torch.equal(got, (summed + 1) * (rank + 1) + 1)


@near_and_far
def test_distributed_checkpoints_with_async_save(tmp_path):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    state = {"weight": distribute_tensor(values(0), mesh, [Shard(0)])}
    dcp.save(state, checkpoint_id=tmp_path / "now")
    dcp.async_save(copy.deepcopy(state), checkpoint_id=tmp_path / "later").result()
    for name in ("now", "later"):
        loaded = {"weight": distribute_tensor(torch.zeros(6, 5), mesh, [Shard(1)])}
        dcp.load(loaded, checkpoint_id=tmp_path / name)
        assert torch.equal(loaded["weight"].full_tensor(), values(0))


@pytest.mark.ranks(2, backend="spola")
def test_what_torch_does_not_allow_is_a_clear_error():
    if torch.__version__ < "2.14":
        with pytest.raises(ValueError, match="only implemented for GLOO"):
            dist.monitored_barrier()
    with pytest.raises(ValueError, match="got a DTensor"):
        dist.group.WORLD.allreduce([DTensor.from_local(values(0), dist.init_device_mesh("cpu", (2,)))])


@pytest.mark.ranks(2, backend="spola")
def test_compiled_code_may_call_the_group_between_its_graphs():
    model = new_model(dist.get_rank())
    model.register_buffer("steps", torch.zeros(1))  # DDP broadcasts it inside the compiled call.
    check_training(torch.compile(DistributedDataParallel(model), backend="eager"), lambda: list(model.parameters()))

    @torch.compile(backend="eager")
    def swap(x):
        work = dist.irecv(theirs := torch.empty_like(x), 1 - dist.get_rank())
        dist.send(x * 2, 1 - dist.get_rank())
        work.wait()
        dist.barrier()
        return theirs + 1

    assert torch.equal(swap(values(dist.get_rank())), values(1 - dist.get_rank()) * 2 + 1)


@pytest.mark.ranks(2, backend="spola")
def test_calls_show_in_the_profiler():
    with torch.profiler.profile() as profile:
        dist.all_reduce(values(0))
        dist.all_gather_into_tensor(torch.empty(2), torch.ones(1))
        dist.broadcast(values(0), 0, async_op=True).wait()
    assert {"spola::all_reduce", "spola::all_gather", "spola::broadcast"} <= {event.name for event in profile.events()}


@pytest.mark.ranks(2)
@pytest.mark.ranks(2, backend="spola")
def test_the_groups_own_methods_take_their_short_forms_as_on_gloo():
    group, rank, both, most = dist.group.WORLD, dist.get_rank(), [values(0), values(1)], dist.ReduceOp.MAX
    for call, expected in [
        (lambda x: group.allreduce(x), sum(both)),
        (lambda x: group.allreduce(x, most), torch.maximum(*both)),
        (lambda x: group.allreduce([x], op=most), torch.maximum(*both)),
        (lambda x: group.broadcast(x, 1), both[1]),
        (lambda x: group.broadcast(x, root=1), both[1]),
        (lambda x: group.reduce(x, 1), sum(both) if rank == 1 else None),
        (lambda x: group.reduce(x, root=1, op=most), torch.maximum(*both) if rank == 1 else None),
        (lambda x: group.allgather([x.clone(), x], x.clone()), both[1]),
        (lambda x: group.gather([x, x.clone()] if rank == 1 else [], x.clone(), 1), both[0]),
        (lambda x: group.scatter(x, both[::-1] if rank == 1 else [], 1), both[1 - rank]),
        (lambda x: group.reduce_scatter(x, both), 2 * both[rank]),
        (lambda x: group.barrier(timeout=timedelta(seconds=60)), both[rank]),
    ]:
        call(tensor := values(rank)).wait()
        assert expected is None or torch.equal(tensor, expected)


@pytest.mark.ranks(2, backend="spola")
def test_the_calls_that_torch_2_14_adds():
    group, rank, options = dist.group.WORLD, dist.get_rank(), dist.GatherOptions()
    options.rootRank, gathered = 1, torch.zeros(3, 2).T
    if torch.__version__ < "2.14":
        group.monitored_barrier()
        group.gather_single(gathered, torch.arange(3.0) + 10 * rank, options).wait()
    else:
        dist.monitored_barrier()
        dist.gather_single(torch.arange(3.0) + 10 * rank, gathered, dst=1)
    assert gathered.tolist() == ([[0, 1, 2], [10, 11, 12]] if rank == 1 else [[0] * 3] * 2)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch reads the entry point from 2.14 on")
def test_the_backend_needs_no_import():
    code = "import torch.distributed as d; d.init_process_group('spola', store=d.HashStore(), rank=0, world_size=1)"
    subprocess.run([sys.executable, "-c", f"{code}; d.barrier()"], check=True)


@near_and_far
def test_ddp_joins_ranks_that_have_fewer_batches():
    rank, size = place()
    model, alone = DistributedDataParallel(new_model()), new_model()
    with model.join(divide_by_initial_world_size=False):
        for step in range(rank + 1):
            model(values(step, rank, shape=(4,), dtype=torch.int64) % 11).square().mean().backward()
            gradient = model.module[1].weight.grad.clone()
            model.zero_grad()
    last = torch.stack([values(rank, peer, shape=(4,), dtype=torch.int64) % 11 for peer in range(rank, size)])
    alone(last).square().mean().backward()
    assert_close(gradient, alone[1].weight.grad)
