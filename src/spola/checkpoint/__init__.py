"""Checkpoints that load into any layout: save, load, keep and export."""

from spola.checkpoint.adapter import export_adapter
from spola.checkpoint.checkpoints import Checkpoints, Resumed
from spola.checkpoint.export import export_model
from spola.checkpoint.load import load_checkpoint
from spola.checkpoint.save import save_checkpoint
from spola.storage import CheckpointError

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Resumed",
    "export_adapter",
    "export_model",
    "load_checkpoint",
    "save_checkpoint",
]
