"""Random layouts, and the shards that they imply, worked out with `torch.chunk` alone."""

import contextlib
import itertools
import math
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from spola.resharding import Layout

REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


def numbered(shape, dtype=torch.float64):
    return torch.arange(1, math.prod(shape) + 1, dtype=dtype).reshape(shape)


@contextlib.contextmanager
def messages():
    """Lists the bytes of each message that this rank sends or receives, as its process group sees them."""
    sizes, kind = [], type(dist.group.WORLD)

    def watched(method):
        return lambda group, tensors, *others: sizes.append(tensors[0].nbytes) or method(group, tensors, *others)

    with mock.patch.multiple(kind, send=watched(kind.send), recv=watched(kind.recv)):
        yield sizes


def as_backend(name):
    """Has the group say that it is of another backend, which decides the collectives that are chosen."""
    return mock.patch.object(dist, "get_backend_config", return_value=f"cpu:{name}")


def chunk(tensor, parts, part, dim):
    chunks = tensor.chunk(parts, dim)
    return chunks[part] if part < len(chunks) else tensor.narrow(dim, 0, 0)


class Case:
    """A mesh and placements. `order` is the order in which the axes split the tensor, as FSDP2 over TP changes it."""

    def __init__(self, mesh, placements, order=None):
        self.mesh = torch.as_tensor(mesh)
        self.plain = list(placements)
        self.order = order or list(range(self.mesh.ndim))
        self.placements = list(placements)
        for position, axis in enumerate(self.order):
            before = [a for a in self.order[:position] if a > axis and placements[a] == placements[axis]]
            if type(placements[axis]) is Shard and (factor := math.prod(self.mesh.shape[a] for a in before)) > 1:
                self.placements[axis] = _StridedShard(placements[axis].dim, split_factor=factor)
        self.ranks = self.mesh.flatten().tolist()
        self.coordinates = dict(zip(self.ranks, itertools.product(*map(range, self.mesh.shape)), strict=True))
        self.layout = Layout(self.mesh, self.placements)
        self.partial_axes = [axis for axis, placement in enumerate(placements) if placement.is_partial()]

    def __repr__(self):
        return f"Case({self.mesh.tolist()}, {self.plain}, {self.order})"

    def shard(self, whole, rank):
        if rank not in self.ranks:
            return whole.new_empty(0)
        coordinate = self.coordinates[rank]
        for axis in self.order:
            placement = self.plain[axis]
            if isinstance(placement, Shard | _StridedShard):
                groups = whole.chunk(getattr(placement, "split_factor", 1), placement.dim)
                parts = [chunk(group, self.mesh.shape[axis], coordinate[axis], placement.dim) for group in groups]
                whole = torch.cat(parts, placement.dim)
        return whole

    def term(self, rank):
        return tuple(self.coordinates[rank][axis] for axis in self.partial_axes)

    def terms(self, shape, dtype=torch.float64):
        """A whole tensor for each position on the Partial axes. All values differ, in no order."""
        sizes = [self.mesh.shape[axis] for axis in self.partial_axes]
        values = torch.randperm(math.prod([*sizes, *shape]), generator=torch.Generator().manual_seed(0))
        # Multiples of the number of terms, so that an average is exact.
        return ((values - len(values) // 2) * math.prod(sizes)).to(dtype).reshape([*sizes, *shape])

    def local(self, terms, rank):
        return self.shard(terms[self.term(rank)], rank) if rank in self.ranks else terms.new_empty(0)

    def value(self, terms):
        for axis in self.partial_axes:
            terms = REDUCE[self.plain[axis].reduce_op](terms, 0).to(terms.dtype)
        return terms

    def assert_holds(self, whole, locals_by_rank):
        """The ranks' local tensors stand for `whole`, and replicas are equal."""
        places = numbered(whole.shape, torch.int64) - 1
        terms = whole.new_zeros([*(self.mesh.shape[axis] for axis in self.partial_axes), whole.numel()])
        shards = {rank: self.shard(places, rank) for rank in self.ranks}
        for rank, local in enumerate(locals_by_rank):
            assert local.dtype == whole.dtype
            assert local.shape == shards[rank].shape if rank in shards else local.numel() == 0
        for rank, shard in shards.items():
            terms[self.term(rank)][shard.flatten()] = locals_by_rank[rank].flatten()
        for rank, shard in shards.items():
            assert torch.equal(terms[self.term(rank)][shard.flatten()], locals_by_rank[rank].flatten())
        assert torch.equal(self.value(terms), whole.flatten())


def random_shape(random):
    return tuple(random.choice([0, *range(1, 10), *range(1, 14)]) for _ in range(random.choice([0, 1, 1, 2, 2, 2, 3])))


def random_mesh(random, world):
    size = random.choice([world, random.randint(1, world)])
    ranks = random.sample(range(world), size)
    mesh_shape = []
    for _ in range(random.randint(0, 2)):
        mesh_shape.append(random.choice([n for n in range(2, size) if size % n == 0] or [1]))
        size //= mesh_shape[-1]
    return torch.tensor(random.choice([ranks, sorted(ranks)])).reshape(*mesh_shape, size)


def random_case(random, mesh, ndim, partial=False):
    choices = [Replicate(), *(Shard(dim) for dim in range(ndim))]
    if partial:
        choices += map(Partial, random.choice([["sum"], ["sum"], ["avg"], ["sum", "avg"], ["max"], ["min"]]))
    placements = [random.choice(choices) for _ in mesh.shape]
    if ndim and random.random() < 0.15:  # A stride that no order of the axes explains, as a view leaves behind.
        placements[random.randrange(mesh.ndim)] = _StridedShard(random.randrange(ndim), split_factor=7)
        return Case(mesh, placements)
    return Case(mesh, placements, random.sample(range(mesh.ndim), mesh.ndim) if random.random() < 0.4 else None)


def random_move(random, world, partial):
    """A shape and two layouts, on meshes that are the same, reshaped, or unrelated in any way."""
    shape, mesh = random_shape(random), random_mesh(random, world)
    other = random.choice([mesh, mesh, mesh.flatten(), mesh.transpose(0, -1), *(random_mesh(random, world),) * 3])
    source = random_case(random, mesh, len(shape), partial and random.random() < 0.8)
    return shape, source, random_case(random, other, len(shape), partial and random.random() < 0.5)
