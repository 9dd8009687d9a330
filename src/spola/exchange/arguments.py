"""The arguments of an `Exchange`: compared among the ranks, and only then checked, so that all refuse them or none."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from spola.exchange.checks import is_integer
from spola.exchange.placement import Held, Placement, read_placement
from spola.group.errors import MismatchError
from spola.group.team import Roster, roster_of, takes_cpu_tensors

_MOST_EXPERTS = 1 << 20
_CHOICES = {"transport": ("auto", "shared", "collective"), "kernels": ("auto", "native", "triton", "torch")}


def agreed_placement(
    group: dist.ProcessGroup | None,
    num_experts: Any,
    shared_experts: Any,
    placement: Iterable[Iterable[int]] | None,
    **choices: str,
) -> Placement:
    """Collective."""
    held = None if placement is None else read_placement(placement)
    num_experts, shared_experts = (int(n) if is_integer(n) else n for n in (num_experts, shared_experts))
    if takes_cpu_tensors(group):
        named = "".join(f", {name}={value!r}" for name, value in choices.items())
        _agree(roster_of(group), f"{num_experts=}, {shared_experts=}{named}", None if placement is None else held or [])
    for name, count, least in (("num_experts", num_experts, 1), ("shared_experts", shared_experts, 0)):
        if not is_integer(count) or not least <= count <= _MOST_EXPERTS:
            raise ValueError(f"{name} is {count!r}, but it must be an integer from {least} to {_MOST_EXPERTS}.")
    if placement is not None and held is None:
        raise ValueError(f"placement is {placement!r:.200}, but it must be a list of expert ids for each rank.")
    for name, value in choices.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} is {value!r}, but it must be one of {', '.join(map(repr, _CHOICES[name]))}.")
    return Placement.of(num_experts, shared_experts, 1 if group is None else group.size(), held)


def describe_experts(placement: Placement, number: int) -> str:
    """For each dispatch's text: ranks may mix up two exchanges, or their group may have no way to compare arguments."""
    experts, shared, held = placement.num_experts, placement.shared_experts, placement.held
    text = f"{experts} experts" + (f" and {shared} shared" if shared else "")
    if placement != Placement.of(experts, shared, len(held), None):
        text += f" placed as {_brief(held)}"
    return f"{text} of exchange {number}"


def _brief(ids: object) -> str:
    text = str(ids)
    return text if len(text) < 120 else f"{text[:90]}... #{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _agree(roster: Roster, arguments: str, held: Held | None) -> None:
    try:
        roster.agree(f"Exchange({arguments}, placement={_brief(held)})")
    except MismatchError:
        if len(set(roster.tell(f"{arguments} {held and len(held)}"))) == 1:  # So the lists differ: say where.
            for holder, ids in enumerate(held or []):
                roster.agree(f"Exchange() with a placement that gives rank {holder} the experts {_brief(ids)}")
        raise
