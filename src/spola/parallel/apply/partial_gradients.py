"""Finds the whole parameters that tensor peers each use on only their own heads, and sums their gradients.

Plans leave some out, such as a norm over each head. The autograd graph shows them for any model: they are its leaves
between a layer that is cut by rows and the layers cut by columns that feed it.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_ENDS, _NEEDS_WHOLE = "spola: sums the peers' gradients", "spola: needs a whole gradient"
_SUMS = "spola: sums its parameters' gradients"


def mark_summed(tensor: Tensor) -> Tensor:
    """The peers' parts of this tensor's gradient come together in its backward."""
    return _mark(tensor, _ENDS)


def mark_whole(tensor: Tensor) -> Tensor:
    """Every peer must get the whole gradient of this tensor."""
    return tensor if torch.compiler.is_compiling() else _mark(tensor, (_NEEDS_WHOLE, tensor.output_nr))


def _mark(tensor: Tensor, mark: object) -> Tensor:
    if not torch.compiler.is_compiling() and tensor.grad_fn is not None:
        node: Any = tensor.grad_fn
        node.metadata[mark] = True
    return tensor


class PartialGradients:
    def __init__(self, known: Collection[Tensor], total: Callable[[Tensor], Tensor]) -> None:
        """The gradients of `known` are summed elsewhere. `total` sums a tensor over the peers."""
        self._summed, self._total = set(known), total

    def __deepcopy__(self, _memo: object) -> "PartialGradients":
        return self

    def follow(self, part: Tensor, layer: str) -> None:
        """Looks at what has made `part`, which is this rank's share of the input of `layer`."""
        if torch.compiler.is_compiling() or part.grad_fn is None:
            return
        edges: list[tuple[Any, int]] = [(part.grad_fn, part.output_nr)]
        seen = set()
        while edges:
            node, number = edges.pop()
            if node is None or _ENDS in node.metadata:
                continue
            if (_NEEDS_WHOLE, number) in node.metadata:
                raise ValueError(
                    f"The tensor plan cuts {layer} by rows, but a part of its input comes from whole activations by "
                    "way of no layer that is cut by columns, so their gradients would be wrong. Use a tensor-parallel "
                    "size of 1, or a tensor_plan that cuts that way too."
                )
            if node not in seen:
                seen.add(node)
                edges += node.next_functions
                self._sum_gradients(node)

    def _sum_gradients(self, node: Any) -> None:
        """On their way from this node, and not at the parameter, which a penalty reaches whole on every peer."""
        leaves = [getattr(following, "variable", None) for following, _ in node.next_functions]
        is_own = [isinstance(x, nn.Parameter) and not isinstance(x, DTensor) and x not in self._summed for x in leaves]
        if any(is_own) and _SUMS not in node.metadata:
            node.metadata[_SUMS] = True
            node.register_hook(partial(self._totals, is_own))

    def _totals(self, is_own: list[bool], grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(
            self._total(one) if own and one is not None else one for own, one in zip(is_own, grads, strict=True)
        )
