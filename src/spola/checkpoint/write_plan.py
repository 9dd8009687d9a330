"""Works out, with the other ranks, which blocks of a checkpoint this rank writes."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from spola.checkpoint.commit import SPREAD
from spola.checkpoint.contents import Contents, Outline
from spola.checkpoint.frozen import FrozenWeights
from spola.checkpoint.state_names import Optimizers
from spola.checkpoint.tensorfile import checksum
from spola.group.team import Team
from spola.resharding import Block
from spola.storage.errors import FAILURES


class Part(NamedTuple):
    contents: Contents
    blocks: list[tuple[str, Block, torch.Tensor]]
    mark: str
    """The same on all ranks, and new for each save."""


def find_part(
    team: Team,
    model: nn.Module,
    optimizer: Optimizers,
    state: Mapping[str, Any] | None,
    files: Callable[[], Mapping[str, bytes]],
    frozen: FrozenWeights | None = None,
) -> Part:
    """Collective. Only the first rank calls `files`, after it has found nothing else wrong."""
    base, left_out = (None, set()) if frozen is None else (frozen.entry, frozen.left_out(model, optimizer))
    with team.together(FAILURES) as said:
        contents = Contents(model, optimizer, state, team, base, left_out)
        outline = contents.outline()
        if team.rank == 0:
            for name, data in files().items():
                contents.add_own(f"file/{name}", torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)))
        said.append((checksum(repr(outline).encode()), contents.seats, secrets.token_hex(4)))
    digests, seats, marks = zip(*said, strict=True)
    return Part(contents, contents.blocks_to_write(_find_replicas(team, outline, digests, seats)), marks[0])


def _find_replicas(
    team: Team, outline: Outline, digests: Sequence[str], seats: Sequence[Sequence[str]]
) -> Callable[[str], tuple[int, ...]]:
    """Collective. Gives a function from a tensor's key to the ranks that hold the same part of it as this one."""

    def alike(held: Sequence[str | None]) -> tuple[int, ...]:
        return tuple(rank for rank, seat in zip(team.names, held, strict=True) if seat == held[team.rank])

    if len(set(digests)) == 1:
        by_layout = [alike(held) for held in zip(*seats, strict=False)]
        return lambda key: by_layout[outline[key][2]]
    # The ranks hold different tensors, as under a sharded optimizer. Only then does each need the others' lists.
    outlines = team.gather(outline)
    first: dict[str, tuple[int, str]] = {}
    for rank, theirs in zip(team.names, outlines, strict=True):
        for key, (dtype, shape, _) in theirs.items():
            form = f"{dtype}{list(shape)}"
            if first.setdefault(key, (rank, form))[1] != form:
                raise ValueError(
                    f"{key} is {first[key][1]} on rank {first[key][0]}, but {form} on rank {rank}. {SPREAD}"
                )
    return lambda key: alike([s[o[key][2]] if key in o else None for o, s in zip(outlines, seats, strict=True)])
