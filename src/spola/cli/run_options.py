"""The flags that `spola train` and `spola check` share, and their way to a run's settings."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from spola.group.launchers import Place, launched_place
from spola.terminal import say
from spola.train.config_file import read_config
from spola.train.settings import Settings

if TYPE_CHECKING:
    from spola.launch import Devices


@dataclass(frozen=True)
class RunOptions(Settings):
    config: Path | None = None
    """A TOML file of these settings, such as `global_batch = 64`. Flags win over it."""


Options = TypeVar("Options", bound=RunOptions)
Result = TypeVar("Result")

_MEMORY_ADVICE = (
    "Lower --micro-batch, or add --recompute. `spola train --dry-run` with the same flags shows what each rank holds."
)


def from_config_file(options: Options) -> Options:
    """What the flags override, given a first reading of them."""
    try:
        values = read_config(options.config) if options.config else {}
    except (OSError, ValueError) as error:
        sys.exit(f"--config: {error}")
    if options.steps is not None or options.epochs is not None:  # Either flag wins over the file's length.
        values |= {"steps": None, "epochs": None}
    return type(options)(**values)


def settings_of(options: RunOptions) -> Settings:
    """Raises ValueError if no run can use them."""
    settings = Settings(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)})
    settings.check()

    from spola.train.recipe import with_strategy

    settings, warning = with_strategy(settings)
    if warning is not None and (launched_place() or Place()).rank == 0:
        say(f"--strategy: {warning}")
    return settings


def place(settings: Settings) -> tuple[Settings, "Devices"]:
    """Settles --device and --ranks."""
    from spola.launch import choose_devices

    devices = choose_devices(settings.device, settings.ranks)
    return dataclasses.replace(settings, device=devices.type), devices


def launch_run(function: Callable[..., Result], settings: Settings, devices: "Devices", *args: object) -> Result | None:
    """Calls `function(settings, *args)` on every rank."""
    from spola.launch import launch

    return launch(
        function,
        settings,
        *args,
        ranks=devices.ranks,
        backend=devices.backend,
        timeout=settings.timeout,
        memory_advice=_MEMORY_ADVICE,
        place=devices.place,
    )
