"""Goes through a model's export without a checkpoint or values, so that no run finds out at its end that it fails."""

from typing import Any

import torch

from spola.checkpoint.adapter import AdapterExport
from spola.checkpoint.export import ModelExport
from spola.checkpoint.local_blocks import LocalPart, local
from spola.checkpoint.reader import Reader
from spola.checkpoint.tensorfile import DTYPE_NAMES
from spola.checkpoint.write_plan import Contents


class _Unsaved(Reader):
    """What the first rank would save. Of its values, it can give only those that are whole there."""

    def __init__(self, contents: Contents) -> None:
        self.folder: Any = "The run"
        self.manifest, self._held = contents.fields, {key: tensor for key, (tensor, _) in contents.tensors.items()}
        self._held |= contents.elsewhere
        self.tensors = {key: {"dtype": DTYPE_NAMES[one.dtype], "shape": one.shape} for key, one in self._held.items()}

    def read(self, key: str, share: LocalPart | None = None) -> torch.Tensor:
        return local(self._held[key]).cpu()


def rehearse_export(contents: Contents) -> None:
    reader = _Unsaved(contents)
    try:
        ModelExport(reader)
        if "lora" in reader.manifest:
            AdapterExport(reader)
    except Exception as error:  # transformers' conversions raise many kinds.
        raise ValueError(f"The finished model could not be exported, so the run does not start. {error}") from error
