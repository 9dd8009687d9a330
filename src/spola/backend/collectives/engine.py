"""The four data movements that every collective comes down to, and how one host makes them."""

from collections.abc import Sequence
from typing import NoReturn, Protocol

from spola import _core
from spola.backend.collectives.reductions import Reduction
from spola.memory.tensors import Span

NOTHING: Span = (0, 0)


class Engine(Protocol):
    """Every method is collective. `call` is the text on which the ranks must agree. Sequences have a part a rank."""

    timeout: float
    """For the next call."""

    def refuse(self, complaint: str) -> NoReturn:
        """In place of any call: every rank raises `ValueError(complaint)`."""

    def barrier(self, call: str) -> None: ...

    def all_reduce(self, call: str, reduction: Reduction, data: Span) -> None: ...

    def reduce_scatter(self, call: str, reduction: Reduction, inputs: Sequence[Span], output: Span) -> None: ...

    def all_gather(self, call: str, data: Span, outputs: Sequence[Span]) -> None: ...

    def all_to_all(self, call: str, inputs: Sequence[Span], outputs: Sequence[Span]) -> None: ...


class HostEngine:
    """See csrc/collectives/collectives.hpp."""

    def __init__(self, connection: _core.Connection, timeout: float) -> None:
        self._connection, self.timeout = connection, timeout

    def refuse(self, complaint: str) -> NoReturn:
        _core.refuse(self._connection, self.timeout, complaint)

    def barrier(self, call: str) -> None:
        _core.barrier(self._connection, call, self.timeout)

    def all_reduce(self, call: str, reduction: Reduction, data: Span) -> None:
        _core.all_reduce(self._connection, call, self.timeout, reduction.kernel, data)

    def reduce_scatter(self, call: str, reduction: Reduction, inputs: Sequence[Span], output: Span) -> None:
        _core.reduce_scatter(self._connection, call, self.timeout, reduction.kernel, inputs, output)

    def all_gather(self, call: str, data: Span, outputs: Sequence[Span]) -> None:
        _core.all_gather(self._connection, call, self.timeout, data, outputs)

    def all_to_all(self, call: str, inputs: Sequence[Span], outputs: Sequence[Span]) -> None:
        _core.all_to_all(self._connection, call, self.timeout, inputs, outputs)
