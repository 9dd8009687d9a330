"""Tensors, storages and modules."""

import contextlib
import copy
import threading
import weakref
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import (
    tree_any_only as tree_any_only,
    tree_leaves as tree_leaves,
    tree_map_only as tree_map_only,
)

COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
"""Where the wrappers of `torch.compile` and of activation checkpointing keep the module."""

multiply_each = torch._foreach_mul_
is_immutable_zero = Tensor._is_zerotensor
count_of_writes = attrgetter("_version")
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default
"""What `to` and `reshape` become for a subclass, where they copy."""
make_wrapper: Any = Tensor._make_wrapper_subclass
without_torch_function: Any = torch._C._disabled_torch_function_impl


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_in_transform(tensor: Tensor) -> bool:
    """Whether it belongs to a transform of torch.func."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Those that hold the values of a sparse tensor, or of a subclass that names them."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def with_parameters(layer: nn.Module, **parameters: Tensor) -> Any:
    """A shallow copy of a layer, with any tensors in the place of parameters."""
    twin: Any = copy.copy(layer)
    twin._parameters = layer._parameters | parameters
    return twin


@contextlib.contextmanager
def swapped_parameters(layer: nn.Module, parameters: dict[str, Any]) -> Iterator[None]:
    """For this block, the layer has any tensors, or None, in the place of parameters."""
    before = dict(layer._parameters)
    layer._parameters.update(parameters)
    try:
        yield
    finally:
        layer._parameters.update(before)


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


def keep_in_place(storage: UntypedStorage) -> object:
    """The storage cannot be resized while the result lives. Calls share one, so that they may end in any order."""
    is_plain = storage.device.type == "cpu" and not storage.is_shared()  # A shared one would cease to look so.
    with _lock:
        fixed = _fixed.get(storage._cdata)
        if fixed is None and _CAN_FIX and is_plain and storage.resizable() and len(storage):
            fixed = _fixed[storage._cdata] = _FixedSize(storage)
    return storage if fixed is None else fixed
