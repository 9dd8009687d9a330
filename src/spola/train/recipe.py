"""Turns the layout's flags and --strategy into a recipe, and refuses one that does not fit."""

import dataclasses
from pathlib import Path
from typing import Any

from spola.parallel.recipe import Recipe
from spola.strategy.strategy import DistributedStrategy
from spola.strategy.to_recipe import read_strategy
from spola.train.settings import Settings

_FILL = 4  # Micro-batches for each stage, with which the stages idle for less than a fifth of a step.


def recipe_of(settings: Settings, recipe: Recipe = Recipe()) -> Recipe:  # noqa: B008
    """Lays the settings over the `recipe` of --strategy. Their precision and recompute default to that file's."""
    degrees = {"sharding": settings.sharding, "tensor": settings.tensor_parallel, "pipeline": settings.pipeline}
    flags = {
        **degrees,
        "expert": settings.expert_parallel,
        "sharding_stage": settings.sharding_stage or (3 if settings.sharding and recipe.sharding == 1 else None),
    }
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    if given.keys() & degrees.keys():
        given["data"] = None  # The file's was meant for its own degrees.
    if settings.sharding_stage and recipe.sharding == 1 and not settings.sharding:
        raise ValueError("--sharding-stage has no effect without --sharding. Add that, or leave it out.")
    given["recompute"] = (recipe.recompute or ()) if settings.recompute else None
    return dataclasses.replace(recipe, amp=None if settings.dtype == "float32" else settings.dtype, **given)


def micro_batch_of(settings: Settings, recipe: Recipe, largest_share: int) -> int:
    least = _FILL * recipe.pipeline if recipe.pipeline > 1 else 1
    return settings.micro_batch or -(-largest_share // max(recipe.merge_steps, least))


def read_strategy_file(path: str) -> tuple[Recipe, str | None]:
    """Its recipe, and a warning about fields that have no effect."""
    strategy = DistributedStrategy()
    try:
        strategy.load_from_prototxt(Path(path).expanduser())
        recipe, warning = read_strategy(strategy)
    except (OSError, ValueError) as error:
        raise ValueError(f"--strategy: {error}") from error
    if not recipe.merge_average:
        raise ValueError(
            f"--strategy: {path} has gradient_merge_configs.avg = false, but a step always follows the mean over "
            "--global-batch. Take it out, and raise --lr instead."
        )
    return recipe, warning
