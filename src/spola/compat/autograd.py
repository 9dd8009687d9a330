"""What autograd knows of the pass that is running."""

from collections.abc import Callable

import torch

at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback

fills_grad: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""Whether this backward pass adds to `.grad`, as one by `torch.autograd.grad` does not."""

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_reentrant_checkpoint() -> bool:
    """Whether this is the forward of an autograd function, which unlike `no_grad` also turns off forward-mode AD."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_checkpoint() -> bool:
    """Whether backward may run this code again, or is doing so. A checkpoint that is not reentrant sets these hooks."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or in_reentrant_checkpoint() or in_backward()
