"""What a strategy or the command's flags ask for, in Spola's own terms."""

from dataclasses import dataclass
from typing import Literal

from spola.parallel.degrees import Degrees, fit_degrees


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
    """Degrees, as `fit_degrees` takes them."""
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

    def degrees(self, ranks: int) -> Degrees:
        return fit_degrees(ranks, data=self.data, sharding=self.sharding, tensor=self.tensor, expert=self.expert)
