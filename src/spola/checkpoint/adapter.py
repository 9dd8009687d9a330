"""The LoRA adapters in a checkpoint: what they add to each weight, and how PEFT spells them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from spola.checkpoint.base import locate
from spola.checkpoint.reader import Reader
from spola.checkpoint.tensorfile import write_tensors
from spola.storage import Folder, PathLike

ALPHA = "lora_alpha"
"""The model's buffer that holds LoRA's alpha, and so says that there are adapters."""

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?P<linear>.+)\.lora_[AB]\.default\.weight|(?P<experts>.+)_lora_[AB]")


class Adapters:
    """`factors` has the keys of A and B for each adapted weight. `plain` is the manifest's model without adapters."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.factors: dict[str, list[str]] = defaultdict(list)
        self.plain: dict[str, Any] = reader.manifest["model"]
        if ALPHA in self.plain:
            saved, self.plain = dict(self.plain), {}
            self.alpha = float(reader.read(saved.pop(ALPHA)["$tensor"]))
            for name, value in saved.items():  # In the model's order, which has A before B.
                if factor := _FACTOR.fullmatch(name):
                    self.factors[factor["experts"] or f"{factor['linear']}.weight"].append(value["$tensor"])
                else:
                    self.plain[name.replace(".base_layer.", ".")] = value

    def change(self, name: str, is_transposed: bool) -> torch.Tensor:
        """What the adapter adds to a weight, in float32: [out, in], or [E, out, in], or transposed [E, in, out]."""
        a, b = (self._reader.read(key).float() for key in self.factors[name])
        b *= self.alpha / a.shape[-2]
        return a.mT @ b.mT if is_transposed else b @ a

    def for_peft(self, dtype: torch.dtype | None, *, meta: bool) -> Iterator[tuple[str, torch.Tensor]]:
        # PEFT wraps an experts module once for each of its weights, the first innermost.
        names = list(self.factors)
        for place, name in enumerate(names):
            owner = name.rpartition(".")[0]
            wrappers = sum(later.rpartition(".")[0] == owner for later in names[place + 1 : place + 3])
            a, b = (self._reader.read_or_meta(key, meta).to(dtype) for key in self.factors[name])
            if a.ndim == 3:
                a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            prefix = f"base_model.model.{owner}{'.base_layer' * wrappers}"
            yield from {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}.items()


def export_adapter(
    checkpoint: PathLike, out: PathLike, *, dtype: torch.dtype | None = None, base: str | None = None
) -> list[str]:
    """Writes the adapters of a `spola train --lora` checkpoint as a folder that PEFT loads, and gives its files.

    One process calls, with no collective. `base` is the folder or Hub id that the adapter is to name as its model, in
    place of the one that the run started from. adapter_config.json comes last, so a folder that has one is complete.
    """
    reader, folder = Reader(Folder(checkpoint)), Folder(out)
    reader.check_files()
    adapters = Adapters(reader)
    if not adapters.factors:
        raise ValueError(f"{checkpoint} holds no LoRA adapter. Export its whole model, or train with --lora.")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": locate(base) if base else reader.manifest.get("base", {}).get("name"),
        "r": reader.shape(next(iter(adapters.factors.values()))[0])[-2],
        "lora_alpha": adapters.alpha,
        "target_modules": [name.removesuffix(".weight") for name in adapters.factors if name.endswith(".weight")],
        "target_parameters": [name for name in adapters.factors if not name.endswith(".weight")],
    }
    files = {name: data for name, data in reader.files().items() if name != "config.json"}
    files[ADAPTER_CONFIG] = json.dumps(config, indent=2).encode()
    folder.remove(ADAPTER_CONFIG)
    write_tensors(
        folder, ADAPTER_WEIGHTS, dict(adapters.for_peft(dtype, meta=True)), adapters.for_peft(dtype, meta=False)
    )
    for name, data in files.items():
        folder.write(name, data)
    return [ADAPTER_WEIGHTS, *files]
