"""Refuses a run whose inputs differ from its checkpoint's."""

from collections.abc import Mapping
from typing import Any

from spola.data.cache.entries import READING_VERSION

Identity = Mapping[str, Any]
"""What a checkpoint's position and optimizer state depend on, by the names that a refusal uses."""

_OF_THE_DATA = {"data", "--weights", "--seq-len", "--pack"}


def _changed(then: Identity, now: Identity) -> list[str]:
    # An entry that only one side has comes from another version of transformers.
    return [key for key in now if then.get(key, now[key]) != now[key]]


def has_other_data(then: Identity, now: Identity) -> bool:
    return not _OF_THE_DATA.isdisjoint(_changed(then, now))


def refuse_changes(
    state: Mapping[str, Any], now: Identity, pinned: Mapping[str, str], out: str, *, new_data: bool
) -> None:
    """`state` is the checkpoint's, and `pinned` is as in `Inputs`."""
    then = state["identity"]
    if not (changed := [key for key in _changed(then, now) if not (new_data and key in _OF_THE_DATA)]):
        return
    lines = [f"The run in {out} cannot go on, because this changed:"]
    lines += [f"  {key}: was {then[key]}, is {now[key]}" for key in changed]
    lines += [
        f"The run read {name}, but {key} is now {pinned[key]}. To go on, give {key} {name} and --out {out}."
        for key, name in state.get("pinned", {}).items()
        if pinned.get(key, name) != name
    ]
    if "data" in changed and state.get("reading_version", 0) < READING_VERSION:
        lines.append(
            "An earlier Spola began the run. If the files are the same, it misread some of them, and this one gives "
            "them the right tokens, which --preview shows."
        )
    hint = " To go on with other data, add --new-data." if _OF_THE_DATA.issuperset(changed) else ""
    raise ValueError("\n".join([*lines, f"Go back to the old values, or start a new run with another --out.{hint}"]))
