"""Ranks compare their calls before rows move, since a backend may crash or hang on sizes that do not match."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from spola.exchange.transports.all_to_all import AllToAll
from spola.exchange.transports.carrier import HEAD_WORDS, REFUSED, Heads, Integers, Load, Reply
from spola.exchange.transports.communicator import Communicator
from spola.kernels.rows import Kernels
from spola.memory.tensors import upload

_WORDS = 512  # Of a header: the head, and then sizes.
MOST_SIZES = _WORDS - HEAD_WORDS


def reads_are_free(device: torch.device) -> bool:
    """To read a GPU's tensor, the host has to wait for all work before it, and the GPU then waits for the host."""
    return device.type == "cpu"


class Handshakes:
    """The `Carrier` over a plain all-to-all."""

    def __init__(self, comm: Communicator, wire: AllToAll, kernels: Kernels, device: torch.device) -> None:
        self._wire, self._kernels, self._device, self._ranks = wire, kernels, device, len(comm.names)
        self.name, self.heads = wire.name, Heads(comm.rank, comm.names)
        self.compares_all, self._last_wait_ns = reads_are_free(device), 0

    def open(self, call: str, flags: int, sizes: Tensor, offer: Callable[[Integers], list[Load]]) -> Reply:
        return self.exchange(call, flags, sizes)

    def move(self, call: str, load: Load, received: list[int]) -> Tensor:
        packed = load.rows if load.index is None else self._kernels.gather_rows(load.rows, load.index)
        return self._wire.all_to_all(call, packed, load.sent, received)

    def compare_and_move(self, call: str, flags: int, load: Load, received: list[int]) -> tuple[Tensor, int]:
        flags = self.exchange(call, flags).flags if self.compares_all else flags
        return self.move(call, load, received), flags

    def exchange(self, call: str, flags: int = 0, sizes: Tensor | None = None) -> Reply:
        """Collective, with one read from the device. Rank r gets `sizes[r]`, up to MOST_SIZES integers."""
        header, ones = self._header(call, flags, sizes), [1] * self._ranks
        start = self._mark()
        arrived = self._wire.all_to_all(call, header, ones, ones)
        end = self._mark()
        sent, received = torch.stack([header, arrived]).cpu().numpy()
        if start and end:
            self._last_wait_ns = int(start.elapsed_time(end) * 1e6)
        return Reply(self.heads.read(received), sent[:, HEAD_WORDS:], received[:, HEAD_WORDS:])

    def refuse(self, complaint: str) -> NoReturn:
        self.exchange(complaint, REFUSED)
        raise AssertionError("a handshake with a complaint raises")

    def in_background(self, call: str) -> AbstractContextManager[object]:
        return self._wire.in_background(
            call, self._header(call, 0, None), lambda arrived: self.heads.read(arrived.numpy())
        )

    def _mark(self) -> torch.cuda.Event | None:
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _header(self, call: str, flags: int, sizes: Tensor | None) -> Tensor:
        words = np.zeros((self._ranks, _WORDS), np.int64)
        # A host's clock does not say when its GPU came. But all leave together, so the latest has waited least.
        lateness = -self._last_wait_ns if self._device.type == "cuda" else None
        words[:, :HEAD_WORDS] = self.heads.write(call, flags, lateness)
        header = upload(torch.from_numpy(words), self._device)
        if sizes is not None:
            header[:, HEAD_WORDS : HEAD_WORDS + sizes.shape[1]] = sizes
        return header
