"""What a strategy or the command's flags ask for, and how many ranks each kind of parallelism then takes."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Degrees:
    """A stage has data x sharding x tensor ranks, and tensor peers are neighbours. `expert` cuts the same ranks anew.

    The `pipeline` stages follow each other in the order of the ranks, so that a stage keeps to few hosts.
    """

    data: int = 1
    sharding: int = 1
    tensor: int = 1
    expert: int = 1
    pipeline: int = 1

    @property
    def ranks(self) -> int:
        """Those of one stage."""
        return self.data * self.sharding * self.tensor

    @property
    def world(self) -> int:
        return self.pipeline * self.ranks

    @property
    def data_ranks(self) -> int:
        """How many different shares of a batch there are."""
        return self.data * self.sharding

    @property
    def expert_replicas(self) -> int:
        return self.ranks // self.expert

    @property
    def expert_sharding(self) -> int:
        """Over how many of its replicas an expert is sharded."""
        return math.gcd(self.sharding, self.expert_replicas)

    @property
    def dense_grid(self) -> tuple[int, int, int]:
        return self.data, self.sharding, self.tensor

    @property
    def expert_grid(self) -> tuple[int, int, int]:
        return self.expert_replicas // self.expert_sharding, self.expert_sharding, self.expert

    def __str__(self) -> str:
        stages = f"{self.pipeline} stages of " * (self.pipeline > 1)
        return f"{stages}data {self.data} x sharding {self.sharding} x tensor {self.tensor}, experts over {self.expert}"


def nearest_divisors(wanted: int, number: int) -> str:
    """Up to four divisors of `number`, those nearest to `wanted`, for a message."""
    divisors = (n for n in range(1, number + 1) if number % n == 0)
    return ", ".join(map(str, sorted(sorted(divisors, key=lambda n: abs(math.log(n / max(wanted, 1))))[:4])))


def _require_divisor(kind: str, degree: int, number: int, what: str) -> None:
    if degree < 1 or number % degree:
        raise ValueError(
            f"The {kind} size is {degree}, but it must divide {what}: use {nearest_divisors(degree, number)}"
            f"{', or more ranks' * (degree > number)}."
        )


@dataclass(frozen=True)
class LossScaling:
    initial: float = 32768.0
    dynamic: bool = True
    grow_after: int = 1000
    """Finite steps in a row."""
    shrink_after: int = 2
    """Overflows in a row."""
    growth: float = 2.0
    shrinkage: float = 0.8


@dataclass(frozen=True)
class Recipe:
    data: int | None = None
    """Degrees. `sharding`, or else `data`, of None takes what is left; `expert` of None, all."""
    sharding: int | None = 1
    tensor: int = 1
    expert: int | None = None
    sharding_stage: int = 3
    recompute: tuple[str, ...] | None = None
    """Names of modules; none stands for every block."""
    amp: Literal["bfloat16", "float16"] | None = None
    loss_scaling: LossScaling = LossScaling()
    """Counts only in float16."""
    merge_steps: int = 1
    merge_average: bool = True
    pipeline: int = 1

    def degrees(self, ranks: int) -> Degrees:
        """The degrees on `ranks` ranks."""
        everyone = f"the {ranks} ranks" if ranks > 1 else "the 1 rank"
        _require_divisor("pipeline-parallel", self.pipeline, ranks, everyone)
        if self.pipeline > 1:
            ranks //= self.pipeline
            everyone = f"the {ranks} rank{'s' * (ranks > 1)} of each of {self.pipeline} stages"
        data, sharding, tensor = self.data, self.sharding, self.tensor
        expert = ranks if self.expert is None else self.expert
        _require_divisor("expert-parallel", expert, ranks, everyone)
        _require_divisor("tensor-parallel", tensor, ranks, everyone)
        left = ranks // tensor
        room = f"{left}, which is what a tensor-parallel size of {tensor} leaves of " * (tensor != 1) + everyone
        if sharding is None:
            _require_divisor("data-parallel", data or 1, left, room)
            sharding = left // (data or 1)
        _require_divisor("sharding", sharding, left, room)
        if data not in (None, left // sharding):
            raise ValueError(
                f"The data-parallel size is {data}, but data x sharding {sharding} x tensor {tensor} must make "
                f"{everyone}: use {left // sharding}, or leave it out."
            )
        return Degrees(left // sharding, sharding, tensor, expert, self.pipeline)
