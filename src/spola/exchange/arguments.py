"""The arguments of an `Exchange`: compared among the ranks, and only then checked, so that all refuse them or none."""

from collections.abc import Iterable
from typing import Any

from spola.exchange.checks import is_integer
from spola.exchange.placement import Placement, read_placement
from spola.group.team import Team, digest

_MOST_EXPERTS = 1 << 20
_CHOICES = {"transport": ("auto", "shared", "collective"), "kernels": ("auto", "native", "triton", "torch")}


def agreed_placement(
    team: Team,
    num_experts: Any,
    shared_experts: Any,
    placement: Iterable[Iterable[int]] | None,
    **choices: str,
) -> Placement:
    """Collective."""
    held = None if placement is None else read_placement(placement)
    num_experts, shared_experts = (int(n) if is_integer(n) else n for n in (num_experts, shared_experts))
    terms = {"num_experts": num_experts, "shared_experts": shared_experts, **choices}
    lists = {f"the experts that placement gives rank {rank}": ids for rank, ids in enumerate(held or [])}
    team.agree(
        "Exchange", {name: repr(value) for name, value in terms.items()} | lists | {"placed": placement is not None}
    )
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
