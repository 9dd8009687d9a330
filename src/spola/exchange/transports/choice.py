"""Which transport and which kernels serve a call."""

from importlib import import_module
from typing import Any

import torch

from spola.exchange.placement import Placement
from spola.exchange.transports import Transport
from spola.exchange.transports.all_to_all import GroupAllToAll, SharedAllToAll
from spola.exchange.transports.carrier import Carrier, Heads
from spola.exchange.transports.communicator import communicator_of
from spola.exchange.transports.fused import FusedTransport
from spola.exchange.transports.handshake import Handshakes
from spola.exchange.transports.hosts import HostCarrier
from spola.exchange.transports.packed import PackedTransport
from spola.group.team import Team
from spola.kernels.rows import Kernels, native, reference


class UnsuitableError(ValueError):
    """What was asked for cannot work on this device."""


def choose_transport(
    team: Team, placement: Placement, asked: tuple[str, str], device: torch.device, fixed: bool
) -> Transport:
    """`asked` is the Exchange's `transport` and `kernels`, and `fixed` says whether the calls give a capacity."""
    comm, on_cpu = communicator_of(team), device.type == "cpu"
    if not on_cpu and (asked[0] == "shared" or asked[1] == "native"):
        raise UnsuitableError(f"x is on {device}, but transport='shared' and kernels='native' take CPU tensors")
    if on_cpu and team.size > 1 and team.device != "cpu":
        raise UnsuitableError("x is not on a GPU, but the group takes no CPU tensors; use 'cpu:gloo,cuda:nccl'")
    kernels = _choose_kernels(asked[1], device)
    carrier: Carrier
    if on_cpu and asked[0] == "auto" and comm.relay is not None:
        carrier = HostCarrier(comm.relay, Heads(comm.rank, comm.names))
    elif comm.connection is None or not on_cpu or asked[0] == "collective":
        carrier = Handshakes(comm, GroupAllToAll(team.group(), comm), kernels, device)
    elif kernels is native and not fixed:
        return FusedTransport(comm, comm.connection, placement)
    else:
        carrier = Handshakes(comm, SharedAllToAll(comm.connection, comm.timeout), kernels, device)
    return PackedTransport(comm, carrier, kernels, placement, device)


def _choose_kernels(name: str, device: torch.device) -> Kernels:
    if name == "auto":
        name = {"cpu": "native", "cuda": "triton"}.get(device.type, "torch")
    if name != "triton":
        return native if name == "native" else reference
    try:
        module: Any = import_module("spola.kernels.rows.triton")
    except ModuleNotFoundError as error:
        raise UnsuitableError(f"the Triton kernels cannot load ({error}); install it or use kernels='torch'") from error
    if device.type != "cuda" and not module.INTERPRETED:
        raise UnsuitableError(
            f"x is on {device}, but kernels='triton' takes CUDA tensors, unless Python starts with TRITON_INTERPRET=1"
        )
    kernels: Kernels = module
    return kernels
