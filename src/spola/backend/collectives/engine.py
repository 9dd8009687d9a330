"""The four data movements that every collective comes down to, their reductions, and how one host makes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NoReturn

import torch
import torch.distributed as dist

from spola import _core
from spola.memory.tensors import NAMES, TYPES, Span

# By `hash(op)`, which is the operation's number and the quickest thing to ask of a ReduceOp.
_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_LOGICAL = {"SUM": "BOR", "PRODUCT": "BAND"}
NOTHING: Span = (0, 0)


@dataclass(frozen=True)
class Reduction:
    name: str
    dtype: torch.dtype
    """The type of the elements as the core sees them."""
    op: _core.Op
    kernel: _core.Reduction


@cache
def reduction_for(dtype: torch.dtype, op: int) -> Reduction:
    name = _OPS[op]
    element = torch.uint8 if dtype == torch.bool else dtype.to_real()
    if name not in _core.Op.__members__:
        raise ValueError(f"the spola backend has no {name}; its reductions are {', '.join(_core.Op.__members__)}")
    if (
        element not in TYPES
        or (name.startswith("B") and element.is_floating_point)
        or (dtype.is_complex and name not in ("SUM", "AVG"))
        or (dtype == torch.bool and name == "AVG")
    ):
        raise ValueError(f"{name} is not defined for {NAMES[dtype]}; convert the tensor first")
    native = _core.Op[_LOGICAL.get(name, name) if dtype == torch.bool else name]
    return Reduction(name, element, native, _core.Reduction(TYPES[element], native))


class Engine:
    """Within one host: see csrc/collectives/. `ClusterEngine` does the same across hosts.

    Every method is collective. `call` is the text on which the ranks must agree, and sequences have a part a rank.
    """

    def __init__(self, connection: _core.Connection, timeout: float) -> None:
        self._connection, self.timeout = connection, timeout

    def refuse(self, complaint: str) -> NoReturn:
        """In place of any call: every rank raises `ValueError(complaint)`."""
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
