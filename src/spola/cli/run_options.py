"""The flags that `spola train` and `spola check` share, and their way to a run's settings."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tyro

from spola.group.launchers import Place, launched_place
from spola.parallel.recipe import Recipe
from spola.terminal import say
from spola.train.config_file import read_config
from spola.train.settings import Settings


@dataclass(frozen=True)
class RunOptions(Settings):
    config: Path | None = None
    """A TOML file of these settings, such as `global_batch = 64`. Flags win over it."""
    strategy_recipe: tyro.conf.Suppress[Recipe] = Recipe()  # noqa: RUF009


Options = TypeVar("Options", bound=RunOptions)
Result = TypeVar("Result")

_MEMORY_ADVICE = (
    "Lower --micro-batch, or add --recompute. `spola train --dry-run` with the same flags shows what each rank holds."
)


def from_files(options: Options) -> Options:
    """What the flags override, given a first reading of them."""
    try:
        values = read_config(options.config) if options.config else {}
    except (OSError, ValueError) as error:
        sys.exit(f"--config: {error}")
    if options.steps is not None or options.epochs is not None:  # Either flag wins over the file's length.
        values |= {"steps": None, "epochs": None}
    if strategy := options.strategy or values.get("strategy"):  # Below the file, which is below the flags.
        from spola.train.recipe import read_strategy_file

        recipe, warning = read_strategy_file(strategy)
        if warning is not None and (launched_place() or Place()).rank == 0:
            say(f"--strategy: {warning}")
        defaults = {"dtype": recipe.amp or "float32", "recompute": recipe.recompute is not None}
        if options.recompute or values.get("recompute"):  # Of every block, whichever the strategy names.
            recipe = dataclasses.replace(recipe, recompute=None)
        values = defaults | values | {"strategy_recipe": recipe}
    return type(options)(**values)


def settings_of(options: RunOptions) -> tuple[Settings, Recipe]:
    """Raises ValueError if no run can use them."""
    settings = Settings(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)})
    settings.check()
    from spola.train.recipe import recipe_of

    return settings, recipe_of(settings, options.strategy_recipe)


def launch_run(function: Callable[..., Result], settings: Settings, *args: object) -> Result | None:
    """Settles --device and --ranks, and calls `function(settings, *args)` on every rank."""
    from spola.launch import choose_devices, launch

    devices = choose_devices(settings.device, settings.ranks)
    settings = dataclasses.replace(settings, device=devices.type)
    options: Any = {"place": devices.place, "timeout": settings.timeout, "memory_advice": _MEMORY_ADVICE}
    return launch(function, settings, *args, ranks=devices.ranks, backend=devices.backend, **options)
