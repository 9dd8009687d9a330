"""Reads back what a run has logged, a line at a time, keeping only the figures that a report draws."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from spola.storage import Folder
from spola.train.logs.step_log import EXCHANGE, NAME, read_lines

_CURVES = ("loss", "eval_loss", "tokens_per_s", "grad_norm", "imbalance", "seconds")

Table = np.ndarray[Any, np.dtype[np.float64]]


class Curve(NamedTuple):
    steps: "array[int]"
    values: "array[float]"


@dataclass
class ExpertLoad:
    """The rows of each expert over some steps, as [layers, experts]. A layer with fewer experts ends in NaN."""

    first: int
    last: int
    rows: Table


@dataclass
class Waits:
    """Over the steps that ran on one number of ranks. Runs of `together` ranks share a row and a column."""

    together: int
    seconds: Table
    steps: int = 0
    caused: Counter[int] = field(default_factory=Counter)


class History:
    """The run in `folder`, which may still be going. Raises ValueError, with the file and line, on a damaged log."""

    def __init__(self, folder: Folder) -> None:
        self.curves: defaultdict[str, Curve] = defaultdict(lambda: Curve(array("q"), array("d")))
        self.resumes: list[tuple[int, int | None]] = []  # After which step, and on how many ranks.
        self.ranks: int | None = None
        self.layers: list[str] = []
        self.whole_load: ExpertLoad | None = None
        self.last_load: ExpertLoad | None = None
        self.waits: dict[int, Waits] = {}
        names = folder.names()
        if NAME not in names:
            raise ValueError(f"{folder} has no {NAME}. Give the --out of a run of `spola train`.")
        _read(folder, NAME, self._add_step)
        if not self.curves:
            raise ValueError(f"{folder.address(NAME)} has no step yet, so there is nothing to draw.")
        steps = self.curves["loss"].steps
        self.missing_steps = max(steps) - len(set(steps))
        if EXCHANGE in names:
            _read(folder, EXCHANGE, self._add_exchange)

    def _add_step(self, line: dict[str, Any]) -> None:
        for name in _CURVES:
            if name == "loss" or line.get(name) is not None:
                self.curves[name].steps.append(line["step"])
                self.curves[name].values.append(line[name])
        self.ranks = int(line["ranks"]) if "ranks" in line else None
        if "resumed_from" in line:
            self.resumes.append((int(line["resumed_from"]), self.ranks))
        if "initial_eval_loss" in line:
            self.curves["eval_loss"].steps.insert(0, 0)
            self.curves["eval_loss"].values.insert(0, line["initial_eval_loss"])

    def _add_exchange(self, line: dict[str, Any]) -> None:
        step, steps, ranks = int(line["step"]), int(line["steps"]), int(line["ranks"])
        together, seconds = int(line["rank_group"]), np.array(line["waited"], float, ndmin=2)
        if min(steps, ranks, together) < 1 or seconds.shape != (-(-ranks // together),) * 2:
            raise ValueError("its steps, ranks and waits do not fit together")
        self.layers = list(map(str, line["layers"]))
        if self.layers:
            rows = np.full((len(self.layers), max(map(len, line["expert_rows"]))), np.nan)
            for row, counts in zip(rows, line["expert_rows"], strict=True):
                row[: len(counts)] = counts
            self.last_load, before = ExpertLoad(step - steps + 1, step, rows), self.whole_load
            self.whole_load = self.last_load if before is None else ExpertLoad(before.first, step, before.rows + rows)
        waits = self.waits.setdefault(ranks, Waits(together, np.zeros_like(seconds)))
        waits.seconds += seconds
        waits.steps += steps
        waits.caused.update({int(rank): float(caused) for rank, caused in line["slowest"]})


def _read(folder: Folder, name: str, take: Callable[[dict[str, Any]], None]) -> None:
    for number, text in enumerate(read_lines(folder, name), 1):
        try:
            if text.strip():
                take(json.loads(text))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            if isinstance(error, json.JSONDecodeError) and not text.endswith((b"\n", b"\r")):
                return  # The run is still writing this line, or was killed as it did.
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"Line {number} of {folder.address(name)} is not as `spola train` writes it, one JSON object in UTF-8: "
                f"{reason}. Mend or delete the line."
            ) from None
