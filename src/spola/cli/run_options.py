"""The flags that `spola train` and `spola check` share, and their way to a run's settings."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tyro

from spola.parallel.recipe import Recipe
from spola.train import call
from spola.train.settings import Settings


@dataclass(frozen=True)
class RunOptions(Settings):
    config: Path | None = None
    """A TOML file of these settings, such as `global_batch = 64`. Flags win over it."""
    strategy_recipe: tyro.conf.Suppress[Recipe] = Recipe()  # noqa: RUF009


Options = TypeVar("Options", bound=RunOptions)


def from_files(options: Options) -> Options:
    """What the flags override, given a first reading of them."""
    values, recipe = call.from_files(options, options.config)
    return type(options)(**values, strategy_recipe=recipe)


def settings_of(options: RunOptions) -> tuple[Settings, Recipe]:
    settings = Settings(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)})
    return call.settle(settings, options.strategy_recipe)
