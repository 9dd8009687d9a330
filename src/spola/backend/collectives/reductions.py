"""Which reductions there are, for which types."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist

from spola import _core
from spola.memory.tensors import NAMES, TYPES

# By `hash(op)`, which is the operation's number and the quickest thing to ask of a ReduceOp.
_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_LOGICAL = {"SUM": "BOR", "PRODUCT": "BAND"}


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
