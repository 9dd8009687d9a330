"""Runs contenders in turn, so that the machine's drift falls on all of them alike.

Short calls share their processes. Whole programs get new ones for each turn, so that none inherits another's memory.
"""

import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from spola.group.launchers import torchrun_place
from spola.group.team import team_of
from spola.launch import launch
from spola.memory.pool import release_memory

Record = dict[str, Any]
Results = Iterator[tuple[str, list[Record] | None]]
"""What a benchmark's `run(options)` gives: titles and records. Under torchrun, only rank 0 has the records."""

Key = TypeVar("Key")


class Contender(NamedTuple):
    turn: Callable[[], Any]
    ranks: int = 1
    backend: str = "gloo"
    threads: int | None = None


class Steps(NamedTuple):
    seconds: list[float]
    """Of the timed steps."""
    results: list[Any]
    """Of all."""
    peak_bytes: int
    """The ranks' peak memory, resident or on their GPUs, summed."""


def take_turns(contenders: Mapping[Key, Contender], rounds: int) -> dict[Key, list[Any]]:
    """What each of a contender's turns gave on its first rank."""
    if torchrun_place():
        raise ValueError("This benchmark starts its own ranks for each contender. Run it without torchrun.")
    turns: dict[Key, list[Any]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (turn, ranks, backend, threads) in contenders.items():
            turns[name].append(launch(turn, ranks=ranks, backend=backend, threads=threads))
    return turns


def time_steps(prepare: Callable[[], Callable[[], Any]], untimed: int, timed: int) -> Steps:
    """A turn of training. `prepare()` gives the step, which must end with the ranks together. Collective."""
    step, seconds, results = prepare(), [], []
    for _ in range(untimed + timed):
        start = _now()
        results.append(step())
        seconds.append(_now() - start)
    on_gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    peak = on_gpu or 1024 * getrusage(RUSAGE_SELF).ru_maxrss
    return Steps(seconds[untimed:], results, sum(team_of().gather(peak)))


def _now() -> float:
    """Once the GPU, if one is in use, has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds_a_call(call: Callable[[], object], repeats: int) -> float:
    """The slowest rank's mean over `repeats` calls."""
    if dist.is_initialized():
        dist.barrier()
    start = _now()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((_now() - start) / repeats, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def time_in_turn(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 5, turn: float = 0.1
) -> dict[str, float]:
    """Each contender's seconds a call: the median of `rounds` turns of about `turn` seconds, after a warm-up.

    Collective over the default group, if there is one.
    """
    repeats = {}
    for name, call in contenders.items():
        count = 1
        call()
        while (seconds := _seconds_a_call(call, count)) * count < turn / 4:
            count *= 4
        repeats[name] = max(1, round(turn / seconds))
    turns = [{name: _seconds_a_call(call, repeats[name]) for name, call in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in turns) for name in contenders}


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def extra_mib(call: Callable[[], object], result_bytes: int) -> float:
    """The peak memory of `call` beyond its inputs and results, with all shared memory that this rank has touched."""
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_mib("VmRSS") - _status_mib("RssShmem")
    call()
    return _status_mib("VmHWM") - before - result_bytes / 2**20
