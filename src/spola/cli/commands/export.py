"""Turn a checkpoint into a folder that plain transformers loads, or into a LoRA adapter that PEFT loads."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import tyro

from spola.terminal import printable, say


@dataclass
class Options:
    checkpoint: tyro.conf.Positional[str]
    """A checkpoint, or a run's folder to take its newest one, or the one that --keep-best has chosen. A path or a
    storage URL."""
    out: str
    """The folder or storage URL to write."""
    step: int | None = None
    """Take the run's checkpoint of this step."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Cast the weights. By default they keep the type that they were saved in."""
    adapter: tyro.conf.FlagCreatePairsOff[bool] = False
    """Write only the LoRA adapter, for PEFT. Without this, it is merged into the model."""
    base: str | None = None
    """Where the model that the run started from is now, if it has moved: a folder, or a Hub id with an optional
    @revision."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Write into a folder that is not empty, replacing the model in it."""
    text_only: tyro.conf.FlagCreatePairsOff[bool] = False
    """Leave out the towers and prediction layers of the model that the run started from, as when that is lost."""


def run(options: Options) -> None:
    import torch

    from spola.checkpoint import export_adapter, export_model
    from spola.checkpoint.checkpoints import find_checkpoint
    from spola.storage import Folder
    from spola.train.best import kept_step

    checkpoint = find_checkpoint(
        options.checkpoint, kept_step(options.checkpoint) if options.step is None else options.step
    )
    if Folder(options.out).names() and not options.overwrite:
        raise ValueError(f"{options.out} is not empty. Choose another --out, or pass --overwrite.")
    say(f"Exporting {checkpoint}")
    export = export_adapter if options.adapter else partial(export_model, text_only=options.text_only)
    files = export(checkpoint, options.out, dtype=options.dtype and getattr(torch, options.dtype), base=options.base)
    if "config.json" not in files and not options.adapter:
        say("The model is not from transformers, so there are only weights and no config.json.")
    elif "tokenizer_config.json" not in files:
        say("The checkpoint holds no tokenizer. Pass tokenizer= when saving to have it exported.")
    print(printable(options.out))
