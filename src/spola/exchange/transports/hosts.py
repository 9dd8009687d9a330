"""The `Carrier` among hosts: each move is one round of the relay, and the calls are compared within it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from torch import Tensor

from spola.exchange.transports.carrier import REFUSED, Heads, Integers, Load, Reply
from spola.exchange.transports.relay import Relay


class HostCarrier:
    name, compares_all = "hosts", True

    def __init__(self, relay: Relay, heads: Heads) -> None:
        self._relay, self.heads = relay, heads

    def open(self, call: str, flags: int, sizes: Tensor, offer: Callable[[Integers], list[Load]]) -> Reply:
        loads = [Load(sizes, [1] * len(sizes)), *offer(sizes.numpy())]
        flags, (received, *early) = self._round(call, flags, loads)
        return Reply(flags, sizes.numpy(), received.numpy(), early)

    def move(self, call: str, load: Load, received: list[int]) -> Tensor:
        return self.compare_and_move(call, 0, load, received)[0]

    def compare_and_move(self, call: str, flags: int, load: Load, received: list[int]) -> tuple[Tensor, int]:
        flags, (rows,) = self._round(call, flags, [load], received)
        return rows, flags

    def refuse(self, complaint: str) -> NoReturn:
        self._round(complaint, REFUSED, [])
        raise AssertionError("a round with a complaint raises")

    def in_background(self, call: str) -> AbstractContextManager[object]:
        return nullcontext()

    def _round(
        self, call: str, flags: int, loads: Sequence[Load], received: list[int] | None = None
    ) -> tuple[int, list[Tensor]]:
        return self._relay.round(call, self.heads.write(call, flags), loads, self.heads.read, received)
