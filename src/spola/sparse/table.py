"""The rows that one process holds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from spola import _core
from spola.memory import pool

_MAX_DIM = 1 << 16


@dataclass(frozen=True)
class Spec:
    """What a table is. Every process that uses or loads it must give the same."""

    name: str
    dim: int
    optimizer: str
    seed: int
    init_range: float

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w./@-]{1,128}", self.name, re.ASCII):
            raise ValueError(f"The table's name is {self.name!r}, but it must be 1 to 128 letters, digits or _.-/@.")
        if type(self.dim) is not int or not 1 <= self.dim <= _MAX_DIM:
            raise ValueError(f"dim is {self.dim!r}, but it must be an integer from 1 to {_MAX_DIM}.")
        if self.optimizer not in ("sgd", "adagrad"):
            raise ValueError(f"optimizer is {self.optimizer!r}, but the servers apply 'sgd' or 'adagrad'.")
        if type(self.seed) is not int or not 0 <= self.seed < 2**64:
            raise ValueError(f"seed is {self.seed!r}, but it must be an integer from 0 to 2**64 - 1.")
        if not 0 <= self.init_range < math.inf:
            raise ValueError(f"init_range is {self.init_range!r}, but it must be a number of at least 0.")

    @property
    def width(self) -> int:
        """The numbers in a row and its optimizer state."""
        return self.dim * (2 if self.optimizer == "adagrad" else 1)


class IdsByServer(NamedTuple):
    ids: Tensor
    """Each id once, grouped by server."""
    counts: list[int]
    """Each server's share of them."""
    places: Tensor
    """`ids[places]` is what was given."""


def sort_by_server(ids: Tensor, servers: int) -> IdsByServer:
    """`ids` is a contiguous int64 vector on the CPU, here and below."""
    distinct, places = pool.empty(ids.shape, torch.int64), pool.empty(ids.shape, torch.int64)
    counts = _core.sort_by_server(ids.data_ptr(), len(ids), servers, distinct.data_ptr(), places.data_ptr())
    return IdsByServer(distinct[: sum(counts)], counts, places)


def add_up(parts: Sequence[tuple[Tensor, Tensor]], servers: int = 1) -> tuple[IdsByServer, Tensor]:
    """Sums the gradients of equal ids, in the order of `parts`."""
    merged = sort_by_server(torch.cat([ids for ids, _ in parts]), servers)
    total = pool.empty((len(merged.ids), parts[0][1].shape[1]), torch.float32).zero_()
    for places, (_, gradients) in zip(merged.places.split([len(ids) for ids, _ in parts]), parts, strict=True):
        total.numpy()[places.numpy()] += gradients.numpy()  # Within a part, each id comes once.
    return merged, total


class Table:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        seed = xxhash.xxh3_64_intdigest(spec.name.encode(), spec.seed)  # So that two tables start differently.
        self._rows = _core.Table(spec.dim, spec.optimizer == "adagrad", seed, spec.init_range)

    def __len__(self) -> int:
        """The rows that have been updated. The others follow from the seed, and take no memory."""
        return len(self._rows)

    def pull(self, ids: Tensor) -> Tensor:
        rows = pool.empty((len(ids), self.spec.dim), torch.float32)
        self._rows.pull(ids.data_ptr(), len(ids), rows.data_ptr())
        return rows

    def push(self, ids: Tensor, gradients: Tensor, lr: float) -> None:
        """Each id comes once, and `gradients` is contiguous float32 [ids, dim]."""
        self._rows.push(ids.data_ptr(), len(ids), gradients.data_ptr(), lr)

    def read(self, start: int, count: int) -> tuple[Tensor, Tensor]:
        """Ids, and their rows with the optimizer's state beside them: [count, width]."""
        ids, rows = pool.empty((count,), torch.int64), pool.empty((count, self.spec.width), torch.float32)
        self._rows.read(start, count, ids.data_ptr(), rows.data_ptr())
        return ids, rows

    def write(self, ids: Tensor, rows: Tensor, server: int, servers: int) -> None:
        """Keeps, of what `read` gave, that which belongs to `server`."""
        self._rows.write(ids.data_ptr(), len(ids), rows.data_ptr(), server, servers)


class Tables(dict[str, Table]):
    """By name. A table is made when it is first asked for."""

    def of(self, spec: Spec) -> Table:
        if spec.name not in self:
            self[spec.name] = Table(spec)
        if (known := self[spec.name].spec) != spec:
            changed = [field for field, value in vars(spec).items() if value != getattr(known, field)]
            theirs, ours = (", ".join(f"{field}={getattr(s, field)!r}" for field in changed) for s in (known, spec))
            raise ValueError(
                f"The table {spec.name!r} was made or loaded with {theirs}, but a SparseEmbedding asks for it with "
                f"{ours}. Make them agree, or give it another name."
            )
        return self[spec.name]
