"""Process groups: what torch has renamed, and what it has no public way to ask."""

import functools
import weakref
from typing import Any

import torch.distributed as dist

# torch 2.13 has renamed these, and warns at each call by their old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

store_of = dist.distributed_c10d._get_process_group_store


def timeout_of(group: dist.ProcessGroup) -> float:
    """In seconds, as `set_timeout` has left it."""
    if hasattr(group, "timeout"):
        return float(group.timeout)
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return float(getattr(options, "_timeout", dist.default_pg_timeout).total_seconds())


@functools.cache
def keep_forward_pass_work() -> None:
    """Keeps alive the `Work` that DDP's `join` hands to torch's reducer.

    The reducer holds only the C++ half of a `Work` that is written in Python. Once the Python half is freed, its wait
    never ends, and nothing tells a `Work` that it is held so. So the one method through which that happens is wrapped.
    """
    reducers: Any = dist.Reducer
    set_handle = reducers._set_forward_pass_work_handle
    kept: weakref.WeakKeyDictionary[dist.Reducer, dist.Work] = weakref.WeakKeyDictionary()

    def set_and_keep(reducer: dist.Reducer, work: dist.Work, divide_by_initial_world_size: bool) -> None:
        if type(work) is not dist.Work:
            kept[reducer] = work
        set_handle(reducer, work, divide_by_initial_world_size)

    reducers._set_forward_pass_work_handle = set_and_keep


def finish_backward(root: Any) -> None:
    """Has FSDP2 reduce whatever gradients a model's units hold, as it does when a backward pass ends."""
    root._get_fsdp_state()._root_post_backward_final_callback()
