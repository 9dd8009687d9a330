import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.backend.data import Layout, everywhere, near_and_far, place, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def total(*seeds, **options):
    return sum(values(rank, *seeds, **options) for rank in range(dist.get_world_size()))


def all_reduce(lay, shape, call):
    tensor = lay(values(place()[0], shape=shape))
    call(dist.all_reduce, tensor)
    yield tensor, total(shape=shape)


def reduce(lay, shape, call):
    rank, size = place()
    tensor = lay(values(rank, shape=shape))
    call(dist.reduce, tensor, dst=size - 1)
    yield tensor, total(shape=shape) if rank == size - 1 else values(rank, shape=shape)


def broadcast(lay, shape, call):
    tensor = lay(values(place()[0], shape=shape))
    call(dist.broadcast, tensor, src=place()[1] // 2)
    yield tensor, values(place()[1] // 2, shape=shape)


def all_gather_uneven(lay, shape, call):
    expected = [values(peer, shape=(shape[0] * peer, shape[1])) for peer in range(place()[1])]
    outputs = [lay.empty(*tensor.shape) for tensor in expected]
    call(dist.all_gather, outputs, lay(expected[place()[0]]))
    yield from zip(outputs, expected, strict=True)


def all_gather_into_tensor(lay, shape, call):
    expected = [values(peer, shape=shape) for peer in range(place()[1])]
    output = lay.empty(shape[0] * place()[1], shape[1])
    call(dist.all_gather_into_tensor, output, lay(expected[place()[0]]))
    yield output, torch.cat(expected)


def gather(lay, shape, call):
    rank, size = place()
    outputs = [lay.empty(*shape) for _ in range(size)] if rank == size - 1 else None
    call(dist.gather, lay(values(rank, shape=shape)), outputs, dst=size - 1)
    yield from ((output, values(peer, shape=shape)) for peer, output in enumerate(outputs or []))


def scatter(lay, shape, call):
    rank, size = place()
    output, inputs = lay.empty(*shape), [lay(values(peer, shape=shape)) for peer in range(size)]
    call(dist.scatter, output, inputs if rank == size - 1 else None, src=size - 1)
    yield output, values(rank, shape=shape)


def reduce_scatter_uneven(lay, shape, call):
    rank, size = place()
    shapes = [(shape[0] * ((peer + 1) % 3), shape[1]) for peer in range(size)]
    output = lay.empty(*shapes[rank])
    call(dist.reduce_scatter, output, [lay(values(rank, peer, shape=shapes[peer])) for peer in range(size)])
    yield output, total(rank, shape=shapes[rank])


def reduce_scatter_tensor(lay, shape, call):
    rank, size = place()
    output = lay.empty(*shape)
    call(dist.reduce_scatter_tensor, output, lay(torch.cat([values(rank, peer, shape=shape) for peer in range(size)])))
    yield output, total(rank, shape=shape)


def uneven_parts(shape):
    """What this rank sends to each peer, and what it is to get."""
    rank, size = place()

    def part(source, target):
        return values(source, target, shape=(shape[0] * ((source + 2 * target + 1) % 3), shape[1]))

    return [part(rank, peer) for peer in range(size)], [part(peer, rank) for peer in range(size)]


def all_to_all_uneven(lay, shape, call):
    inputs, expected = uneven_parts(shape)
    outputs = [lay.empty(*tensor.shape) for tensor in expected]
    call(dist.all_to_all, outputs, [lay(tensor) for tensor in inputs])
    yield from zip(outputs, expected, strict=True)


def all_to_all_single_uneven(lay, shape, call):
    inputs, expected = uneven_parts(shape)
    output = lay.empty(*torch.cat(expected).shape)
    call(dist.all_to_all_single, output, lay(torch.cat(inputs)), list(map(len, expected)), list(map(len, inputs)))
    yield output, torch.cat(expected)


def all_to_all_single_in_place(lay, shape, call):
    rank, size = place()
    tensor = lay(torch.cat([values(rank, peer, shape=shape) for peer in range(size)]))
    call(dist.all_to_all_single, tensor, tensor)
    yield tensor, torch.cat([values(peer, rank, shape=shape) for peer in range(size)])


def gather_and_reduce_in_place(lay, shape, call):
    rank, size = place()
    whole = lay(torch.cat([values(rank, peer, shape=shape) for peer in range(size)]))
    ours = whole[rank * shape[0] : (rank + 1) * shape[0]]
    call(dist.reduce_scatter_tensor, ours, whole)
    call(dist.all_gather_into_tensor, whole, ours)
    yield whole, torch.cat([total(peer, shape=shape) for peer in range(size)])


def blocking(function, *args, **kwargs):
    assert function(*args, **kwargs) is None


def in_background(function, *args, **kwargs):
    function(*args, **kwargs, async_op=True).get_future().wait()


CASES = [
    *(all_reduce, reduce, broadcast, all_gather_uneven, all_gather_into_tensor, gather, scatter),
    *(reduce_scatter_uneven, reduce_scatter_tensor, all_to_all_uneven, all_to_all_single_uneven),
    *(all_to_all_single_in_place, gather_and_reduce_in_place),
]


@everywhere
@pytest.mark.parametrize("case", CASES)
def test_result_is_right_in_any_layout_and_nothing_else_is_touched(case):
    runs = [(kind, shape, blocking) for kind in Layout.KINDS for shape in [(0, 3), (1, 1), (7, 11)]]
    runs += [("contiguous", (701, 333), blocking), ("strided", (9, 1031), in_background)]
    runs += [("columns", (701, 333), blocking)] * (case is all_to_all_uneven)  # Only this does not pack them.
    for kind, shape, call in runs:
        lay = Layout(kind)
        for got, expected in case(lay, shape, call):
            assert torch.equal(got, expected), (kind, shape)
        lay.check_guards()


OPS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


@near_and_far
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool], ids=str)
def test_every_op_on_integers(dtype):
    rank, size = place()
    inputs = [(values(peer, shape=(701,), dtype=torch.int64) % 7 - 2).to(dtype) for peer in range(size)]
    for op, function in OPS.items():
        dist.all_reduce(tensor := inputs[rank].clone(), op)
        assert torch.equal(tensor, functools.reduce(function, inputs)), op
    if dtype.is_signed:
        dist.all_reduce(tensor := inputs[rank].clone(), ReduceOp.AVG)
        assert torch.equal(tensor, sum(inputs).div(size, rounding_mode="trunc"))


@near_and_far
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_op_on_floats_rounds_once(dtype):
    rank, size = place()
    # Exact in float32 in any order, while a sum or product in a half type would round at every step.
    inputs = [(values(peer, shape=(20_011,)) % 63 / 8**peer).to(dtype) for peer in range(size)]
    inputs[1][5] = torch.nan
    wide = [tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in inputs]
    expected = {op: functools.reduce(OPS[op], wide) for op in list(OPS)[:4]} | {ReduceOp.AVG: sum(wide) / size}
    for op, result in expected.items():
        dist.all_reduce(tensor := inputs[rank].clone(), op)
        torch.testing.assert_close(tensor, result.to(dtype), rtol=0, atol=0, equal_nan=True)


@near_and_far
@pytest.mark.parametrize("count", [100, 300_000])
def test_all_ranks_get_the_same_bits_on_every_run(count):
    ours = torch.randn(count, generator=torch.Generator().manual_seed(dist.get_rank()))
    runs = [ours.clone() for _ in range(3)]
    for tensor in runs:
        dist.all_reduce(tensor)
    dist.broadcast(first := runs[0].clone(), 0)
    assert all(torch.equal(tensor, first) for tensor in runs)


@pytest.mark.ranks("abac", backend="spola")
def test_reduction_between_hosts_goes_in_segments():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("spola.backend.collectives.cluster._SEGMENT", 8192)
        patch.setattr("spola.backend.collectives.cluster._LEAST_PART", 64)
        for case in (all_reduce, reduce_scatter_uneven):
            assert all(torch.equal(*pair) for pair in case(Layout("contiguous"), (70, 77), blocking))


@near_and_far
def test_unusual_tensors():
    rank, size = place()
    everyone = [torch.complex(values(peer), values(peer, 1)) for peer in range(size)]
    dist.all_reduce(tensor := everyone[rank].clone())
    assert torch.equal(tensor, sum(everyone))
    dist.group.WORLD.broadcast([tensor := everyone[rank].clone().conj()]).wait()
    assert torch.equal(tensor, everyone[0].conj())
    dist.broadcast(tensor := values(rank).to(torch.float8_e5m2), 1)
    assert torch.equal(tensor.float(), values(1).to(torch.float8_e5m2).float())
    dist.all_reduce(tensor := torch.nn.Parameter(values(rank).T))
    assert torch.equal(tensor, total().T)
    dist.all_reduce(tensor := torch.tensor(rank + 1))
    assert tensor == size * (size + 1) // 2
    with torch.inference_mode():
        dist.all_reduce(tensor := values(rank).T, async_op=True).get_future().wait()
    assert torch.equal(tensor, total().T)
    sparse = [values(peer) * (torch.arange(6) < peer)[:, None] for peer in range(size)]
    dist.all_reduce(tensor := sparse[rank].to_sparse(1))
    assert torch.equal(tensor.to_dense(), sum(sparse))


@near_and_far
def test_coalesced_forms():
    rank, size = place()
    dist.all_reduce_coalesced(tensors := [values(rank, 0), values(rank, 1, shape=(3,))])
    assert torch.equal(tensors[0], total(0))
    assert torch.equal(tensors[1], total(1, shape=(3,)))
    outputs = [[torch.empty(6, 5), torch.empty(3)] for _ in range(size)]
    dist.all_gather_coalesced(outputs, [values(rank, 0), values(rank, 1, shape=(3,))])
    assert all(torch.equal(pair[1], values(peer, 1, shape=(3,))) for peer, pair in enumerate(outputs))
    wholes, parts = [torch.empty(size * 2), torch.empty(size * 3)], [torch.empty(2), torch.empty(3)]
    with dist._coalescing_manager():
        for whole, part in zip(wholes, parts, strict=True):
            dist.all_gather_into_tensor(whole, values(rank, shape=part.shape))
    with dist._coalescing_manager(async_ops=True) as manager:
        for whole, part in zip(wholes, parts, strict=True):
            dist.reduce_scatter_tensor(part, whole)
    manager.wait()
    assert all(torch.equal(part, size * values(rank, shape=part.shape)) for part in parts)


@near_and_far
def test_object_forms():
    rank, size = place()
    everyone = [{"rank": peer, "text": "x" * 1000 * peer} for peer in range(size)]
    dist.all_gather_object(gathered := [None] * size, everyone[rank])
    assert gathered == everyone
    dist.gather_object(everyone[rank], gathered := [None] * size if rank == 1 else None, dst=1)
    assert gathered == (everyone if rank == 1 else None)
    dist.broadcast_object_list(sent := [everyone[rank]], src=2)
    assert sent == [everyone[2]]
    dist.scatter_object_list(got := [None], everyone if rank == 0 else None)
    assert got == [everyone[rank]]
    if rank == 0:
        dist.send_object_list(everyone, dst=1)
    elif rank == 1:
        assert dist.recv_object_list(got := [None] * size, src=0) == 0
        assert got == everyone


@pytest.mark.ranks(4, "abac", backend="spola")
def test_subgroups_and_device_meshes():
    rank = dist.get_rank()
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    dist.all_reduce(tensor := values(rank), group=mesh.get_group("rows"))
    assert torch.equal(tensor, values(rank % 2) + values(rank % 2 + 2))
    three = dist.new_group([1, 2, 3])
    if rank:
        assert dist.get_backend(three) == three.name() == "spola"
        dist.broadcast(tensor := values(rank), src=2, group=three)
        assert torch.equal(tensor, values(2))
    for group in (three, *mesh.get_all_groups()):
        dist.destroy_process_group(group)
