"""Turn a checkpoint into a folder that plain transformers loads, or into a LoRA adapter that PEFT loads."""

import sys
from dataclasses import dataclass
from typing import Literal

import tyro


@dataclass
class Options:
    checkpoint: tyro.conf.Positional[str]
    """A checkpoint, or a run's folder to take its newest one. A path or a storage URL."""
    out: str
    """The folder or storage URL to write."""
    step: int | None = None
    """Take the run's checkpoint of this step."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Cast the weights. By default they keep the type that they were saved in."""
    adapter: tyro.conf.FlagCreatePairsOff[bool] = False
    """Write only the LoRA adapter, for PEFT. Without this, it is merged into the model."""
    base: str | None = None
    """Where the model that a LoRA run started from is now, if it has moved."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Write into a folder that is not empty, replacing the model in it."""


def run(options: Options) -> None:
    import torch

    from spola.checkpoint import CheckpointError, export_model
    from spola.checkpoint.adapter import export_adapter
    from spola.checkpoint.run import find_checkpoint
    from spola.storage import Folder

    try:
        checkpoint = find_checkpoint(options.checkpoint, options.step)
        if Folder(options.out).names() and not options.overwrite:
            raise ValueError(f"{options.out} is not empty. Choose another --out, or pass --overwrite.")
        print(f"Exporting {checkpoint}", file=sys.stderr)
        export = export_adapter if options.adapter else export_model
        files = export(
            checkpoint, options.out, dtype=options.dtype and getattr(torch, options.dtype), base=options.base
        )
    except (ValueError, CheckpointError) as error:
        raise SystemExit(str(error)) from None
    if "config.json" not in files and not options.adapter:
        print("The model is not from transformers, so there are only weights and no config.json.", file=sys.stderr)
    elif "tokenizer_config.json" not in files:
        print("The checkpoint holds no tokenizer. Pass tokenizer= when saving to have it exported.", file=sys.stderr)
    print(options.out)
