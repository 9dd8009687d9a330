"""Any kernels over any carrier: rows are packed by rank, sent, and unpacked into place.

Every step is a tensor operation whose shape the host knows beforehand. A dispatch reads from the device once, for the
sizes of the all-to-alls, and the checks of all ranks come along. With a capacity it does not read at all.
"""

import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from spola.exchange.placement import Placement
from spola.exchange.transports.carrier import Carrier, Integers, Load
from spola.exchange.transports.communicator import Communicator
from spola.exchange.transports.handshake import MOST_SIZES
from spola.exchange.transports.routes import Crossing, LocalRoute, PackedRoute, take
from spola.kernels.quant import Quant
from spola.kernels.rows import Kernels, Sorted
from spola.kernels.rows.reference import round_up
from spola.memory.tensors import upload

_BAD = -2  # In place of any id that is out of range.


class PackedTransport:
    @torch.inference_mode(False)  # Its tensors change in place, in calls of any mode.
    def __init__(
        self, comm: Communicator, carrier: Carrier, kernels: Kernels, placement: Placement, device: torch.device
    ) -> None:
        self.comm, self.carrier, self.kernels, self.placement = comm, carrier, kernels, placement
        self.name = carrier.name
        self._ranks, self._most_held = len(placement.held), max(map(len, placement.held))
        self._alone = self._ranks == 1
        self._faults = Faults(comm.names, placement.num_experts, device)

        def table(values: object) -> Tensor:
            return upload(torch.tensor(values, dtype=torch.int64, device="cpu"), device)

        self.held = table(placement.held[comm.rank])
        self._rows = torch.zeros_like(self.held)
        # A cell is a copy of an expert, in a table of ranks by positions. Those beyond all ranks are for an id that is
        # too high and, counting from the end as an index does, for _BAD and -1.
        copies = [*placement.copies(comm.rank), *[[(self._ranks, 0)]] * 2, [(-1, self._most_held - 1)]]
        self._cells = table([rank * self._most_held + position for places in copies for rank, position in places])
        self._copies = table([len(places) for places in copies])
        self._first_copy = self._copies.cumsum(0) - self._copies

    @property
    def has_handshakes(self) -> bool:
        return self._alone or self.carrier.compares_all

    def refuse(self, complaint: str) -> NoReturn:
        if self._alone:
            raise ValueError(complaint)
        self.carrier.refuse(complaint)

    def in_background(self, call: str) -> AbstractContextManager[object]:
        return self.carrier.in_background(call)

    def totals(self) -> tuple[list[int], list[float]]:
        return self._rows.tolist(), self.carrier.heads.waited.tolist()

    def check(self) -> None:
        self._faults.check()

    def dispatch(
        self, call: str, x: Tensor, ids: Tensor, flags: int, align: int, quant: Quant | None, capacity: int | None
    ) -> tuple[LocalRoute | PackedRoute, Tensor, Tensor | None]:
        route: LocalRoute | PackedRoute
        if self._alone:
            route = self._route_alone(ids, flags, align, capacity)
        elif capacity is None:
            route = self._route_by_counts(call, ids, flags, align, None if quant else x.detach())
        else:
            route = self._route_by_capacity(call, ids, flags, align, capacity)
        rows, scales = route.spread_quantised(call, x, ids, quant) if quant else (route.send_tokens(call, x), None)
        self._rows += route.rows.counts[:-1]
        return route, rows, scales

    def _route_alone(self, ids: Tensor, flags: int, align: int, capacity: int | None) -> LocalRoute:
        """The one rank holds every expert, so an id is its position."""
        shape = ids.shape[0], ids.shape[1]
        rows = self._sort_by_expert(self._marked(ids), align, capacity)
        if capacity is not None:
            overflow = round_up(rows.counts[:-1], align).sum(0, keepdim=True) - capacity
            faulted = self._faults.note(self._faults.excess_of(self._asked(ids))[None], overflow, ids.new_zeros(1))
            return LocalRoute(self, shape, flags, capacity, align, rows, faulted, padded=True)
        *counts, wrong = rows.counts.tolist()
        if wrong:
            raise ValueError(self._complaint(ids))
        size = sum(counts) if align == 1 else sum(count + -count % align for count in counts)
        return LocalRoute(self, shape, flags, size, align, rows, None, padded=align > 1)

    def _route_by_counts(self, call: str, ids: Tensor, flags: int, align: int, x: Tensor | None) -> PackedRoute:
        """The tokens `x` travel with the sizes, if the carrier can do that."""
        ranks, held, (tokens, width) = self._ranks, len(self.held), ids.shape
        cells = self._cells_of(ids)
        holders = cells // self._most_held
        leaving = self.kernels.sort_keys(holders, ranks, ids.numel())
        departures = self._departures(cells, leaving.sources)
        wanted = ids.new_zeros((ranks + 2, tokens), dtype=torch.bool).scatter_(0, holders.T + 1, True)[1:-1]
        sizes = [leaving.counts[:-1], wanted.sum(1), leaving.counts[-1:].expand(ranks)]
        if counts_fit := len(sizes) + self._most_held <= MOST_SIZES:
            sizes.append(self._loads(cells))

        def crossing(counts: list[int]) -> Tensor:
            return wanted.nonzero_static(size=sum(counts))[:, 1]

        def offer(own: Integers) -> list[Load]:
            sent, tokens_sent = own.T[:2].tolist()
            loads = [Load(departures[: sum(sent)], sent)]
            if x is not None:
                loads.append(Load(x, tokens_sent, index := crossing(tokens_sent), index))
            return loads

        reply = self.carrier.open(call, flags, torch.column_stack(sizes), offer)
        sent, tokens_sent = reply.sent.T[:2].tolist()
        received, tokens_received, wrong = reply.received.T[:3].tolist()
        if wrong[self.comm.rank]:
            self.refuse(self._complaint(ids))
        elif any(wrong):
            self.carrier.open(call, 0, ids.new_zeros((ranks, 1)), lambda _: [])  # To hear the complaint.
        arrivals, *early = reply.early or [self.carrier.move(call, Load(departures[: sum(sent)], sent), received)]
        rows, size = self._sort_by_expert(arrivals[:, 0], align, None), len(arrivals)
        if align > 1:
            counts = reply.received[:, 3 : 3 + held].sum(0) if counts_fit else rows.counts[:-1]
            size += int((-counts % align).sum())

        origins, of_row = arrivals[:, 1:], rows.sources[:size]
        slots = Crossing(leaving.sources[: sum(sent)], sent, received, of_row)
        # Slots arrive by rank and token, so the next token has come wherever one of these changes.
        token_of_arrival = pad((origins[1:, :2] != origins[:-1, :2]).any(1).cumsum(0), (1, 0))
        once = Crossing(crossing(tokens_sent), tokens_sent, tokens_received, take(token_of_arrival, of_row, -1))
        return PackedRoute(
            self, (tokens, width), reply.flags, size, align, rows, None, leaving.places, origins, slots, once, early
        )

    def _route_by_capacity(self, call: str, ids: Tensor, flags: int, align: int, capacity: int) -> PackedRoute:
        """Any one rank may fill another, so each pair has room for `capacity` slots. Each rank tells all others its
        load on every cell, from which they all find the same faults."""
        ranks, cells = self._ranks, self._cells_of(ids)
        leaving = self.kernels.sort_keys(cells // self._most_held, ranks, ranks * capacity, room=capacity)
        digest = ids.new_full((1,), zlib.crc32(call.encode()))
        summary = torch.cat([digest, self._faults.excess_of(self._asked(ids)), self._loads(cells).flatten()])
        message = torch.cat([summary.expand(ranks, -1), self._departures(cells, leaving.sources).view(ranks, -1)], 1)
        arrived, flags = self.carrier.compare_and_move(call, flags, Load(message, [1] * ranks), [1] * ranks)
        summaries, arrivals = arrived[:, : len(summary)], arrived[:, len(summary) :].reshape(ranks * capacity, 4)

        overflow = round_up(summaries[:, 3:].sum(0), align).view(ranks, -1).sum(1) - capacity
        faulted = self._faults.note(summaries[:, 1:3], overflow, summaries[:, 0] != summaries[0, 0])
        size = capacity if len(self.held) else 0
        rows = self._sort_by_expert(arrivals[:, 0], align, size)
        slots = Crossing(leaving.sources, [capacity] * ranks, [capacity] * ranks, rows.sources)
        shape = ids.shape[0], ids.shape[1]
        return PackedRoute(
            self, shape, flags, size, align, rows, faulted, leaving.places, arrivals[:, 1:], slots, None, []
        )

    def _sort_by_expert(self, positions: Tensor, align: int, size: int | None) -> Sorted:
        held, count = len(self.held), positions.numel()
        room = count + min(held, count) * (align - 1) if size is None else size
        return self.kernels.sort_keys(positions, held, room, align)

    def _asked(self, ids: Tensor) -> Tensor:
        """Without the slots of the shared experts."""
        return ids[:, : ids.shape[1] - self.placement.shared_experts]

    def _marked(self, ids: Tensor) -> Tensor:
        """With _BAD where the caller has named a shared expert, so that one range holds for all slots."""
        if not self.placement.shared_experts:
            return ids
        asked = self._asked(ids)
        return torch.cat([asked.where(asked < self.placement.num_experts, _BAD), ids[:, asked.shape[1] :]], 1)

    def _cells_of(self, ids: Tensor) -> Tensor:
        """[T, K]: -1 for an empty slot, and beyond all ranks for a bad id."""
        index = self._marked(ids).clamp(_BAD, len(self._copies) - 3)
        if len(self._cells) > len(self._copies):
            index = self._first_copy[index] + torch.arange(len(ids), device=ids.device)[:, None] % self._copies[index]
        return self._cells[index]

    def _loads(self, cells: Tensor) -> Tensor:
        """[ranks, most held]: this rank's slots on each cell."""
        loads, shifted = cells.new_zeros(self._ranks * self._most_held + 2), cells.flatten() + 1
        return loads.scatter_add_(0, shifted, torch.ones_like(shifted))[1:-1].view(self._ranks, -1)

    def _departures(self, cells: Tensor, leaving: Tensor) -> Tensor:
        """For each slot that leaves, its expert's position (-1 in a spare place), this rank, its token and its slot."""
        positions, width = take(cells.flatten() % self._most_held, leaving, -1), max(cells.shape[1], 1)
        return torch.stack([positions, torch.full_like(leaving, self.comm.rank), leaving // width, leaving % width], 1)

    def _complaint(self, ids: Tensor) -> str:
        asked, experts = self._asked(ids), self.placement.num_experts
        return bad_id(int(asked[(asked < -1) | (asked >= experts)][0]), self.comm.names[self.comm.rank], experts)


def bad_id(value: int, rank: int, experts: int) -> str:
    return (
        f"expert_ids holds {value} on rank {rank}, but there are {experts} experts "
        f"(ids 0 to {experts - 1}, or -1 for an empty slot)."
    )


class Faults:
    """For each rank, how far its ids fell below and rose above their range, how many rows did not fit, and whether its
    call was another. Every rank sees the same figures. They change in place, so a CUDA graph's replays count too."""

    def __init__(self, names: Sequence[int], experts: int, device: torch.device) -> None:
        self._names, self._experts = names, experts
        self._worst = torch.zeros((len(names), 4), dtype=torch.int64, device=device)

    def excess_of(self, ids: Tensor) -> Tensor:
        """[2]: the first two figures, which are positive for a bad id."""
        lowest, highest = (ids if ids.numel() else ids.new_zeros(1)).aminmax()
        return torch.stack([~lowest, highest - (self._experts - 1)])

    def note(self, excess: Tensor, overflow: Tensor, differs: Tensor) -> Tensor:
        """Takes [ranks, 2], [ranks] and [ranks]. Gives whether there is a fault in them."""
        figures = torch.column_stack([excess, overflow, differs.long()])
        torch.maximum(self._worst, figures, out=self._worst)
        return figures.max() > 0

    def check(self) -> None:
        worst = self._worst.tolist()
        self._worst.zero_()
        for rank, (below, above, overflow, differs) in zip(self._names, worst, strict=True):
            if differs:
                problem = f"Rank {rank} gave dispatch other arguments than rank {self._names[0]}."
            elif below or above:
                problem = bad_id(~below if below else above + self._experts - 1, rank, self._experts)
            elif overflow:
                problem = f"Rank {rank} got up to {overflow} more rows than its capacity; raise capacity by that much."
            else:
                continue
            raise ValueError(f"{problem} The results of that exchange are NaN.")
