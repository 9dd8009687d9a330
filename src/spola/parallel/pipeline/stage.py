"""Makes a model's own forward run only one stage's blocks.

Every stage runs the model's code around the blocks, so each makes its own masks and rotary tables, and nothing is
traced. A block of another stage computes nothing. The one just before this stage answers with what it gave there, and
all others with NaN, which shows in the result if the model takes anything else from another stage.
"""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spola.compat.autograd import in_backward
from spola.compat.tensors import tree_leaves, tree_map_only
from spola.launch.failures import is_out_of_memory
from spola.models.wrapping import wrap_forward
from spola.parallel.plan.stages import Stages

_Container = MutableMapping[Any, Any] | list[Any]


class Handover(NamedTuple):
    """What the model gives on any stage but the last."""

    passed: Any
    """The last block's result, and the contents of those of its arguments that blocks fill for later ones."""
    router_logits: Any


class _Done(Exception):
    """Leaves the model's forward."""


class Stage:
    def __init__(self, model: nn.Module, stages: Stages, number: int) -> None:
        self.received: Any = None
        """The `passed` of the stage before, for the coming forward."""
        self.is_open = False
        self.handover: Handover | None = None
        self._name, self._own, self._count = type(model).__name__, stages.span(number), len(stages.blocks)
        self._is_last, self._is_tried = self._own.stop == self._count, False
        # transformers gives the routers' logits with the decoder's result, so that must come to its end.
        self._stops_at_head = stages.head is not None
        self._begin()
        for index, block in enumerate(stages.blocks):
            if index in self._own:
                block.register_forward_pre_hook(partial(self._enter, index), with_kwargs=True, prepend=True)
                block.register_forward_hook(partial(self._leave, index))
            else:
                wrap_forward(block, self._stand_in, index)
        if stages.head is not None and not self._is_last:
            wrap_forward(stages.head, _stop)
            for module in model.modules():
                if module is not model and stages.blocks[0] in module.modules():
                    module.register_forward_hook(self._note_router_logits)
        wrap_forward(model, self._run)
        model.register_forward_hook(self._keep)  # After FSDP2's, which may put other tensors in the result.

    def __deepcopy__(self, _memo: object) -> "Stage":
        return self

    def _begin(self) -> None:
        self._passed: Any = None
        self._next, self._poison, self._router_logits = 0, None, None
        self._containers: dict[str, tuple[_Container, list[int]]] = {}
        self._filled: dict[int, _Container] = {}

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_open:
            raise ValueError(
                f"{self._name} is cut into pipeline stages, so no rank can run it alone. Use fleet.forward_backward."
            )
        try:
            result = self._own_part(partial(forward, *args, **kwargs))
            if not self._is_tried and not _any(self.received, _is_not_finite):  # That would explain a NaN too.
                if self._own.start and _any(getattr(result, "logits", result), torch.isnan):
                    raise self._refusal("its blocks use more of an earlier stage than what the last block there gives")
                self._is_tried = True
            return result
        except (LookupError, AttributeError, TypeError, RuntimeError) as error:
            if self._is_tried or isinstance(error, dist.DistError) or is_out_of_memory(error):
                raise
            said = f"{type(error).__name__}: {str(error).rstrip('.')}"
            raise self._refusal(f"it fails with {said}, unless it does so without stages too") from error
        finally:
            self._begin()

    def _own_part(self, forward: Callable[[], Any]) -> Any:
        try:
            result = forward()
        except _Done:
            result = None
        if self._next < self._own.stop:
            raise self._refusal(f"it ran only {self._next} of its {self._count} blocks")
        return result if self._is_last else Handover(self._passed, self._router_logits)

    def _keep(self, _model: nn.Module, _args: object, output: Any) -> None:
        self.handover = None if self._is_last else output

    def _note_router_logits(self, _module: nn.Module, _args: object, output: Any) -> None:
        self._router_logits = getattr(output, "router_logits", self._router_logits)

    def _count_block(self, index: int) -> None:
        if index != self._next:
            raise self._refusal(f"it does not run each block once and in order (block {index} ran as {self._next})")
        self._next += 1

    def _enter(self, index: int, _block: nn.Module, args: Any, kwargs: Any) -> None:
        if not in_backward():
            self._count_block(index)
            self._containers = {place: (one, _identities(one)) for place, one in _containers(args, kwargs).items()}

    def _leave(self, index: int, _block: nn.Module, _args: object, output: Any) -> Any:
        if in_backward() or self._is_last:
            return None
        self._filled |= {id(one): one for one, before in self._containers.values() if _identities(one) != before}
        if index + 1 < self._own.stop:
            return None
        filled = {place: one for place, (one, _) in self._containers.items() if id(one) in self._filled}
        if {id(one) for one in filled.values()} != self._filled.keys():
            raise self._refusal(f"its blocks fill a list or dict that block {index} does not get")
        self._passed = output, {place: [*one] if isinstance(one, list) else {**one} for place, one in filled.items()}
        if not self._stops_at_head:
            raise _Done
        self._poison = _poisoned(output)
        return self._poison

    def _stand_in(self, _forward: Callable[..., Any], index: int, /, *args: Any, **kwargs: Any) -> Any:
        self._count_block(index)
        if index + 1 != self._own.start:
            self._poison = _poisoned(self.received[0]) if self._poison is None else self._poison
            return self._poison
        (output, filled), containers = self.received, _containers(args, kwargs)
        for place, contents in filled.items():
            container = self._filled[id(containers[place])] = containers[place]
            container.clear()
            container.extend(contents) if isinstance(container, list) else container.update(contents)
        return output

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._name} cannot be cut into stages: {reason}. Use a pipeline-parallel size of 1.")


def _stop(_forward: Callable[..., Any], /, *_args: Any, **_kwargs: Any) -> None:
    raise _Done


def _containers(args: Any, kwargs: Any) -> dict[str, _Container]:
    given = [*enumerate(args), *kwargs.items()]
    return {str(place): value for place, value in given if isinstance(value, MutableMapping | list)}


def _identities(container: _Container) -> list[int]:
    return list(map(id, container if isinstance(container, list) else container.values()))


def _poisoned(tree: Any) -> Any:
    def poison(tensor: Tensor) -> Tensor:
        is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        return torch.full_like(tensor, torch.iinfo(tensor.dtype).max if is_integer else torch.nan)

    return tree_map_only(Tensor, poison, tree)


def _is_not_finite(tensor: Tensor) -> Tensor:
    return tensor.isnan() | tensor.isposinf()  # A mask may be passed on, with its minus infinities.


def _any(tree: Any, holds: Callable[[Tensor], Tensor]) -> bool:
    return any(bool(holds(leaf).any()) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
