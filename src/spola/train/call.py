"""From options to the ranks of a run, for the commands and for Python."""

import dataclasses
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from spola.group.launchers import Place, launched_place
from spola.options import read_options
from spola.parallel.recipe import Recipe
from spola.terminal import say
from spola.train.config_file import read_config
from spola.train.settings import Settings

if TYPE_CHECKING:
    from spola.train.run import Outcome

Result = TypeVar("Result")

_MEMORY_ADVICE = (
    "Lower --micro-batch, or add --recompute. `spola train --dry-run` with the same flags shows what each rank holds."
)


def from_files(given: Settings, config: Path | None) -> tuple[dict[str, Any], Recipe]:
    """What `config` and --strategy set, over which the `given` options are then laid, and the strategy's recipe."""
    try:
        values, recipe = read_config(config) if config else {}, Recipe()
    except (OSError, ValueError) as error:
        raise ValueError(f"--config: {error}") from error
    if given.steps is not None or given.epochs is not None:  # Either flag wins over the file's length.
        values |= {"steps": None, "epochs": None}
    if strategy := given.strategy or values.get("strategy"):  # Below the file, which is below the flags.
        from spola.train.recipe import read_strategy_file

        recipe, warning = read_strategy_file(strategy)
        if warning is not None and (launched_place() or Place()).rank == 0:
            say(f"--strategy: {warning}")
        defaults = {"dtype": recipe.amp or "float32", "recompute": recipe.recompute is not None}
        if given.recompute or values.get("recompute"):  # Of every block, whichever the strategy names.
            recipe = dataclasses.replace(recipe, recompute=None)
        values = defaults | values
    return values, recipe


def settle(settings: Settings, strategy: Recipe) -> tuple[Settings, Recipe]:
    """As a run takes them. Raises ValueError if none can."""
    settings.check()
    from spola.train.model.start import resolve_start
    from spola.train.recipe import recipe_of

    settings = resolve_start(settings)
    settings.check_together()
    return settings, recipe_of(settings, strategy)


def launch_run(function: Callable[..., Result], settings: Settings, *args: object) -> Result | None:
    """Settles --device and --ranks, and calls `function(settings, *args)` on every rank."""
    from spola.launch import choose_devices, launch
    from spola.launch.failures import Cause, RanksFailed

    devices = choose_devices(settings.device, settings.ranks)
    settings = dataclasses.replace(settings, device=devices.type)
    options: Any = {"place": devices.place, "timeout": settings.timeout, "memory_advice": _MEMORY_ADVICE}
    start = partial(launch, function, settings, *args, ranks=devices.ranks, backend=devices.backend, **options)
    if settings.max_restarts and devices.place is not None:
        raise ValueError("--max-restarts is for local ranks, but a launcher has started these. Give it to torchrun.")
    for restart in range(1, settings.max_restarts + 1):
        try:
            return start()
        except RanksFailed as failure:
            if failure.cause not in (Cause.DEATH, Cause.PEER):  # Any other would only come again.
                raise
            say(str(failure), f"Restart {restart} of {settings.max_restarts}.")
    return start()


def call(options: dict[str, Any], config: Path | None) -> "Outcome | None":
    from spola.launch.failures import as_python_errors
    from spola.train.run import train

    with as_python_errors(Settings):
        given = read_options(Settings, options, "train")
        below, strategy = from_files(Settings(**given), config)
        outcome = launch_run(train, *settle(Settings(**below | given), strategy))
    if outcome is not None and outcome.signal:  # The step is saved. What follows the call must not take it for done.
        raise KeyboardInterrupt if outcome.signal == signal.SIGINT else SystemExit(128 + outcome.signal)
    return outcome
