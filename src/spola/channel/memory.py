"""Whether a tensor has the memory that it claims, and how to keep that memory in place while a call is under way.

The core trusts every address. So a tensor's address is taken only if `is_dense` holds, any other tensor is copied only
if it has no `memory_problem`, and a call that outlasts its caller's frame keeps what `hold` gives.
"""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_PLAIN = (Tensor, torch.nn.Parameter)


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
    if inner := _inner_tensors(tensor):
        return next(filter(None, (memory_problem(part, written) for part in inner)), None)
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        return "belongs to a transform of torch.func, but it must be a plain tensor; make the call outside of that"
    if tensor.is_cpu and tensor.untyped_storage().device.type == "meta":
        return "is a fake tensor, but it must have values; make it outside of FakeTensorMode"
    if tensor._is_zerotensor():
        return (
            "is one of torch's immutable zero tensors, but the call writes to it; pass a clone()" if written else None
        )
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
    storages = [storage for tensor in tensors for storage in _storages(tensor)]
    with _lock:
        return [*tensors, *map(_held, storages)]


class _FixedSize:
    """Owns a storage's memory while it lives. The storage only points there, and so is not resizable."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        self._owner = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, len(storage))
        storage._swap_data_ptr_(self._owner)

    def __del__(self) -> None:
        if self._storage.data_ptr() == self._owner.data_ptr():  # Unless share_memory_ has given it other memory.
            self._storage._swap_data_ptr_(self._owner)


_CAN_FIX = hasattr(UntypedStorage, "_swap_data_ptr_")
_fixed: weakref.WeakValueDictionary[int, _FixedSize] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _held(storage: UntypedStorage) -> object:
    """All calls on one storage share one `_FixedSize`, so that they may end in any order."""
    fixed = _fixed.get(storage._cdata)
    is_plain = storage.device.type == "cpu" and not storage.is_shared()  # A shared one would cease to look so.
    if fixed is None and _CAN_FIX and is_plain and storage.resizable() and len(storage):
        fixed = _fixed[storage._cdata] = _FixedSize(storage)
    return storage if fixed is None else fixed


def _storages(tensor: Tensor) -> Iterator[UntypedStorage]:
    if (storage := _own_storage(tensor)) is not None:
        yield storage
    else:
        for part in _inner_tensors(tensor):
            yield from _storages(part)


def _own_storage(tensor: Tensor) -> UntypedStorage | None:
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError:
        return None
    return storage


def _inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Those that hold the values of a sparse tensor, or of a subclass that names them."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]
