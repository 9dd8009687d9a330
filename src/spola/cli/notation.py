"""Reads shapes, meshes and placements as people type them."""

import json
import math
import re
from typing import Any

import numpy as np
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from spola import limits
from spola.compat.dtensor import StridedShard
from spola.resharding import Layout

_PLACEMENT = re.compile(
    r"""(?: (?:replicate|r) (?:\(\))?
          | (?:partial|p) \(? ['"]? (?P<op>sum|avg|max|min)? ['"]? \)?
          | _? (?:stridedshard|shard|s) \(? (?:dim=)? (?P<dim>-?\d+)
            (?: (?:/|,\s*(?:sf|split_factor)=) (?P<factor>\d+) )? \)?
        ) [\s,]*""",
    re.IGNORECASE | re.VERBOSE,
)


def read_shape(text: str) -> tuple[int, ...]:
    sizes = [size for size in re.split(r"[\s,x]+", text.lower().strip("[]() ")) if size]
    if not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise ValueError(f"The shape is {text!r}, but it must be sizes from 0 to 10^18, such as 4x8.")
    return tuple(map(int, sizes))


def read_layout(mesh: str, placements: str) -> Layout:
    return Layout(_read_mesh(mesh.strip()), _read_placements(placements))


def _read_mesh(text: str) -> Any:
    if text.startswith("["):
        try:
            return json.loads(text)
        except ValueError:
            raise ValueError(f"The mesh {text!r} is not a nested list of ranks, such as [[0,1],[2,3]].") from None
    found = re.fullmatch(r"(?P<shape>\d+(?:x\d+)*)|(?:(?P<grid>\d+(?:x\d+)*):)?(?P<ranks>\d[-\d, ]*)", text.lower())
    listed = re.findall(r"[-\d]+", found["ranks"] or "") if found else []
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?", span) for span in listed]
    if found is None or None in spans:
        raise ValueError(f"The mesh is {text!r}, but it must look like 4, 2x4, 0-3, 0,2,5, 2x2:4-7 or [[0,1],[2,3]].")
    shape = read_shape(found["shape"] or found["grid"] or "")
    runs = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span] or [range(math.prod(shape))]
    size = sum(max(0, run.stop - run.start) for run in runs)
    if not 0 < size <= limits.PLANNED_RANKS:
        raise ValueError(f"The mesh {text!r} has {size:,} ranks, but this command draws 1 to {limits.PLANNED_RANKS:,}.")
    if shape and math.prod(shape) != size:
        raise ValueError(f"The mesh {text!r} lists {size} ranks, but its shape needs {math.prod(shape)}.")
    return np.reshape([rank for run in runs for rank in run], shape or -1)


def _read_placements(text: str) -> list[Placement]:
    placements: list[Placement] = []
    rest = text.strip("[] ").lstrip("(")
    while rest.strip(")"):
        if (found := _PLACEMENT.match(rest)) is None:
            raise ValueError(
                f"Cannot read {rest!r} in the placements {text!r}. Each is R, S0, S1, P, Pavg, Pmax, Pmin or S0/2."
            )
        if found["factor"]:
            placements.append(StridedShard(int(found["dim"]), split_factor=int(found["factor"])))
        elif found["dim"]:
            placements.append(Shard(int(found["dim"])))
        else:
            placements.append(Partial((found["op"] or "sum").lower()) if rest[0] in "pP" else Replicate())
        rest = rest[found.end() :]
    return placements
