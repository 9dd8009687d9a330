"""Which checkpoint has the lowest held-out loss, for --keep-best."""

import math
from collections.abc import Container, Sequence
from typing import Any

from spola.checkpoint.checkpoints import find_checkpoint
from spola.checkpoint.manifest import decode, read_manifest
from spola.storage import Folder


def kept_step(run: str) -> int | None:
    """The step that --keep-best has chosen so far, if `run` is the folder of such a run."""
    if "checkpoints" not in Folder(run).names():
        return None
    state = decode(read_manifest(Folder(find_checkpoint(run)))["state"])
    records = state.get("settings", {}).get("keep_best") and state["best"]["records"]
    return records[-1][0] if records else None


class Best:
    """As a container it has the steps whose checkpoints must stay: the `milestones`, and the best."""

    def __init__(self, milestones: Container[int], is_wanted: bool) -> None:
        self._milestones, self._is_wanted = milestones, is_wanted
        self._data: list[str] = []
        self.initial_loss = math.inf
        """Before the first step, which has no checkpoint."""
        self._records: list[tuple[int, float]] = []  # Each step that has beaten all before it, and its loss.

    def __contains__(self, step: object) -> bool:
        return step in self._milestones or step == self.step

    @property
    def step(self) -> int | None:
        return self._records[-1][0] if self._records and self._is_wanted else None

    @property
    def loss(self) -> float:
        return self._records[-1][1] if self._records else math.inf

    def is_beaten_by(self, loss: float, data: list[str]) -> bool:
        """Losses on other held-out `data` do not compare. It follows them also unasked, for a later --keep-best."""
        return loss < (self.loss if data == self._data else math.inf)

    def take(self, step: int, loss: float, data: list[str]) -> None:
        self.initial_loss = self.initial_loss if self._data in ([], data) else math.inf
        self._records, self._data = [*(self._records if data == self._data else []), (step, loss)], data

    def state(self) -> dict[str, Any]:
        initial = self.initial_loss if math.isfinite(self.initial_loss) else None
        return {"data": self._data, "records": [list(record) for record in self._records], "initial": initial}

    def resume(self, state: dict[str, Any] | None, saved: Sequence[int]) -> None:
        """A run that has gone back may find that a later best has replaced the one that it knew."""
        if state is not None:
            self._data, self.initial_loss = state["data"], state["initial"] or math.inf
            self._records = [(step, loss) for step, loss in state["records"] if step in saved]
