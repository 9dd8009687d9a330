"""What an exchange and its calls accept, and the texts that ranks compare. A check gives its complaint, or None."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from spola.exchange.placement import Placement, read_placement
from spola.exchange.routed import Routed
from spola.group.team import Team, digest
from spola.kernels.quant import Quant
from spola.memory.tensors import NAMES, describe, memory_problem

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
MOST_SLOTS, _MOST_ALIGN = 2**31 - 1, 1 << 16
_MOST_EXPERTS = 1 << 20
_CHOICES = {"transport": ("auto", "shared", "collective"), "kernels": ("auto", "native", "triton", "torch")}


def dispatching(dtype: torch.dtype, width: int, options: str, experts: str) -> str:
    return f"dispatch({NAMES[dtype]}[T, {width}]{options}) to {experts}"


def combining(dtype: torch.dtype, width: int, weights: Tensor | None, options: str, number: int) -> str:
    weighted = "" if weights is None else f", weights={NAMES[weights.dtype]}"
    return f"combine({NAMES[dtype]}[R, {width}]{weighted}{options}) for dispatch {number}"


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _placed(name: str, tensor: Tensor, device: torch.device) -> str | None:
    if hasattr(tensor, "to_local"):
        return f"{name} is a DTensor, but it must be a plain tensor: pass {name}.to_local()"
    if tensor.layout is not torch.strided:
        return f"{name} has the layout {tensor.layout}, but it must be dense"
    if tensor.device != device:
        return f"{name} is on {tensor.device}, but it must be on {device} with the rest"
    if problem := memory_problem(tensor):
        return f"{name} {problem}"
    return None


def _weights(weights: Tensor, shape: tuple[int, ...], device: torch.device) -> str | None:
    if not isinstance(weights, Tensor) or weights.shape != shape or weights.dtype not in FLOATS:
        return f"weights is {describe(weights)}, but it must be {list(shape)} like expert_ids, of a float type"
    return _placed("weights", weights, device)


def _mask(mask: Tensor, ids: Tensor) -> str | None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape not in (ids.shape, ids.shape[:1]):
        return f"mask is {describe(mask)}, but it must be bool{list(ids.shape[:1])} or bool{list(ids.shape)}"
    return _placed("mask", mask, ids.device)


def options(x: Tensor, quant: Quant | str | None, align: int, capacity: int | None, experts: int) -> str | None:
    if not is_integer(align) or not 1 <= align <= _MOST_ALIGN:
        return f"align is {align!r}, but it must be an integer from 1 to {_MOST_ALIGN}"
    if capacity is not None and not (is_integer(capacity) and 0 < capacity <= MOST_SLOTS and capacity % align == 0):
        return f"capacity is {capacity!r}, but it must be a number of rows above 0, and a multiple of align ({align})"
    if not isinstance(quant, Quant):
        return (
            None if quant in (None, "int8", "fp8") else f"quant is {quant!r}, but it must be 'int8', 'fp8' or a Quant"
        )
    if quant.smooth is None:
        return None
    if quant.smooth.shape != (experts, x.shape[1]):
        return f"smooth is {describe(quant.smooth)}, but it must be [{experts}, {x.shape[1]}], a row for each expert"
    return _placed("smooth", quant.smooth, x.device)


def dispatch(x: Tensor, ids: Tensor, weights: Tensor | None, mask: Tensor | None, shared: int) -> str | None:
    if not isinstance(x, Tensor) or x.ndim != 2 or x.dtype not in FLOATS:
        return f"x is {describe(x)}, but it must be [tokens, hidden] in float64, float32, bfloat16 or float16"
    tokens, device = x.shape[0], x.device
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in _INTEGERS or ids.shape[0] != tokens:
        return f"expert_ids is {describe(ids)}, but it must be integers, [{tokens}, slots] for x's {tokens} tokens"
    if (slots := ids.numel() + tokens * shared) > MOST_SLOTS:
        return f"the tokens have {slots} slots, but one call takes at most {MOST_SLOTS}"
    return (
        _placed("x", x, device)
        or _placed("expert_ids", ids, device)
        or (None if weights is None else _weights(weights, ids.shape, device))
        or (None if mask is None else _mask(mask, ids))
    )


def combine(rows: Tensor, routed: Routed, weights: Tensor | None, shared: int) -> str | None:
    route, device = routed._route, routed.rows.device
    shape = route.shape[0], route.shape[1] - shared
    if not isinstance(rows, Tensor) or rows.ndim != 2 or rows.dtype not in FLOATS or rows.shape[0] != route.size:
        return (
            f"rows is {describe(rows)}, but it must be [{route.size}, hidden] in float64, float32, bfloat16 or float16"
        )
    if weights is not None and routed.weights is not None:
        return "weights were given to both dispatch and combine, which would apply them twice; give them to one"
    return _placed("rows", rows, device) or (None if weights is None else _weights(weights, shape, device))


def agreed_placement(
    team: Team, num_experts: Any, shared_experts: Any, placement: Iterable[Iterable[int]] | None, **choices: str
) -> Placement:
    """Collective."""
    held = None if placement is None else read_placement(placement)
    num_experts, shared_experts = (int(n) if is_integer(n) else n for n in (num_experts, shared_experts))
    terms = {"num_experts": num_experts, "shared_experts": shared_experts, **choices}
    lists = {f"the experts that placement gives rank {rank}": ids for rank, ids in enumerate(held or [])}
    shown = {name: repr(value) for name, value in terms.items()}
    team.agree("Exchange", shown | lists | {"placed": placement is not None})
    for name, count, least in (("num_experts", num_experts, 1), ("shared_experts", shared_experts, 0)):
        if not is_integer(count) or not least <= count <= _MOST_EXPERTS:
            raise ValueError(f"{name} is {count!r}, but it must be an integer from {least} to {_MOST_EXPERTS}.")
    if placement is not None and held is None:
        raise ValueError(f"placement is {placement!r:.200}, but it must be a list of expert ids for each rank.")
    for name, value in choices.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} is {value!r}, but it must be one of {', '.join(map(repr, _CHOICES[name]))}.")
    return Placement.of(num_experts, shared_experts, team.size, held)


def describe_experts(placement: Placement, number: int) -> str:
    """For each dispatch's text: ranks may mix up two exchanges, or their group may have no way to compare arguments."""
    experts, shared, held = placement.num_experts, placement.shared_experts, placement.held
    text = f"{experts} experts" + (f" and {shared} shared" if shared else "")
    if placement != Placement.of(experts, shared, len(held), None):
        text += f" placed as {_brief(held)}"
    return f"{text} of exchange {number}"


def _brief(ids: object) -> str:
    text = str(ids)
    return text if len(text) < 120 else f"{text[:90]}... #{digest(text)}"
