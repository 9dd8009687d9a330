"""From settings to the ranks that generate, for the command and for Python."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spola.generate.model import gpus_needed
from spola.generate.prompts import Prompter
from spola.generate.run import texts
from spola.generate.settings import Settings
from spola.generate.source import ModelFiles, find_source
from spola.launch import choose_devices, launch
from spola.launch.failures import as_python_errors
from spola.options import read_options


def on_ranks(function: Callable[..., Any], settings: Settings, source: ModelFiles, *args: object) -> Any:
    """Settles --device and --ranks, and calls `function(source, *args, settings)` on every rank."""
    devices = choose_devices(settings.device, settings.ranks, cpu_ranks=1)
    if devices.type == "cuda" and devices.ranks > 1 and settings.ranks is None and devices.place is None:
        devices = dataclasses.replace(
            devices, ranks=gpus_needed(source, settings.dtype, settings.quantize, devices.ranks)
        )
    settings = dataclasses.replace(settings, device=devices.type)
    return launch(function, source, *args, settings, ranks=devices.ranks, backend=devices.backend, place=devices.place)


def call(options: dict[str, Any], prompts: object) -> Any:
    with as_python_errors(Settings):
        if (options.get("prompt") is None) == (prompts is None) or isinstance(options.get("prompt"), list | tuple):
            raise ValueError("Give either prompt, for one text, or prompts, for a list of them.")
        settings = Settings(**read_options(Settings, options, "generate"))
        settings.check()
        source = find_source(settings.model, is_quantised=bool(settings.quantize))
        prompter = Prompter(source, settings)
        if prompts is None:
            return (
                on_ranks(texts, settings, source, [prompter.read("prompt", {"prompt": settings.prompt})]) or [None]
            )[0]
        if isinstance(prompts, str | os.PathLike):
            return on_ranks(texts, settings, source, prompter.read_file(os.fspath(prompts)))
        if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping):
            raise ValueError(f"prompts is a {type(prompts).__name__}, but it must be a list, or the path of a file.")
        records = (one if isinstance(one, Mapping) else {"prompt": one} for one in prompts)
        read = prompter.read_records(enumerate(records), "prompts, entry")
        return on_ranks(texts, settings, source, read) if read else []
