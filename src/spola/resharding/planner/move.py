"""The one rule: intersect what each rank holds with what each needs. Pure, and one rank's part at a time."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from spola.resharding.planner.layout import Split

Region = tuple[range, ...]  # A box of the whole tensor.
ShardIndex = tuple[int, ...]  # A shard's position along each tensor dimension.


class Transfer(NamedTuple):
    """A region that goes to or comes from `peer`."""

    peer: int
    region: Region

    @property
    def elements(self) -> int:
        return math.prod(map(len, self.region))


class Holding(NamedTuple):
    """Which term of which shard a rank holds, and which of its replicas it is. Only Partial has several terms."""

    shard: ShardIndex
    term: int
    replica: int


class Tiling:
    """A layout applied to one shape.

    `slab` narrows every shard further, by (dimension, parts, part). The axes that neither cut nor carry terms
    replicate.
    """

    def __init__(
        self,
        shape: Sequence[int],
        mesh: np.ndarray[Any, Any],
        cuts: Sequence[Sequence[Split]],
        term_axes: Sequence[int] = (),
        slab: Sequence[tuple[int, int, int]] = (),
    ) -> None:
        # runs[dim][position]: the indices along `dim` of the shards at that position.
        self.runs = [[[range(size)] if size else []] for size in shape]
        for dim, along in enumerate(cuts):
            for cut in along:
                self.runs[dim] = [cut.keep(runs, part) for runs in self.runs[dim] for part in range(cut.parts)]
        for dim, parts, part in slab:
            self.runs[dim] = [Split(-1, parts, 1).keep(runs, part) for runs in self.runs[dim]]
        self._ordered = [
            sorted((run.stop, run.start, position) for position, runs in enumerate(along) for run in runs)
            for along in self.runs
        ]
        axes = [*(cut.axis for along in cuts for cut in along), *term_axes]
        axes += [axis for axis in range(mesh.ndim) if axis not in axes]
        shards = list(itertools.product(*(range(len(along)) for along in self.runs)))
        self.terms = math.prod(mesh.shape[axis] for axis in term_axes)
        self.replicas = mesh.size // (len(shards) * self.terms)
        # holders[shard][term][replica] is a rank.
        grid = mesh.transpose(axes).reshape(len(shards), self.terms, self.replicas)
        self.holders: dict[ShardIndex, list[list[int]]] = dict(zip(shards, grid.tolist(), strict=True))
        holdings = itertools.starmap(Holding, itertools.product(shards, range(self.terms), range(self.replicas)))
        self.holdings: dict[int, Holding] = dict(zip(grid.ravel().tolist(), holdings, strict=True))

    def held(self, rank: int) -> list[list[range]]:
        """For each dimension, the indices that the rank holds."""
        holding = self.holdings.get(rank)
        return [[] if holding is None else along[holding.shard[dim]] for dim, along in enumerate(self.runs)]

    def lengths(self, rank: int) -> list[int]:
        return [sum(map(len, runs)) for runs in self.held(rank)]

    def crossing(self, dim: int, runs: list[range]) -> dict[int, list[range]]:
        """The positions along `dim` whose shards meet `runs`, each with the indices in common."""
        ordered, found = self._ordered[dim], defaultdict(list)
        for run in runs:
            for index in range(bisect_left(ordered, (run.start + 1,)), len(ordered)):
                stop, start, position = ordered[index]
                if start >= run.stop:
                    break
                found[position].append(range(max(start, run.start), min(stop, run.stop)))
        return dict(found)


class Move:
    """Gives every rank of `target` each term of each element that it needs and lacks, once.

    A cell is what one source shard and one target shard have in common. Sender and receiver each work out who sends
    it, in time linear in the number of ranks.
    """

    def __init__(self, source: Tiling, target: Tiling) -> None:
        self.source, self.target = source, target
        self._needers = cache(lambda dim, position: target.crossing(dim, source.runs[dim][position]))
        self._suppliers = cache(lambda dim, position: source.crossing(dim, target.runs[dim][position]))
        self._places = cache(lambda dim, position: {t: place for place, t in enumerate(self._needers(dim, position))})
        self._dealt_dim = max(range(len(source.runs)), key=lambda dim: len(source.runs[dim]))
        self._dealt = cache(self._deal)
        self._self_served: dict[ShardIndex, list[int]] = {}
        # Tensors bound for different meshes start at different replicas.
        self._first_turn = 0 if source.holdings.keys() == target.holdings.keys() else min(target.holdings)

    def incoming(self, rank: int) -> list[Transfer]:
        """Where each part of the rank's target shard comes from. What it holds already comes from itself."""
        if (holding := self.target.holdings.get(rank)) is None:
            return []
        return [
            Transfer(replicas[replica], region)
            for shard, regions in _cells([self._suppliers(*at) for at in enumerate(holding.shard)])
            if self._term(shard, holding.shard) == holding.term
            for replica in [self._replica(shard, rank)]
            for replicas in self.source.holders[shard]
            for region in regions
        ]

    def outgoing(self, rank: int) -> list[Transfer]:
        """What the rank sends to others."""
        if (holding := self.source.holdings.get(rank)) is None:
            return []
        return [
            Transfer(peer, region)
            for shard, regions in _cells([self._needers(*at) for at in enumerate(holding.shard)])
            for peer in self.target.holders[shard][self._term(holding.shard, shard)]
            if peer != rank and self._replica(holding.shard, peer) == holding.replica
            for region in regions
        ]

    def received(self, rank: int) -> int:
        """The size of `incoming` from others, without listing it."""
        if (holding := self.target.holdings.get(rank)) is None:
            return 0
        lengths, kept = self.target.lengths(rank), self.kept(rank)
        if self.target.terms == 1:
            return self.source.terms * math.prod(lengths) - kept
        lengths[self._dealt_dim] = self._dealt(holding.shard[self._dealt_dim])[holding.term]
        is_own = kept and self._term(self.source.holdings[rank].shard, holding.shard) == holding.term
        return math.prod(lengths) + self._redealt[holding.shard, holding.term] - (kept if is_own else 0)

    def kept(self, rank: int) -> int:
        """How many elements are in both of the rank's shards."""
        held, needed = self.source.holdings.get(rank), self.target.holdings.get(rank)
        return 0 if held is None or needed is None else self._cell_size(held.shard, needed.shard)

    def _cell_size(self, held: ShardIndex, needed: ShardIndex) -> int:
        return math.prod(sum(map(len, self._suppliers(dim, at).get(held[dim], ()))) for dim, at in enumerate(needed))

    def _deal(self, position: int) -> Counter[int]:
        """For the target shards at a position along the dealt dimension, how many of its indices each term is dealt."""
        dealt: Counter[int] = Counter()
        for supplier, runs in self._suppliers(self._dealt_dim, position).items():
            dealt[supplier % self.target.terms] += sum(map(len, runs))
        return dealt

    @cached_property
    def _redealt(self) -> Counter[tuple[ShardIndex, int]]:
        """The elements that each term of a target shard gains or loses because cells stay where they are held."""
        change: Counter[tuple[ShardIndex, int]] = Counter()
        for (held, needed), term in self._held_terms.items():
            change[needed, term] += self._cell_size(held, needed)
            change[needed, held[self._dealt_dim] % self.target.terms] -= self._cell_size(held, needed)
        return change

    @cached_property
    def _held_terms(self) -> dict[tuple[ShardIndex, ShardIndex], int]:
        votes: defaultdict[tuple[ShardIndex, ShardIndex], Counter[int]] = defaultdict(Counter)
        for rank, holding in self.target.holdings.items():
            if rank in self.source.holdings:
                votes[self.source.holdings[rank].shard, holding.shard][holding.term] += 1
        return {cell: max(terms, key=terms.__getitem__) for cell, terms in votes.items()}

    def _term(self, held: ShardIndex, needed: ShardIndex) -> int:
        """The one term of a pending sum that gets a cell, the rest being zero.

        It is the term whose ranks most have the cell already. Other cells are dealt out along one dimension.
        """
        if self.target.terms == 1:
            return 0
        return self._held_terms.get((held, needed), held[self._dealt_dim] % self.target.terms)

    def _replica(self, shard: ShardIndex, receiver: int) -> int:
        """Which replica of a source shard serves `receiver`. They take the ranks that lack it in turn."""
        if self.source.replicas == 1:
            return 0
        own = self.source.holdings.get(receiver)
        if own is not None and own.shard == shard:
            return own.replica
        if shard not in self._self_served:
            holders = itertools.chain.from_iterable(self.source.holders[shard])
            self._self_served[shard] = sorted(p for rank in holders if (p := self._place(shard, rank)) is not None)
        place = self._place(shard, receiver)
        assert place is not None
        return (self._first_turn + place - bisect_right(self._self_served[shard], place)) % self.source.replicas

    def _place(self, shard: ShardIndex, rank: int) -> int | None:
        """The rank's place among all that need a part of a source shard, or None if it needs none."""
        holding = self.target.holdings.get(rank)
        if holding is None or self._term(shard, holding.shard) != holding.term:
            return None
        place = 0
        for dim, position in enumerate(shard):
            places = self._places(dim, position)
            if holding.shard[dim] not in places:
                return None
            place = place * len(places) + places[holding.shard[dim]]
        return place * self.target.replicas + holding.replica


def _cells(crossings: list[dict[int, list[range]]]) -> Iterator[tuple[ShardIndex, list[Region]]]:
    """Each shard that is met along every dimension, and where."""
    shards = itertools.product(*crossings)
    sides = itertools.product(*(crossing.values() for crossing in crossings))
    return ((shard, list(itertools.product(*runs))) for shard, runs in zip(shards, sides, strict=True))
