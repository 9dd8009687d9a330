"""Turns the layout's flags and --strategy into a recipe, and refuses one that does not fit."""

import dataclasses
from pathlib import Path
from typing import Any

from spola.parallel.recipe import Recipe
from spola.strategy.strategy import DistributedStrategy
from spola.strategy.to_recipe import read_strategy
from spola.train.settings import Settings


def recipe_of(settings: Settings) -> Recipe:
    """Flags win over the file."""
    recipe = _read_file(settings.strategy)[0] if settings.strategy else Recipe()
    degrees = {"sharding": settings.sharding, "tensor": settings.tensor_parallel}
    flags = {
        **degrees,
        "expert": settings.expert_parallel,
        "sharding_stage": settings.sharding_stage or (3 if settings.sharding and recipe.sharding == 1 else None),
        "recompute": () if settings.recompute else None,
        "amp": None if settings.dtype == "float32" else settings.dtype,
    }
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    if given.keys() & degrees.keys():
        given["data"] = None  # The file's was meant for its own degrees.
    return dataclasses.replace(recipe, **given)


def with_strategy(settings: Settings) -> tuple[Settings, str | None]:
    """The settings with the precision that --strategy gives, and a warning about that file."""
    recipe = recipe_of(settings)
    if settings.sharding_stage and recipe.sharding == 1 and not settings.sharding:
        raise ValueError("--sharding-stage has no effect without --sharding. Add that, or leave it out.")
    warning = _read_file(settings.strategy)[1] if settings.strategy else None
    return dataclasses.replace(settings, dtype=recipe.amp or "float32"), warning


def micro_batch_of(settings: Settings, recipe: Recipe, largest_share: int) -> int:
    return settings.micro_batch or -(-largest_share // recipe.merge_steps)


def _read_file(path: str) -> tuple[Recipe, str | None]:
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
