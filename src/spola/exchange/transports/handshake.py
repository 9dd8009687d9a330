"""Ranks compare their calls before rows move, since a backend may crash or hang on sizes that do not match."""

import time
from contextlib import AbstractContextManager
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spola.exchange.transports.all_to_all import AllToAll
from spola.exchange.transports.communicator import Communicator
from spola.group.team import NOTE_BYTES, check_same, read_note, write_note

# A header is [flags, lateness, text..., sizes...]. All have one length, so that any two calls can meet.
_WORDS, _FIXED = 512, 2 + NOTE_BYTES // 8
MOST_SIZES = _WORDS - _FIXED
_REFUSED = 1 << 31


def reads_are_free(device: torch.device) -> bool:
    """To read a GPU's tensor, the host has to wait for all work before it, and the GPU then waits for the host."""
    return device.type == "cpu"


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`, without that wait."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


class Reply(NamedTuple):
    flags: int
    """Those of all ranks, joined."""
    sent: NDArray[np.int64]
    received: NDArray[np.int64]


class Handshakes:
    def __init__(self, comm: Communicator, wire: AllToAll, device: torch.device) -> None:
        self._comm, self._wire, self._device, self._ranks = comm, wire, device, len(comm.names)
        self.waited = np.zeros(self._ranks)
        self._last_wait_ns = 0

    def exchange(self, call: str, flags: int = 0, sizes: Tensor | None = None) -> Reply:
        """Collective, with one read from the device. Rank r gets `sizes[r]`, up to MOST_SIZES integers."""
        header, ones = self._header(call, flags, sizes), [1] * self._ranks
        start = self._mark()
        arrived = self._wire.all_to_all(call, header, ones, ones)
        end = self._mark()
        sent, received = torch.stack([header, arrived]).cpu().numpy()
        if start and end:
            self._last_wait_ns = int(start.elapsed_time(end) * 1e6)
        return Reply(self._read(received), sent[:, _FIXED:], received[:, _FIXED:])

    def refuse(self, complaint: str) -> NoReturn:
        self.exchange(complaint, _REFUSED)
        raise AssertionError("a handshake with a complaint raises")

    def in_background(self, call: str) -> AbstractContextManager[object]:
        return self._wire.in_background(call, self._header(call, 0, None), lambda arrived: self._read(arrived.numpy()))

    def _mark(self) -> torch.cuda.Event | None:
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _header(self, call: str, flags: int, sizes: Tensor | None) -> Tensor:
        words = np.zeros((self._ranks, _WORDS), np.int64)
        # A host's clock does not say when its GPU came. But all leave together, so the latest has waited least.
        words[:, :2] = flags, -self._last_wait_ns if self._device.type == "cuda" else time.time_ns()
        words[:, 2:_FIXED] = np.frombuffer(write_note(call), np.int64)
        header = upload(torch.from_numpy(words), self._device)
        if sizes is not None:
            header[:, _FIXED : _FIXED + sizes.shape[1]] = sizes
        return header

    def _read(self, headers: NDArray[np.int64]) -> int:
        # However far the hosts' clocks are apart, no peer is charged more than this rank has waited.
        came, flags = headers[self._comm.rank, 1], 0
        self.waited += (headers[:, 1] - came).clip(0, max(0, time.time_ns() - came)) / 1e9
        calls = [read_note(words.tobytes()) for words in headers[:, 2:_FIXED]]
        for theirs, their_call in zip(headers[:, 0].tolist(), calls, strict=True):
            if theirs & _REFUSED:
                raise ValueError(their_call)
            flags |= theirs
        check_same(calls, self._comm.names)
        return flags
