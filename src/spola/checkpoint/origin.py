"""The saved model or config that a run began from, as far as its export is to look like it."""

import json
from dataclasses import dataclass
from typing import Any

import torch

from spola.arguments import argument
from spola.checkpoint.base_model import describe_base, name_base
from spola.checkpoint.reader import Reader
from spola.terminal import say

ORIGIN = "spola-origin.json"
"""Its name among a checkpoint's files. No export has it."""


@dataclass(frozen=True)
class Origin:
    config: dict[str, Any]
    """Its config.json, as it was written."""
    base: dict[str, Any] | None
    """Where its weights are. None if the run drew its own."""
    tensors: dict[str, tuple[str, list[int]]]
    """The type and the shape under each key of its files."""

    @staticmethod
    def read(name: str, *, with_weights: bool) -> "Origin | None":
        """None if there is no config."""
        from spola.models.pretrained.files import read_fields  # Here, as these import transformers.
        from spola.models.pretrained.hub import weight_files
        from spola.models.pretrained.saved_weights import SavedTensors

        if (config := read_fields(name, "config.json")) is None:
            return None
        outlines = SavedTensors(weight_files(name) if with_weights else []).outlines
        tensors = {key: (str(one.dtype).removeprefix("torch."), list(one.shape)) for key, one in outlines.items()}
        return Origin(config, describe_base(name) if with_weights else None, tensors)

    @staticmethod
    def of(reader: Reader, base: str | None) -> "Origin | None":
        """A checkpoint that does not keep it may still name a base, which may have moved to `base`."""
        if (stored := reader.files().get(ORIGIN)) is not None:
            return Origin(**json.loads(stored))
        if "base" not in reader.manifest and base is None:
            return None
        from spola.models.pretrained.hub import pin

        name = pin(*name_base(reader.manifest.get("base", {}), base))
        try:
            return Origin.read(name, with_weights=True)
        except (OSError, ValueError):  # An export that needs its weights raises.
            say(
                f"{name} cannot be read, so the export may not have its names. Say where it is with {argument('base')}."
            )
            return None

    def to_json(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    def outlines(self) -> dict[str, torch.Tensor]:
        return {
            key: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for key, (dtype, shape) in self.tensors.items()
        }
