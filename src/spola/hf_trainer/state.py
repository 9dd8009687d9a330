"""What a Trainer's checkpoint keeps besides tensors, as JSON: the scheduler, and the random states."""

import random
from typing import Any

import numpy as np
import torch
from transformers import set_seed

from spola.group.team import team_of
from spola.models.seeds import derive_seed


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    return _counters(scheduler.state_dict())


def _counters(state: dict[str, Any]) -> dict[str, Any]:
    """Without what it keeps for each parameter group: the optimizer has that, and its groups depend on the layout."""
    kept: dict[str, Any] = {}
    for name, value in state.items():
        if isinstance(value, int | float | str | None):
            kept[name] = value
        elif isinstance(value, list) and value and all(isinstance(inner, dict) for inner in value):
            kept[name] = [_counters(inner) for inner in value]  # Schedulers in a row.
    return kept


def load_scheduler(scheduler: Any, counters: dict[str, Any]) -> None:
    def merged(state: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        nested = {k: list(map(merged, state[k], v)) for k, v in saved.items() if isinstance(v, list) and k in state}
        return state | saved | nested

    scheduler.load_state_dict(merged(scheduler.state_dict(), counters))
    scheduler.get_last_lr()[:] = [group["lr"] for group in scheduler.optimizer.param_groups]


def host_random_states() -> list[Any]:
    """Every rank's, of Python and NumPy. A checkpoint has torch's anyway. Collective."""
    kind, keys, *others = np.random.get_state()
    return team_of().gather([random.getstate(), [kind, np.asarray(keys).tolist(), *others]])


class RandomState:
    """What a checkpoint has just restored. The Trainer draws from it for its loader before it asks for it."""

    def __init__(self, on_hosts: list[Any], seed: int, step: int) -> None:
        self._on_hosts, self._seed = on_hosts, derive_seed(seed, step, team_of().rank) % 2**32
        self._cpu = torch.get_rng_state()

    def install(self) -> None:
        if len(self._on_hosts) != team_of().size:  # Or the run would draw again what it drew at its start.
            set_seed(self._seed)
            return
        (version, words, gauss), numpy_state = self._on_hosts[team_of().rank]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(numpy_state))
        torch.set_rng_state(self._cpu)
