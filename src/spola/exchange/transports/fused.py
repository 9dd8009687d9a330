"""Shared memory with the native kernels: rows go straight into place (csrc/exchange/exchange.hpp)."""

from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

import torch
from torch import Tensor

from spola import _core
from spola.exchange.placement import Placement
from spola.exchange.transports import experts_of_rows
from spola.exchange.transports.communicator import Communicator
from spola.kernels.quant import Quant
from spola.kernels.rows import Kernels, native
from spola.memory import pool
from spola.memory.tensors import TYPES, dense


class FusedTransport:
    name = "shared"
    kernels: Kernels = native
    has_handshakes = True

    def __init__(self, comm: Communicator, connection: _core.Connection, placement: Placement) -> None:
        self.comm, self.placement, self._connection = comm, placement, connection
        copies, held = placement.copies(comm.rank), placement.held[comm.rank]
        self.core = _core.Exchanger(connection, comm.timeout, copies, held, placement.shared_experts)
        self.held = torch.tensor(held, dtype=torch.int64, device="cpu")

    def dispatch(
        self, call: str, x: Tensor, ids: Tensor, flags: int, align: int, quant: Quant | None, capacity: int | None
    ) -> tuple["FusedRoute", Tensor, Tensor | None]:
        ids = dense(ids)
        tokens, slots = ids.shape
        route = FusedRoute(self, self.core.route(call, flags, ids.data_ptr(), tokens, slots, align), (tokens, slots))
        if quant is None:
            return route, route.spread(call, x), None
        return route, *route.spread_quantised(call, x, quant)

    def in_background(self, call: str) -> AbstractContextManager[object]:
        return nullcontext()

    def totals(self) -> tuple[list[int], list[float]]:
        return self.core.rows, self.core.waited

    def check(self) -> None:
        """It takes no calls with a capacity."""

    def refuse(self, complaint: str) -> NoReturn:
        _core.refuse(self._connection, self.comm.timeout(), complaint)


class FusedRoute:
    def __init__(self, transport: FusedTransport, plan: _core.Route, shape: tuple[int, int]) -> None:
        self.transport, self._core, self.plan, self.shape = transport, transport.core, plan, shape
        self.size, self.flags, self.number = plan.rows, plan.flags, next(transport.comm.dispatches)

    def counts(self) -> Tensor:
        counts = pool.empty((len(self.transport.placement.held[self.transport.comm.rank]),), torch.int64)
        self.plan.write_counts(counts.data_ptr())
        return counts

    def origin(self) -> Tensor:
        origin = pool.empty((self.size, 3), torch.int64)
        self.plan.write_origin(origin.data_ptr())
        return origin

    def spread(self, call: str, x: Tensor) -> Tensor:
        x, width = dense(x), x.shape[1]
        rows = pool.empty((self.size, width), x.dtype)
        self._core.spread(call, self.plan, x.data_ptr(), rows.data_ptr(), width * x.itemsize)
        return rows

    def spread_quantised(self, call: str, x: Tensor, quant: Quant) -> tuple[Tensor, Tensor]:
        x, width = dense(x), x.shape[1]
        if width > _core.WIDEST_QUANTISED:  # Such a token crosses in pieces, so it is rounded once it has arrived.
            index = torch.arange(self.size, device="cpu")
            rows, scales = native.quantise_rows(self.spread(call, x), index, quant, experts_of_rows(self))
            scales[self.origin()[:, 0] < 0] = 0
            return rows, scales
        out = native.Rounder(quant, self.size, width)
        results = out.rows.data_ptr(), out.scales.data_ptr()
        self._core.spread_quantised(call, self.plan, x.data_ptr(), TYPES[x.dtype], width, out.quant, *results)
        return out.rows, out.scales

    def collect(self, call: str, rows: Tensor, weights: Tensor | None, flags: int) -> tuple[Tensor, int]:
        rows, weights, width = dense(rows), None if weights is None else dense(weights), rows.shape[1]
        y = pool.empty((self.shape[0], width), rows.dtype)
        terms = (rows.data_ptr(), TYPES[rows.dtype], width, *native.floats(weights))
        return y, self._core.collect(call, flags, self.plan, *terms, y.data_ptr())

    def spread_slots(self, call: str, values: Tensor) -> Tensor:
        values, out = dense(values), pool.empty((self.size,), values.dtype)
        self._core.spread_slots(call, self.plan, TYPES[values.dtype], values.data_ptr(), out.data_ptr())
        return out

    def collect_slots(self, call: str, values: Tensor) -> Tensor:
        values, out = dense(values), pool.empty(self.shape, values.dtype)
        self._core.collect_slots(call, self.plan, TYPES[values.dtype], values.data_ptr(), out.data_ptr())
        return out
