"""Row kernels. Each module here is a kernel set with the functions of `Kernels`; `reference` defines their results."""

from typing import NamedTuple, Protocol

from torch import Tensor

from spola.kernels.quant import Quant


class Sorted(NamedTuple):
    places: Tensor
    """In the keys' shape: where each stands, or -1."""
    sources: Tensor
    """[size]: the number of the key in each place, or -1."""
    counts: Tensor
    """[bins + 1]: the keys of each bin, and last those that are out of range."""


class Kernels(Protocol):
    NAME: str

    def sort_keys(self, keys: Tensor, bins: int, size: int, align: int = 1, room: int = 0) -> Sorted: ...

    def spread_rows(self, source: Tensor, places: Tensor, slots: Tensor, padded: bool) -> Tensor: ...

    def gather_rows(self, source: Tensor, index: Tensor) -> Tensor: ...

    def quantise_rows(
        self, source: Tensor, index: Tensor, quant: Quant, experts: Tensor | None
    ) -> tuple[Tensor, Tensor]: ...

    def sum_slots(self, rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor: ...

    def weigh_back(self, grads: Tensor, rows: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor | None]: ...
