"""Makes a penalty on the weights count once, however many ranks add up a parameter's gradient.

Every rank's loss has the whole penalty, so its gradient needs the mean over the ranks that hold the same values. The
data's gradient needs the mean over the data ranks instead. Where those counts differ, as they do for spread experts,
the model computes with an alias of the parameter, whose backward makes up the difference.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from spola.compat.dtensor import values
from spola.compat.tensors import swapped_parameters
from spola.models.wrapping import wrap_forward
from spola.parallel.mesh import Mesh
from spola.parallel.plan import ModelPlan

_Aliased = list[tuple[str, float, bool]]
"""Parameters' names below a module, the factors of their gradients, and whether they are experts' weights."""


def count_penalties_once(model: nn.Module, plan: ModelPlan, mesh: Mesh) -> dict[str, float]:
    """Gives each parameter's factor for the sum of its gradients."""
    degrees, factors = mesh.degrees, {}
    aliased: dict[str, _Aliased] = defaultdict(list)
    for name, cut in plan.cuts.items():
        copies = degrees.expert_replicas if cut.expert else degrees.ranks if cut.partial else degrees.data_ranks
        factors[name], path = 1 / copies, name.split(".")
        if copies != degrees.data_ranks and not cut.is_absent:
            # Only their layer reads experts' weights. Any module above another weight may read it, and be called.
            for depth in [len(path) - 1] if cut.expert else range(len(path)):
                aliased[".".join(path[:depth])].append(
                    (".".join(path[depth:]), copies / degrees.data_ranks, cut.expert)
                )
    for owner, names in aliased.items():
        if type(module := model.get_submodule(owner)).forward is not nn.Module.forward:
            wrap_forward(module, _run, module, names)
    return factors


def _run(forward: Callable[..., Any], module: nn.Module, names: _Aliased, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with _aliases(module, names):
        return forward(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _aliases(module: nn.Module, names: _Aliased) -> ExitStack:
    stack = ExitStack()
    for name, factor, is_expert in names:
        path, _, leaf = name.rpartition(".")
        try:
            weight = getattr(owner := module.get_submodule(path), leaf)
        except AttributeError:  # An adapter that has been taken out.
            continue
        if weight.requires_grad and weight.is_leaf:  # Or a module further out has made its alias.
            stack.enter_context(swapped_parameters(owner, {leaf: _Alias.apply(weight, factor, is_expert)}))
    return stack


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, factor: float, in_place: bool) -> Tensor:
        ctx.factor, ctx.in_place = factor, in_place
        ctx.set_materialize_grads(False)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is not None and ctx.in_place:  # It is large, and the experts have just made it.
            values(grad).mul_(ctx.factor)
        return grad if grad is None or ctx.in_place else grad * ctx.factor, None, None
