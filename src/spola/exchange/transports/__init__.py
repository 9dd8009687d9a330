"""How rows travel.

A `Transport` turns expert ids into a `Route`, and a route moves rows and per-slot values both ways. Every method is
collective and knows nothing of autograd. `call` is the text on which the ranks must agree, and `flags` are bits that
come back joined with those of all other ranks.
"""

from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

from torch import Tensor

from spola.exchange.placement import Placement
from spola.exchange.transports.communicator import Communicator
from spola.kernels.quant import Quant
from spola.kernels.rows import Kernels
from spola.memory.tensors import dense


class Route(Protocol):
    shape: tuple[int, int]
    """(T, K), with the slots of shared experts."""
    size: int
    """R, with the padding, which every move to rows fills with zeros and every move back skips."""
    number: int
    """Counts the group's dispatches, so that the ranks can tell whether they mean the same one."""
    flags: int

    @property
    def transport(self) -> "Transport": ...

    def counts(self) -> Tensor: ...

    def origin(self) -> Tensor: ...

    def spread(self, call: str, x: Tensor) -> Tensor:
        """[T, H] to [R, H]."""

    def collect(self, call: str, rows: Tensor, weights: Tensor | None, flags: int) -> tuple[Tensor, int]:
        """[R, H] to [T, H], summing each token's slots."""

    def spread_slots(self, call: str, values: Tensor) -> Tensor:
        """[T, K] to [R]."""

    def collect_slots(self, call: str, values: Tensor) -> Tensor:
        """[R] to [T, K], with zero in empty slots."""


class Transport(Protocol):
    name: str
    kernels: Kernels
    comm: Communicator
    placement: Placement
    held: Tensor
    """int64 [L]: the ids of this rank's experts."""

    @property
    def has_handshakes(self) -> bool:
        """Whether every call compares texts and joins flags. Among GPUs only a dispatch without a capacity does."""

    def dispatch(
        self, call: str, x: Tensor, ids: Tensor, flags: int, align: int, quant: Quant | None, capacity: int | None
    ) -> tuple[Route, Tensor, Tensor | None]:
        """The route of `ids` (int64 [T, K]), `x` spread along it, and with `quant` the scales.

        The ids are not checked yet, except those in the last slots, which are the shared experts'.
        """

    def in_background(self, call: str) -> AbstractContextManager[object]:
        """Called on the caller's thread. Another thread will make the call, inside the context that this gives."""

    def totals(self) -> tuple[list[int], list[float]]:
        """Not collective. The rows of each local expert without padding, and the seconds waited for each rank."""

    def check(self) -> None:
        """Not collective. Raises `ValueError` for a fault in the dispatches with a capacity since the last check."""

    def refuse(self, complaint: str) -> NoReturn:
        """In place of any call: every rank raises `ValueError(complaint)`."""


def experts_of_rows(route: Route) -> Tensor:
    """int64 [R]: the id of each row's expert."""
    return route.transport.held.repeat_interleave(route.counts(), output_size=route.size)


def refuse(transport: Transport, complaint: str, is_handshake: bool = False) -> NoReturn:
    """Raises `ValueError`: on every rank if this call, or every call of the transport, begins with a handshake."""
    comm = transport.comm
    comm.background.settle()
    message = f"On rank {comm.names[comm.rank]}, {complaint}."
    if is_handshake or transport.has_handshakes:
        transport.refuse(message)
    raise ValueError(message)


def readable(transport: Transport, *tensors: Tensor | None) -> list[Any]:
    """The tensors, with a dense copy for each CPU tensor that is not dense."""
    try:
        return [dense(tensor) if tensor is not None and tensor.is_cpu else tensor for tensor in tensors]
    except (ValueError, RuntimeError, TypeError) as error:  # The latter two from a subclass's own code.
        complaint = f"an input cannot be read: {str(error).removesuffix('.')}"
    refuse(transport, complaint)
