"""Checkpoints that load into any layout: save, load, keep and export."""

import inspect

from spola.checkpoint.adapter import export_adapter as export_adapter
from spola.checkpoint.checkpoints import Checkpoints as Checkpoints, Resumed as Resumed
from spola.checkpoint.export import export_model as export_model
from spola.checkpoint.load import load_checkpoint as load_checkpoint
from spola.checkpoint.save import save_checkpoint as save_checkpoint
from spola.storage import CheckpointError as CheckpointError

__all__ = [name for name, value in globals().items() if not (name.startswith("_") or inspect.ismodule(value))]
