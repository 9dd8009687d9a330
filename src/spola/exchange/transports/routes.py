"""The routes of `PackedTransport`: index tensors, and the moves along them. No move reads from the device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from spola.exchange.transports.carrier import Load
from spola.kernels.quant import Quant
from spola.kernels.rows import Sorted
from spola.kernels.rows.reference import round_up

if TYPE_CHECKING:
    from spola.exchange.transports.packed import PackedTransport


def take(values: Tensor, index: Tensor, missing: int) -> Tensor:
    """`values[index]`, with `missing` for the index -1."""
    return pad(values, (0, 0) * (values.ndim - 1) + (0, 1), value=missing)[index]


@dataclass(eq=False)
class SortedRoute(ABC):
    transport: "PackedTransport"
    shape: tuple[int, int]
    flags: int
    size: int
    align: int
    rows: Sorted
    """The slots that come to this rank, sorted by expert."""
    faulted: Tensor | None
    """With a capacity: whether any rank had a fault."""

    def __post_init__(self) -> None:
        self.number = next(self.transport.comm.dispatches)
        self._sources = self.rows.sources[: self.size]

    def counts(self) -> Tensor:
        counts = round_up(self.rows.counts[:-1], self.align)
        if self.faulted is None or not len(counts):
            return counts
        # The spare rows pad the last expert, so that the counts always sum to the capacity.
        ends = pad(counts[:-1].cumsum(0).clamp(max=self.size), (0, 1), value=self.size)
        return pad(ends, (1, 0)).diff()

    def spread_quantised(self, call: str, x: Tensor, ids: Tensor, quant: Quant) -> tuple[Tensor, Tensor]:
        """Rounds what leaves: each token once, unless smoothing makes its rows differ."""
        by_slot, experts = quant.smooth is not None, None
        if quant.smooth is not None:
            experts = take(ids.flatten(), self._slots_leaving(), 0).clamp(0, len(quant.smooth) - 1)
        tokens = self._tokens_leaving(by_slot).clamp(min=0)  # Nobody looks at what stands in a spare place.
        source = x.detach() if len(x) else x.new_zeros((1, x.shape[1]))
        rows, scales = self.transport.kernels.quantise_rows(source, tokens, quant, experts)
        rows = self._deliver(call, rows.view(torch.uint8), by_slot).view(quant.dtype)
        if scales.ndim == 1:
            return rows, self._deliver(call, scales[:, None], by_slot)[:, 0]
        return rows, self._deliver(call, scales, by_slot)

    def _sum(self, rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
        y = self.transport.kernels.sum_slots(rows, index, None if weights is None else weights.detach())
        return y if self.faulted is None else y.masked_fill_(self.faulted, torch.nan)

    def _tokens_leaving(self, by_slot: bool) -> Tensor:
        return self._slots_leaving() // max(self.shape[1], 1)

    @abstractmethod
    def _slots_leaving(self) -> Tensor: ...

    @abstractmethod
    def _deliver(self, call: str, packed: Tensor, by_slot: bool) -> Tensor:
        """From a row for each of `_tokens_leaving(by_slot)` to [R, H]."""


@dataclass(eq=False)
class LocalRoute(SortedRoute):
    """In a group of one nothing is packed: tokens go straight to their rows, and rows straight into the sums."""

    padded: bool

    def origin(self) -> Tensor:
        slots, width = self._sources, max(self.shape[1], 1)
        return torch.stack([torch.zeros_like(slots), slots // width, slots % width], 1).where(slots[:, None] >= 0, -1)

    def spread(self, call: str, x: Tensor) -> Tensor:
        return self._deliver(call, x.detach(), False)

    send_tokens = spread

    def collect(self, call: str, rows: Tensor, weights: Tensor | None, flags: int) -> tuple[Tensor, int]:
        return self._sum(rows.detach(), self.rows.places, weights), flags

    def spread_slots(self, call: str, values: Tensor) -> Tensor:
        return take(values.detach().flatten(), self._sources, 0)

    def collect_slots(self, call: str, values: Tensor) -> Tensor:
        return take(values, self.rows.places, 0)

    def _slots_leaving(self) -> Tensor:
        return torch.arange(self.shape[0] * self.shape[1], device=self._sources.device)

    def _tokens_leaving(self, by_slot: bool) -> Tensor:
        return super()._tokens_leaving(True) if by_slot else torch.arange(self.shape[0], device=self._sources.device)

    def _deliver(self, call: str, packed: Tensor, by_slot: bool) -> Tensor:
        if by_slot:
            return self.transport.kernels.gather_rows(packed, self._sources)
        return self.transport.kernels.spread_rows(packed, self.rows.places, self._sources, self.padded)


@dataclass(frozen=True)
class Crossing:
    """What one all-to-all carries, ordered by rank, token and slot: either slots or tokens."""

    leaving: Tensor
    """The number of each that leaves, or -1 for a spare place."""
    sent: list[int]
    received: list[int]
    of_row: Tensor
    """[R]: which of those that arrive each row comes from, or -1."""


@dataclass(eq=False)
class PackedRoute(SortedRoute):
    places: Tensor
    """[T, K]: where each slot stands among those that leave, or -1."""
    origins: Tensor
    """The rank, token and slot of each that arrives."""
    slots: Crossing
    tokens: Crossing | None
    """A token crosses to a rank once. None where a capacity fixes the sizes, so that nothing would be saved."""
    early: list[Tensor]
    """The tokens, if they have come with the dispatch's handshake and are not yet in their rows."""

    def origin(self) -> Tensor:
        return take(self.origins, self._sources, -1)

    def send_tokens(self, call: str, x: Tensor) -> Tensor:
        """Sends the tokens to their experts' ranks. The dispatch's handshake has already compared the calls."""
        way = self.tokens or self.slots
        arrived = self.early.pop() if self.early else self.transport.carrier.move(call, self._load(x), way.received)
        return self.transport.kernels.gather_rows(arrived, way.of_row)

    def spread(self, call: str, x: Tensor) -> Tensor:
        way = self.tokens or self.slots
        arrived, _ = self.transport.carrier.compare_and_move(call, 0, self._load(x), way.received)
        return self.transport.kernels.gather_rows(arrived, way.of_row)

    def collect(self, call: str, rows: Tensor, weights: Tensor | None, flags: int) -> tuple[Tensor, int]:
        load = Load(rows.detach(), self.slots.received, self.rows.places)
        packed, flags = self.transport.carrier.compare_and_move(call, flags, load, self.slots.sent)
        return self._sum(packed, self.places, weights), flags

    def spread_slots(self, call: str, values: Tensor) -> Tensor:
        load = Load(take(values.detach().flatten(), self.slots.leaving, 0), self.slots.sent)
        return take(self.transport.carrier.compare_and_move(call, 0, load, self.slots.received)[0], self._sources, 0)

    def collect_slots(self, call: str, values: Tensor) -> Tensor:
        load = Load(take(values, self.rows.places, 0), self.slots.received)
        return take(self.transport.carrier.compare_and_move(call, 0, load, self.slots.sent)[0], self.places, 0)

    def _load(self, x: Tensor) -> Load:
        tokens = self._tokens_leaving(False)
        return Load(x.detach(), (self.tokens or self.slots).sent, tokens, tokens)

    def _slots_leaving(self) -> Tensor:
        return self.slots.leaving

    def _tokens_leaving(self, by_slot: bool) -> Tensor:
        return super()._tokens_leaving(True) if by_slot or self.tokens is None else self.tokens.leaving

    def _deliver(self, call: str, packed: Tensor, by_slot: bool) -> Tensor:
        way = self.slots if by_slot or self.tokens is None else self.tokens
        load = Load(packed, way.sent, identities=None if by_slot else self._tokens_leaving(False))
        return self.transport.kernels.gather_rows(self.transport.carrier.move(call, load, way.received), way.of_row)
