"""A tensor that stands for the values of quantised matrices.

Transposing, slicing, stacking and joining keep the codes where they lie, so transformers' conversions, DTensor and the
cuts of a layout need to know nothing of them. The kernels read the codes. Any other operation gets a widened copy.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spola import _core
from spola.compat.dtensor import values
from spola.compat.tensors import TO_COPY, UNSAFE_VIEW, make_wrapper, tree_map_only, without_torch_function
from spola.kernels.native import NATIVE_TYPES
from spola.kernels.quantised.codes import Matrices, Part

aten = torch.ops.aten


class Quantised(Tensor):
    """[rows, columns] or [experts, rows, columns], or with the last two swapped if it `is_transposed`."""

    __slots__ = ("is_transposed", "matrices")
    __torch_function__ = without_torch_function
    matrices: Matrices
    is_transposed: bool

    def __new__(cls, matrices: Matrices, dtype: torch.dtype, ndim: int, is_transposed: bool = False) -> "Quantised":
        shape, strides = [matrices.rows, matrices.columns], [matrices.columns, 1]
        if is_transposed:
            shape, strides = shape[::-1], strides[::-1]
        if ndim == 3:
            shape, strides = [len(matrices.parts), *shape], [matrices.rows * matrices.columns, *strides]
        self: Quantised = make_wrapper(cls, shape, strides, dtype=dtype, device=matrices.device)
        self.matrices, self.is_transposed = matrices, is_transposed
        return self

    @staticmethod
    def of(parts: Part | Sequence[Part], dtype: torch.dtype) -> "Quantised":
        """A matrix, or one for each expert."""
        listed = [parts] if isinstance(parts, Part) else parts
        first = listed[0]
        matrices = Matrices([[part] for part in listed], len(first.rows), len(first.columns), first.codes.device)
        return Quantised(matrices, dtype, 2 if isinstance(parts, Part) else 3)

    @property
    def packed_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.matrices.tensors())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """torch would take any tensor's shape and type, and leave the codes as they are."""
        if not isinstance(other, Quantised) or other.matrices is not self.matrices:
            raise ValueError("Quantised weights cannot change, but their .data is set. Widen them first.")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]

    def native(self) -> _core.QuantisedStack:
        """For as long as this tensor lives."""
        return self.matrices.native.transposed() if self.is_transposed else self.matrices.native

    def widen(self) -> Tensor:
        plain = self.matrices.widen(self.dtype)
        plain = plain if self.ndim == 3 else plain[0]
        return plain.mT if self.is_transposed else plain

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Quantised({list(self.shape)}, {self.dtype}, {self.packed_bytes:,} bytes on {self.device})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (rule := _RULES.get(function)) and (result := rule(*args, **kwargs)) is not None:
            return result
        if function.overloadpacket.__name__.endswith("_") and isinstance(args[0], Quantised):
            raise ValueError(f"Quantised weights cannot change, but {function} writes to them. Widen them first.")
        if (result := function.decompose(*args, **kwargs)) is not NotImplemented:  # Inference mode does not do that.
            return result
        # A transposed tensor stays so through `contiguous()`, and its widened copy may then have no such view.
        plain = aten.reshape if function in (aten.view.default, UNSAFE_VIEW) else function
        with _for_a_view_of(args[0]) if function.is_view else nullcontext():
            args, kwargs = tree_map_only(Quantised, Quantised.widen, (args, kwargs))
        return plain(*args, **kwargs)


def is_quantised(tensor: Tensor) -> bool:
    """Also for a DTensor."""
    return isinstance(values(tensor), Quantised)


def widened(tensor: Tensor) -> Tensor:
    return tensor.widen().contiguous() if isinstance(tensor, Quantised) else tensor


def _for_a_view_of(x: Tensor) -> AbstractContextManager[Any]:
    """Only an inference tensor may have one as its view."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() and not x.is_inference() else nullcontext()


def _like(
    x: Quantised, matrices: Matrices | None = None, *, ndim: int = 0, flips: bool = False, dtype: Any = None
) -> Quantised:
    with _for_a_view_of(x):
        return Quantised(matrices or x.matrices, dtype or x.dtype, ndim or x.ndim, x.is_transposed != flips)


def _axis(x: Quantised, dim: int) -> int:
    """Of `Matrices`."""
    axis = dim % x.ndim + 3 - x.ndim
    return 3 - axis if axis and x.is_transposed else axis


def _copy(x: Quantised, dtype: Any = None, device: Any = None, **_: Any) -> Tensor | None:
    if dtype not in (None, *NATIVE_TYPES):
        return None
    return _like(x, None if device in (None, x.device) else x.matrices.to(device), dtype=dtype)


def _transpose(x: Quantised, first: int = 0, second: int = 1) -> Tensor | None:
    return _like(x, flips=True) if {_axis(x, first), _axis(x, second)} == {1, 2} else None


def _permute(x: Quantised, dims: Sequence[int]) -> Tensor | None:
    order = [dim % x.ndim for dim in dims]
    return _like(x, flips=order[-1] < order[-2]) if x.ndim == 2 or order[0] == 0 else None


def _view(x: Quantised, shape: Sequence[int]) -> Tensor | None:
    same = list(shape) == list(x.shape) or torch.empty(x.shape, device="meta").view(shape).shape == x.shape
    return _like(x) if same else None


def _slice(
    x: Quantised, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor | None:
    span, axis = range(x.shape[dim])[start:end], _axis(x, dim)
    if step != 1 or (axis and not span):
        return None
    return _like(x, None if len(span) == x.shape[dim] else x.matrices.cut(axis, span))


def _select(x: Quantised, dim: int, index: int) -> Tensor | None:
    return None if _axis(x, dim) else _like(x, replace(x.matrices, parts=[x.matrices.parts[index]]), ndim=2)


def _split(x: Quantised, size: int, dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, first, first + size) for first in range(0, x.shape[dim], size)]


def _are_alike(tensors: Sequence[Any]) -> bool:
    return (
        all(isinstance(x, Quantised) for x in tensors)
        and len({(x.is_transposed, x.dtype, x.ndim, x.matrices.columns) for x in tensors}) == 1
    )


def _stack(tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    first = tensors[0]
    if dim != 0 or not _are_alike(tensors) or any(x.ndim != 2 or x.shape != first.shape for x in tensors):
        return None
    return _like(first, replace(first.matrices, parts=[x.matrices.parts[0] for x in tensors]), ndim=3)


def _cat(tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    if not _are_alike(tensors) or _axis(first := tensors[0], dim) != 1:
        return None
    experts = zip(*(x.matrices.parts for x in tensors), strict=True)
    parts = [[part for own in expert for part in own] for expert in experts]
    return _like(first, replace(first.matrices, parts=parts, rows=sum(x.matrices.rows for x in tensors)))


def _embedding(x: Quantised, ids: Tensor, *_: Any) -> Tensor | None:
    """Embeddings are quantised where they are tied to the head."""
    if x.is_transposed or len(x.matrices.parts[0]) != 1:
        return None
    if not x.is_meta and ids.numel() and not (ids.min() >= 0 and ids.max() < len(x)):
        raise IndexError(f"The token ids reach from {ids.min()} to {ids.max()}, but there are {len(x)} embeddings.")
    return Quantised.of(x.matrices.parts[0][0].gather(ids.flatten()), x.dtype).widen().view(*ids.shape, x.shape[1])


_RULES: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _like,
    aten.detach.default: _like,
    aten.clone.default: _copy,
    TO_COPY: _copy,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.view.default: _view,
    aten.unsqueeze.default: lambda x, dim: _like(x, ndim=3) if (x.ndim, dim) == (2, 0) else None,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.split.Tensor: _split,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
    aten.embedding.default: _embedding,
}
"""Each gives None for arguments that need the values."""
