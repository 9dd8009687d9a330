"""What dispatch gives and combine takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from torch import Tensor

from spola.exchange import gradients
from spola.exchange.transports import Route, experts_of_rows
from spola.kernels.quant import Quant, dequantise

Moved = tuple[Route, Tensor, Tensor | None, Tensor | None]
"""What a dispatch has moved: rows, scales and weights along a route."""


@dataclass(frozen=True)
class Rounding:
    scales: Tensor
    smooth: Tensor | None
    stand_in: Tensor
    """[R, H] in the type of `x`, with no memory. It has the place in the graph that rounded rows cannot have."""


@dataclass(frozen=True, eq=False)
class Routed:
    """The rows that one `Exchange.dispatch` brought to this rank. It owns its memory; many can be alive at once."""

    rows: Tensor
    """[R, H], ordered by expert, then source rank, token and slot."""
    weights: Tensor | None
    """[R], if weights were given to dispatch. Applying them is up to the caller."""
    _route: Route = field(repr=False)
    _rounding: Rounding | None = field(repr=False)

    @cached_property
    def counts(self) -> Tensor:
        """int64 [L]: the rows of each of `exchange.local_experts`, padding included."""
        return self._route.counts()

    @cached_property
    def origin(self) -> Tensor:
        """int64 [R, 3]: each row's source rank in the group, token and slot; -1 for padding."""
        return self._route.origin()

    @property
    def scales(self) -> Tensor | None:
        """float32 [R] for int8 rows, [R, ceil(H / 128)] for fp8 rows, and None without `quant`."""
        return None if self._rounding is None else self._rounding.scales

    def dequantize(self) -> Tensor:
        """`rows` times `scales` in the type of `x`, with the gradient that it would have without rounding.

        Smoothing stays applied: it is for the experts' weights to undo. Without `quant`, this is `rows` itself.
        """
        if (rounding := self._rounding) is None:
            return self.rows
        values = dequantise(self.rows, rounding.scales, rounding.stand_in.dtype)
        experts = None if rounding.smooth is None else experts_of_rows(self._route)
        result: Tensor = gradients.Dequantised.apply(rounding.stand_in, rounding.smooth, experts, (values,))
        return result


def dispatch_again(routed: Routed) -> Callable[[Tensor], Tensor]:
    """For backward: a collective function that makes `routed.rows` from the same tokens, and does not keep them."""
    return partial(gradients.spread_again, routed._route)


def tie_dispatch(x: Tensor, weights: Tensor | None, quant: Quant | None, moved: Moved) -> Routed:
    """Ties a dispatch's results into the graph."""
    route, rows, scales, row_weights = moved
    tied = rows if quant is None else x.new_empty_strided(rows.shape, (0, 0))
    if route.flags:
        tied, row_weights = gradients.Dispatched.apply(x, weights, gradients.anchor(), route, (tied, row_weights))
    if quant is None or scales is None:
        return Routed(tied, row_weights, route, None)
    return Routed(rows, row_weights, route, Rounding(scales, quant.smooth, tied))


def tie_combine(rows: Tensor, weights: Tensor | None, routed: Routed, moved: tuple[Tensor, int]) -> Tensor:
    """Ties a combine's result into the graph."""
    (y, flags), route = moved, routed._route
    if not flags:
        return y
    anchor = gradients.anchor()
    if route.size == 0 and flags & gradients.ROWS:
        # With nothing to compute, a caller may well make its empty result from scratch. Backward must still reach
        # this rank's dispatch, where the others will be waiting.
        links = [t for t in (routed.dequantize(), routed.weights) if t is not None and t.requires_grad]
        anchor = links[0] if links and not rows.requires_grad else anchor
    result: Tensor = gradients.Combined.apply(rows, weights, anchor, route, flags, (y,))
    return result
