"""Hands a call's tensors to its transport, or tells every rank why it cannot."""

from typing import Any, NoReturn

from torch import Tensor

from spola.exchange.transports import Transport
from spola.memory.tensors import dense


def refuse(transport: Transport, complaint: str, meets: bool = False) -> NoReturn:
    """Raises `ValueError`: on every rank if the call begins with a meeting, as all do where the transport `meets`."""
    comm = transport.comm
    comm.background.settle()
    message = f"On rank {comm.names[comm.rank]}, {complaint}."
    if meets or transport.meets:
        transport.refuse(message)
    raise ValueError(message)


def readable(transport: Transport, *tensors: Tensor | None) -> list[Any]:
    """The tensors, with a dense copy for each CPU tensor that is not dense."""
    try:
        return [dense(tensor) if tensor is not None and tensor.is_cpu else tensor for tensor in tensors]
    except (ValueError, RuntimeError, TypeError) as error:  # The latter two from a subclass's own code.
        complaint = f"an input cannot be read: {str(error).removesuffix('.')}"
    refuse(transport, complaint)
