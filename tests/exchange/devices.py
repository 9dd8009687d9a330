"""`make test-gpu` runs the exchange's suite on a GPU. Its inputs and expected results are still made on the CPU."""

import copy
import dataclasses
import os
from functools import cached_property

import pytest
import torch

import spola

ON_GPU = bool(os.environ.get("SPOLA_TEST_GPU"))
DEVICE = "cuda" if ON_GPU else "cpu"

needs_handshakes = pytest.mark.skipif(ON_GPU, reason="Among GPUs only dispatch waits for the other ranks.")


def pack_as_larger_groups_do(exchange, batch, **options):
    """Has a group of one send its rows to itself, so one GPU can show what NCCL does. A test on CPUs checks this."""
    exchange.dispatch(batch.x, batch.ids, **options)
    for transport in exchange._transports.values():
        assert transport._alone
        assert transport.has_handshakes
        transport._alone = transport.carrier.compares_all = False
    exchange.dispatch(batch.x, batch.ids, **options)


def there(value):
    if isinstance(value, spola.Quant):
        return dataclasses.replace(value, smooth=there(value.smooth))
    if isinstance(value, Fetched):
        return value.routed
    return value.to(DEVICE, copy=True) if isinstance(value, torch.Tensor) and value.is_cpu else value


def here(value):
    if isinstance(value, spola.Routed):
        return Fetched(here(value.rows), here(value.weights), value)
    if isinstance(value, torch.Tensor):
        assert value.device.type == DEVICE
        return value.to("cpu", copy=True)
    return None if value is None else Awaited(value)


@dataclasses.dataclass(frozen=True)
class Fetched:
    rows: torch.Tensor
    weights: torch.Tensor | None
    routed: spola.Routed

    def __getattr__(self, name):
        return here(getattr(self.routed, name))

    def dequantize(self):
        return self.rows if self.routed.scales is None else here(self.routed.dequantize())


class Awaited:
    def __init__(self, pending):
        self.pending = pending

    @cached_property
    def result(self):
        with torch.enable_grad():
            return here(self.pending.wait())

    def wait(self):
        return self.result


class OnGpu:
    """An Exchange that takes and gives CPU tensors, and works on the GPU."""

    def __init__(self, exchange):
        self.exchange = exchange
        # With a thread for each device, the order of a backward pass that crosses them could differ between ranks.
        torch.autograd.set_multithreading_enabled(False)

    def __getattr__(self, name):
        return getattr(self.exchange, name)

    def __deepcopy__(self, memo):
        return OnGpu(copy.deepcopy(self.exchange))

    def dispatch(self, *args, **kwargs):
        return here(self.exchange.dispatch(*map(there, args), **{name: there(v) for name, v in kwargs.items()}))

    def combine(self, *args, **kwargs):
        return here(self.exchange.combine(*map(there, args), **kwargs))
