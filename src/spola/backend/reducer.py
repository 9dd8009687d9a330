"""Keeps alive the `Work` that DDP's `join` hands to torch's reducer.

The reducer holds only the C++ half of a `Work` that is written in Python. Once the Python half is freed, its wait never
ends, and nothing tells a `Work` that it is held so. The one method through which that happens is therefore wrapped.
"""

import functools
import weakref
from typing import Any

import torch.distributed as dist

from spola.backend.work import Work


@functools.cache
def keep_forward_pass_work() -> None:
    reducers: Any = dist.Reducer
    set_handle = reducers._set_forward_pass_work_handle
    kept: weakref.WeakKeyDictionary[dist.Reducer, Work] = weakref.WeakKeyDictionary()

    def set_and_keep(reducer: dist.Reducer, work: dist.Work, divide_by_initial_world_size: bool) -> None:
        if isinstance(work, Work):
            kept[reducer] = work
        set_handle(reducer, work, divide_by_initial_world_size)

    reducers._set_forward_pass_work_handle = set_and_keep
