"""Collectives that stand in for a plan's sends."""

from random import Random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard

from spola import Layout, plan_reshard, reshard
from spola.memory import pool
from spola.resharding.planner.route import find_route
from spola.resharding.runtime.patterns import recognise
from tests.resharding.cases import Case, as_backend, messages, numbered, random_case, random_mesh, random_shape
from tests.resharding.test_reshard import GRID, LINE, MESHES, from_all, mesh_of, on_two_hosts, spread, wrap

on_spola = pytest.mark.ranks(4, backend="spola")


def assert_moves(moves, **options):
    results = []
    for shape, ranks, source, target in moves:
        x = wrap(source.local(source.terms(shape), dist.get_rank()), ranks, source.placements, shape)
        results.append(reshard(x, mesh_of(ranks), target.placements, **options).to_local())
    for (shape, _, source, target), locals_by_rank in zip(moves, from_all(results), strict=True):
        target.assert_holds(source.value(source.terms(shape)), locals_by_rank)


@on_spola
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("all_to_all", Shard(0), Shard(1)),
        ("all_to_all", Shard(1), Replicate()),
        ("all_gather", Shard(0), Replicate()),
        ("all_reduce", Partial("avg"), Replicate()),
        ("all_reduce", Partial("min"), Replicate()),
        ("reduce_scatter", Partial("sum"), Shard(0)),
        ("reduce_scatter", Partial("max"), Shard(1)),
    ],
)
def test_a_collective_stands_in_where_it_suits(name, old, new):
    shape, moves = (8, 4, 3), []
    for ranks, before, after in ((LINE, [], []), (GRID, [Shard(0)], []), (GRID, [], [Shard(2)])):
        moves.append((shape, ranks, *(Case(ranks, [*before, placement, *after]) for placement in (old, new))))
        assert name in plan_reshard(shape, moves[-1][2].layout, moves[-1][3].layout).patterns
    with as_backend("nccl" if name == "all_gather" else "spola"), messages() as sizes:
        assert_moves(moves, check=False)
    assert not sizes


@on_spola
@on_two_hosts
@pytest.mark.parametrize(("backend", "scratch_bytes"), [("nccl", 1 << 20), ("spola", 1 << 20), ("spola", 256)])
def test_collectives_are_chosen_only_where_they_give_the_same_result(backend, scratch_bytes):
    random, moves = Random(4), []
    while len(moves) < 40:
        shape, ranks = (random.choice([4, 6, 8, 27]), random.randint(1, 9)), random.choice(MESHES[:6])
        source, target = (random_case(random, torch.tensor(ranks), 2, partial=True) for _ in range(2))
        if plan_reshard(shape, source.layout, target.layout).patterns.keys() - {"keep", "slice"}:
            moves.append((shape, ranks, source, target))
    with as_backend(backend):
        assert_moves(moves, scratch_bytes=scratch_bytes)


def test_an_all_to_all_has_one_piece_for_each_peer_on_its_axis_and_none_for_others():
    random, checked = Random(5), 0
    while checked < 150:
        shape, mesh = random_shape(random), random_mesh(random, 12).flatten().sort().values
        mesh = mesh.view(random.choice([n for n in (1, 2, 3, 4) if len(mesh) % n == 0]), -1)
        source, target = (random_case(random, mesh, len(shape)) for _ in range(2))
        route = find_route(shape, source.layout, target.layout)
        axis, patterns = recognise(route)
        checked += bool(patterns)
        for rank in source.ranks if "all_to_all" in [pattern.name for pattern in patterns] else ():
            part = route.passes(rank, None)[0].deliver
            for peers in ([piece.peer for piece in pieces] for pieces in (part.sends, part.receives)):
                assert len(peers) == len(set(peers))
                assert {source.coordinates[peer][1 - axis] for peer in peers} <= {source.coordinates[rank][1 - axis]}


@on_spola
@on_two_hosts
@pytest.mark.parametrize("new", [Shard(1), Replicate()])
def test_an_all_to_all_of_views_that_the_backend_must_pack_keeps_to_the_bound(new):
    whole, rank, packed = numbered((40, 9)), dist.get_rank(), []
    x = wrap(whole.chunk(4)[rank].T.contiguous().T, LINE, [Shard(0)], whole.shape)
    group = mesh_of(LINE).get_group()

    def watched(outputs, inputs, options):
        packed.append(sum(view.nbytes for view in (*outputs, *inputs)))
        return type(group).alltoall(group, outputs, inputs, options)

    with mock.patch.object(group, "alltoall", watched):
        moved = reshard(x, mesh_of(LINE), [new], scratch_bytes=512)
    assert torch.equal(moved.to_local(), Case(LINE, [new]).shard(whole, rank))
    assert 0 < max(packed) <= 512


@on_spola
def test_columns_travel_on_one_host_with_no_scratch_at_all():
    whole = numbered((1030, 4099))  # Results too large for the cache are written past it.
    x = spread(whole, LINE, [Shard(0)])
    with mock.patch.object(pool, "empty", side_effect=pool.empty) as empty:
        columns = reshard(x, mesh_of(LINE), [Shard(1)])
        replicas = reshard(columns, mesh_of(LINE), [Replicate()])
    assert [call.args[0] for call in empty.call_args_list if call.args[1] == whole.dtype] == [
        Layout(LINE, [Shard(1)]).local_shape(whole.shape, dist.get_rank()),
        whole.shape,
    ]
    assert torch.equal(replicas.to_local(), whole)
