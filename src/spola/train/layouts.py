"""Ranks the layouts that fit a cluster by the estimated time of a step."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from spola.arguments import flag
from spola.group.team import team_of
from spola.kernels.native import has_instructions
from spola.launch.cores import Cores, host_memory
from spola.parallel.recipe import Recipe
from spola.terminal import say
from spola.train.dry_run import Forecast, Outline, RankLoad, forecast
from spola.train.recipe import recipe_of
from spola.train.settings import Settings

USUAL_LINK = 10e9 / 8
_DEGREES = ("pipeline", "tensor_parallel", "expert_parallel", "sharding")
_USABLE = 0.9  # Of the memory. The rest is for the allocator, the libraries and the data.
_OVERLAP = 1 / 3  # Of a micro-batch: the second half of its backward pass, during which gradients travel.
_UPDATE_PASSES = 2  # The optimizer reads and writes its state and the weights.


@dataclass(frozen=True)
class Cluster:
    """Bytes and seconds."""

    hosts: int
    per_host: int
    """Ranks."""
    memory: float
    """A host's: with GPUs, theirs together."""
    link: float
    """What a host can send in a second."""
    operations: float
    """What a rank can compute in a second."""
    on_gpus: bool

    @property
    def ranks(self) -> int:
        return self.hosts * self.per_host

    def holds(self, foreseen: Forecast) -> bool:
        return foreseen.peak * self.per_host <= _USABLE * self.memory


@dataclass(frozen=True)
class Candidate:
    changes: dict[str, Any]
    """Of the settings."""
    settings: Settings
    recipe: Recipe
    forecast: Forecast
    computing: float
    """Seconds of a step, with the time for which stages stand idle."""
    network: float

    @property
    def seconds(self) -> float:
        return self.computing + self.network

    @property
    def flags(self) -> str:
        return " ".join(flag(name) + f" {value}" * (value is not True) for name, value in self.changes.items())


def usual_operations(settings: Settings, on_gpus: bool, per_host: int) -> float:
    """A rank's rate in a step, roughly: on an H100, or on this host's cores."""
    if on_gpus:
        return 30e12 if settings.dtype == "float32" else 300e12
    is_doubled = settings.dtype == "bfloat16" and has_instructions(torch.bfloat16)
    return (100e9 if is_doubled else 50e9) * Cores.read().threads(per_host)


def rank_layouts(settings: Settings, recipe: Recipe, cluster: Cluster, outline: Outline) -> list[Candidate]:
    """Those that fit, the fastest first. What the settings or the recipe fix stays so."""
    found = []
    for degrees in _degrees(settings, recipe, cluster):
        for savings in _savings(settings):
            own = dataclasses.replace(settings, **degrees, **savings)
            try:
                foreseen = forecast(own, made := recipe_of(own, recipe), cluster.ranks, cluster.per_host, outline)
            except ValueError:  # Such as heads that the tensor-parallel size does not divide.
                break
            if cluster.holds(foreseen):
                found.append(Candidate(degrees | savings, own, made, foreseen, *step_seconds(foreseen, cluster)))
                break
    return sorted(found, key=lambda one: one.seconds)


def _fixed(settings: Settings, recipe: Recipe) -> dict[str, int | None]:
    stated = zip(_DEGREES, (recipe.pipeline, recipe.tensor, recipe.expert, recipe.sharding), strict=True)
    return {name: value for name, value in stated if settings.strategy or getattr(settings, name) is not None}


def _degrees(settings: Settings, recipe: Recipe, cluster: Cluster) -> Iterator[dict[str, Any]]:
    """The usual choices: stages of whole hosts, and within a stage each size at 1, at a host or at all ranks."""
    fixed, hosts = _fixed(settings, recipe), cluster.hosts
    for stages in [recipe.pipeline] if "pipeline" in fixed else [n for n in range(1, hosts + 1) if hosts % n == 0]:
        ranks = max(1, cluster.ranks // stages)
        near = min(cluster.per_host, ranks)
        for tensor in [recipe.tensor] if "tensor_parallel" in fixed else sorted({1, min(near, 8)}):
            shardings = sorted({1, max(1, near // tensor), max(1, ranks // tensor)})
            for expert, sharding in itertools.product(sorted({1, near, ranks}, reverse=True), shardings):
                values = zip(_DEGREES, (stages, tensor, expert, sharding), (1, 1, ranks, 1), strict=True)
                if ("expert_parallel" not in fixed or expert == ranks) and ("sharding" not in fixed or sharding == 1):
                    yield {name: value for name, value, usual in values if value != usual and name not in fixed}


def _savings(settings: Settings) -> list[dict[str, Any]]:
    """Ways to need less memory, the cheapest first."""
    smaller: dict[str, Any] = {} if settings.micro_batch else {"micro_batch": 1}
    return [{}, *[smaller] * bool(smaller), *[smaller | {"recompute": True}] * (not settings.recompute)]


def step_seconds(foreseen: Forecast, cluster: Cluster) -> tuple[float, float]:
    """Computing, and what the network adds."""
    memory_rate, host_rate = (2e12, 200e9) if cluster.on_gpus else (5e9, 3e9)  # A rank's bytes a second.
    link, count = cluster.link / cluster.per_host, foreseen.micro_steps

    def computing(load: RankLoad) -> float:
        state = load.memory["optimizer"] + 2 * load.memory["gradients"]
        moving = _UPDATE_PASSES * state / memory_rate + sum(load.sent.values()) / host_rate
        return load.operations / cluster.operations + moving

    def through_stages(seconds: list[float]) -> float:
        """One micro-batch passes through all, and the others follow at the pace of the slowest."""
        return (sum(seconds) + (count - 1) * max(seconds)) / count

    def waiting(load: RankLoad) -> float:
        hidden = min(load.in_backward / link, _OVERLAP * computing(load) / count)
        return (load.to_other_hosts - load.to_other_stages) / link - hidden

    stages: dict[int, list[RankLoad]] = {}
    for ranks, load in foreseen.loads:
        stages.setdefault(ranks[0] // foreseen.degrees.ranks, []).append(load)
    loads = [max(own, key=computing) for own in stages.values()]
    alone = through_stages([computing(load) for load in loads])
    busy = [computing(load) + waiting(load) for load in loads]
    hops = [load.to_other_stages / link for load in loads]
    return alone, max(through_stages(busy) + sum(hops) / count, *hops) - alone


def fit_layout(settings: Settings, recipe: Recipe) -> tuple[Settings, Recipe]:
    """For a job whose hosts come and go: the fastest layout that fits, if none is fixed and the usual one does not.

    Collective.
    """
    team, on_gpus = team_of(), settings.device == "cuda"
    per_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    memory = torch.cuda.get_device_properties().total_memory if on_gpus else host_memory() / per_host
    counts, memories = zip(*team.gather([per_host, memory]), strict=True)
    per_host = counts[0] if len(set(counts)) == 1 else 1
    operations = usual_operations(settings, on_gpus, per_host)
    cluster = Cluster(team.size // per_host, per_host, min(memories) * per_host, USUAL_LINK, operations, on_gpus)

    def choose() -> dict[str, Any]:
        if _fixed(settings, recipe):
            return {}
        outline = Outline.of(settings)
        if cluster.holds(forecast(settings, recipe, team.size, per_host, outline)):
            return {}
        if not (candidates := rank_layouts(settings, recipe, cluster, outline)):
            return {}  # An estimate is no reason to refuse.
        say(f"The usual layout does not fit the memory of {team.size} ranks, so the run takes {candidates[0].flags}.")
        return candidates[0].changes

    if not (changes := team.by_first(choose)):
        return settings, recipe
    return (settings := dataclasses.replace(settings, **changes)), recipe_of(settings, recipe)
