"""Tensors as the native core sees them: an element type, and contiguous bytes that exist and stay in place.

The core trusts every address. So a tensor's address is taken only if `is_dense` holds, any other tensor is copied only
if it has no `memory_problem`, and a call that outlasts its caller's frame keeps what `hold` gives.
"""

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage

from spola import _core
from spola.compat.tensors import inner_tensors, is_immutable_zero, is_in_transform, keep_in_place
from spola.memory import pool

_PLAIN = (Tensor, torch.nn.Parameter)
TYPES: dict[torch.dtype, _core.Type] = {getattr(torch, kind.name): kind for kind in _core.Type}
NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

Span = tuple[int, int]
"""An address and a number of bytes."""


def is_dense(tensor: Tensor) -> bool:
    """Whether the bytes at `data_ptr()` exist, and are the values of this strided tensor in order."""
    if type(tensor) not in _PLAIN or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:  # A zero tensor, or one of torch.func.
        return False
    nbytes = tensor.nbytes
    return nbytes == 0 or (start != 0 and tensor.data_ptr() + nbytes <= start + len(storage))


def extent(tensor: Tensor) -> int:
    """The bytes from a strided tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def storage_problem(tensor: Tensor) -> str | None:
    """What to say of a strided tensor whose storage was freed or shrunk. torch's own operations do not check that."""
    try:
        stored = len(tensor.untyped_storage())
    except NotImplementedError:
        return None
    needed = int(tensor.storage_offset()) * tensor.itemsize + extent(tensor)
    if stored >= needed or tensor.numel() == 0:
        return None
    return f"needs {needed} bytes of its storage, which was freed or shrunk to {stored}; give it its memory back first"


def memory_problem(tensor: Tensor, written: bool = False) -> str | None:
    """Why the tensor's values cannot be read, or `written`, as the rest of a sentence about it. None if they can."""
    if tensor.layout is torch.strided and is_dense(tensor):
        return None
    if tensor.is_nested:
        return "is nested, but it must have one shape; pass its values()"
    if inner := inner_tensors(tensor):
        return next(filter(None, (memory_problem(part, written) for part in inner)), None)
    if is_in_transform(tensor):
        return "belongs to a transform of torch.func, but it must be a plain tensor; make the call outside of that"
    if tensor.is_cpu and tensor.untyped_storage().device.type == "meta":
        return "is a fake tensor, but it must have values; make it outside of FakeTensorMode"
    if is_immutable_zero(tensor):
        return (
            "is one of torch's immutable zero tensors, but the call writes to it; pass a clone()" if written else None
        )
    if type(tensor) in _PLAIN and tensor.layout is torch.strided and _own_storage(tensor) is None:
        return "has no memory, as after `.data =` with a DTensor; assign a plain tensor, such as its full_tensor()"
    return storage_problem(tensor)


def alias(tensor: Tensor) -> Tensor:
    """The same view of the same storage, whatever `.data =`, `set_` or `resize_` make of `tensor` later.

    A subclass that only wraps other tensors has no storage to lose, and may not know `detach`, so it stands for itself.
    """
    return tensor if type(tensor) not in _PLAIN and _own_storage(tensor) is None else tensor.detach()


def hold(*tensors: Tensor) -> list[object]:
    """The tensors stay alive, and their memory where it is, until this list is cleared or dropped.

    Meanwhile torch refuses to resize their storages, which would free it. It cannot be made to before 2.12, nor for
    shared memory.
    """
    return [*tensors, *(keep_in_place(storage) for tensor in tensors for storage in _storages(tensor))]


def _storages(tensor: Tensor) -> Iterator[UntypedStorage]:
    if (storage := _own_storage(tensor)) is not None:
        yield storage
    else:
        for part in inner_tensors(tensor):
            yield from _storages(part)


def _own_storage(tensor: Tensor) -> UntypedStorage | None:
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError:
        return None
    return storage


def check_memory(tensor: torch.Tensor, written: bool = False) -> None:
    if problem := memory_problem(tensor, written):
        raise ValueError(f"A tensor {problem}.")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor itself if it is dense, and else a dense copy. Raises `ValueError` if it has no values to copy."""
    if is_dense(tensor):
        return tensor
    check_memory(tensor)
    return pool.empty(tensor.shape, tensor.dtype).copy_(tensor.detach())


def span(tensor: torch.Tensor) -> Span:
    return tensor.data_ptr(), tensor.nbytes


def spans(address: int, sizes: Sequence[int]) -> list[Span]:
    """One after another."""
    return list(zip(itertools.accumulate(sizes, initial=address), sizes, strict=False))


def row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize


def row_spans(tensor: Tensor, counts: Sequence[int]) -> list[Span]:
    """A dense tensor's bytes, cut after each count of rows."""
    width = row_bytes(tensor)
    return spans(tensor.data_ptr(), [count * width for count in counts])


def bytes_at(where: Span) -> torch.Tensor:
    """A uint8 tensor over memory that the caller keeps alive."""
    address, nbytes = where
    if nbytes == 0:
        return pool.empty((0,), torch.uint8)
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    """A copy that autograd does not see, like a write by the core, on any thread and into any kind of tensor."""
    with torch.inference_mode():
        target.data.copy_(source)


def describe(tensor: object) -> str:
    """For messages: `float32[4, 8]`."""
    if not isinstance(tensor, torch.Tensor):
        return f"a {type(tensor).__name__}"
    if tensor.is_nested:
        return "a nested tensor"
    return f"{NAMES[tensor.dtype]}{list(tensor.shape)}"


def empty_on(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return pool.empty(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`, without waiting for the work before it."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)
