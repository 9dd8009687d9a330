"""Draws a reshard plan for the terminal, in a space that does not grow with the meshes."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spola.cli.table import as_bytes
from spola.resharding import Layout, Plan

_ROWS, _COLUMNS = 8, 6  # Of a layout's picture.
_RANKS = 16
_SENDS = 32
_COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")


def draw_plan(plan: Plan, dtype: torch.dtype, rank: int | None) -> RenderableType:
    received = [plan.received(each) * dtype.itemsize for each in plan.ranks]
    whole = math.prod(plan.shape) * dtype.itemsize
    parts: list[RenderableType] = [
        f"A {list(plan.shape)} tensor of {str(dtype).removeprefix('torch.')}: {as_bytes(whole)}\n",
        _draw_layout("Source", plan.source, plan.shape),
        _draw_layout("Target", plan.target, plan.shape),
    ]
    if any(received):
        parts += [_list_sends(plan, dtype.itemsize, rank, sum(received)), _list_ranks(plan, dtype.itemsize, rank)]
        parts += [f"{sum(received):,} bytes move in all. No rank receives more than {as_bytes(max(received))}."]
    else:
        parts += ["Nothing is sent."]
    return Group(*parts, *(f"Runs as one {name} {when}." for name, when in plan.patterns.items() if any(received)))


def _some(items: Sequence[int], most: int) -> list[int | None]:
    """All the items, or the first few, None, and the last."""
    return [*items] if len(items) <= most else [*items[: most - 2], None, items[-1]]


def _ranks(ranks: Iterable[int]) -> str:
    """Such as 0-3,8."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs]
    return ",".join(words if len(words) <= 4 else [*words[:2], "...", words[-1]])


def _draw_layout(name: str, layout: Layout, shape: tuple[int, ...]) -> RenderableType:
    """The tensor cut into its blocks, each showing the ranks that hold it.

    Columns run along the last dimension that is split, and rows along the others.
    """
    holders: dict[tuple[tuple[int, int], ...], list[int]] = {}
    for rank in sorted(layout.ranks):
        for block in layout.blocks(shape, rank):
            holders.setdefault(tuple((part.start, part.stop) for part in block.slices), []).append(rank)
    sides = [sorted({block[dim] for block in holders}) for dim in range(len(shape))]
    across = max((dim for dim in range(1, len(shape)) if len(sides[dim]) > 1), default=min(len(shape), 2) - 1)
    columns = sides[across] if shape else [(0, 1)]
    rows = list(itertools.product(*sides[:across], *sides[across + 1 :]))
    shown = _some(range(len(columns)), _COLUMNS)
    table = Table("", box=box.SQUARE, show_lines=True)
    for column in shown:
        label = "..." if column is None else "{}:{}".format(*columns[column]) if shape else ""
        table.add_column(label, justify="center", overflow="fold")
    for row in _some(range(len(rows)), _ROWS):
        if row is None:
            table.add_row("...")
            continue
        cells = []
        for column in shown:
            at = (*rows[row][:across], columns[column or 0], *rows[row][across:]) if shape else ()
            ranks = [] if column is None else holders[at]
            cells.append(Text(_ranks(ranks), _COLOURS[ranks[0] % len(_COLOURS)]) if ranks else Text("..."))
        labels = [f"{start}:{stop}" for start, stop in rows[row]]
        table.add_row(", ".join([*labels[:across], *["*"] * (len(shape) > 2), *labels[across:]]), *cells)
    placements = " ".join(map(str, layout.placements))
    title = f"{name}: {placements} on a {list(layout.mesh_shape)} mesh of ranks {_ranks(layout.ranks)}"
    return Group(Text(title, "bold"), table if holders else "The tensor is empty.", "")


def _list_sends(plan: Plan, itemsize: int, rank: int | None, total: int) -> RenderableType:
    senders = [each for each in _some(plan.ranks, _RANKS) if each is not None] if rank is None else [rank]
    every = itertools.chain.from_iterable(map(plan.sends, senders))
    sends = list(itertools.islice(every, _SENDS if rank is None else None))
    is_cut = rank is None and sum(math.prod(send.size) for send in sends) * itemsize < total
    table = _table("from", "to", "block", "bytes", "")
    for send in sorted(sends, key=lambda send: not send.reduces):
        block = ", ".join(f"{start}:{start + size}" for start, size in zip(send.offset, send.size, strict=True))
        size = as_bytes(math.prod(send.size) * itemsize)
        table.add_row(str(send.sender), str(send.receiver), Text(f"[{block}]"), size, "reduce" * send.reduces)
    return Group(table, *["... and more. --rank N lists all that one rank sends."] * is_cut, "")


def _list_ranks(plan: Plan, itemsize: int, rank: int | None) -> RenderableType:
    table = _table("rank", "holds", "needs", "sends", "receives")
    for each in _some(plan.ranks, _RANKS) if rank is None else [rank]:
        if each is None:
            table.add_row("...")
            continue
        shards = [math.prod(layout.local_shape(plan.shape, each)) for layout in (plan.source, plan.target)]
        table.add_row(str(each), *(as_bytes(n * itemsize) for n in (*shards, plan.sent(each), plan.received(each))))
    return Group(table, "")


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for header in headers:
        table.add_column(header, justify="left" if header == "block" else "right", overflow="fold")
    return table
