"""The commonest dispatch and combine, for which asking tensors about themselves would cost more than moving a token.

Each gives None, having done nothing, unless its tensors are plain CPU matrices that every check would accept. Other
ranks may take the long way in the same call.
"""

import torch
from torch import Tensor

from spola import _core
from spola.exchange import gradients
from spola.exchange.checks import FLOATS, MOST_SLOTS, combining, dispatching
from spola.exchange.routed import Routed, tie_combine, tie_dispatch
from spola.exchange.transports.fused import FusedRoute, FusedTransport
from spola.memory import pool
from spola.memory.tensors import TYPES

_matrix = _core.Viewer(Tensor).matrix
_TYPES = {dtype: TYPES[dtype] for dtype in FLOATS}


def dispatch(transport: FusedTransport, experts: str, x: Tensor, ids: Tensor) -> Routed | None:
    tokens, slots = _matrix(x), _matrix(ids)
    if not (tokens and slots and (dtype := x.dtype) in _TYPES and ids.dtype is torch.int64):
        return None
    (address, count, width), shape = tokens, slots[1:]
    if shape[0] != count or count * shape[1] > MOST_SLOTS:
        return None
    call, core = dispatching(dtype, width, "", experts), transport.core
    plan = core.route(call, gradients.wanted(x, None, True), *slots, 1)
    route = FusedRoute(transport, plan, shape)
    rows = pool.empty((route.size, width), dtype)
    core.spread(call, plan, address, rows.data_ptr(), width * dtype.itemsize)
    return tie_dispatch(x, None, None, (route, rows, None, None))


def combine(route: FusedRoute, rows: Tensor, routed: Routed, weights: Tensor | None) -> Tensor | None:
    terms = _matrix(rows)
    if not (terms and (dtype := rows.dtype) in _TYPES and terms[1] == route.size):
        return None
    factors = 0, _TYPES[dtype]
    if weights is not None:
        found = _matrix(weights)
        if not (found and weights.dtype in _TYPES and found[1:] == route.shape and routed.weights is None):
            return None
        factors = found[0], _TYPES[weights.dtype]
    address, _, width = terms
    call, flags = combining(dtype, width, weights, "", route.number), gradients.wanted(rows, weights, True)
    y = pool.empty((route.shape[0], width), dtype)
    flags = route.transport.core.collect(call, flags, route.plan, address, _TYPES[dtype], width, *factors, y.data_ptr())
    return tie_combine(rows, weights, routed, (y, flags))
