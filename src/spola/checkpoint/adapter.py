"""The LoRA adapters in a checkpoint: what they add to each weight, and how PEFT spells them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from spola.checkpoint.base_model import name_base
from spola.checkpoint.reader import Reader
from spola.checkpoint.tensorfile import write_tensors
from spola.models.lora.token_rows import TOKEN_IDS, TOKEN_ROWS
from spola.storage import Folder, PathLike

ALPHA = "lora_alpha"
"""The model's buffer that holds LoRA's alpha, and so says that there are adapters."""

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?P<linear>.+)\.lora_[AB]\.default\.weight|(?P<experts>.+)_lora_[AB]")


class Adapters:
    """`factors` has the keys of A and B for each adapted weight, and `tokens` those of the ids and their rows.

    `plain` is the manifest's model without either.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.factors: dict[str, list[str]] = defaultdict(list)
        self.tokens: dict[str, dict[str, str]] = defaultdict(dict)
        self.plain: dict[str, Any] = reader.manifest["model"]
        if ALPHA in self.plain:
            saved, self.plain = dict(self.plain), {}
            self.alpha = float(reader.read(saved.pop(ALPHA)["$tensor"]))
            for name, value in saved.items():  # In the model's order, which has A before B.
                owner, _, leaf = name.rpartition(".")
                if leaf in (TOKEN_ROWS, TOKEN_IDS):
                    self.tokens[f"{owner}.weight"][leaf] = value["$tensor"]
                elif factor := _FACTOR.fullmatch(name):
                    self.factors[factor["experts"] or f"{factor['linear']}.weight"].append(value["$tensor"])
                else:
                    self.plain[name.replace(".base_layer.", ".")] = value

    def merge(self, name: str, weight: torch.Tensor, is_transposed: bool) -> torch.Tensor:
        """A weight with what was trained for it, if anything. In float32, as bfloat16 would round much of that away."""
        if name not in self.factors and name not in self.tokens:
            return weight
        weight = weight.float()
        if name in self.factors and not weight.is_meta:
            weight = weight + self._change(name, is_transposed)
        if name in self.tokens and not weight.is_meta:
            ids, rows = (self._reader.read(self.tokens[name][leaf]) for leaf in (TOKEN_IDS, TOKEN_ROWS))
            weight = weight.index_copy(0, ids, rows)
        return weight

    def token_layers(self) -> dict[str, dict[str, str]]:
        """`tokens` by the layers' names, without a head that shares the rows of the embeddings."""
        first: dict[str, str] = {}
        for name, keys in self.tokens.items():
            first.setdefault(keys[TOKEN_ROWS], name)
        return {name.removesuffix(".weight"): self.tokens[name] for name in first.values()}

    def _change(self, name: str, is_transposed: bool) -> torch.Tensor:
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
        for layer, keys in self.token_layers().items():
            rows = self._reader.read_or_meta(keys[TOKEN_ROWS], meta).to(dtype)
            yield f"base_model.model.{layer}.token_adapter.trainable_tokens_delta", rows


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
        raise ValueError(f"{checkpoint} holds no LoRA adapter. Export its whole model, or train an adapter.")
    entry = reader.manifest.get("base", {})
    model, revision = name_base(entry, base) if entry or base else (None, None)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "revision": revision,
        "r": reader.shape(next(iter(adapters.factors.values()))[0])[-2],
        "lora_alpha": adapters.alpha,
        "target_modules": [name.removesuffix(".weight") for name in adapters.factors if name.endswith(".weight")],
        "target_parameters": [name for name in adapters.factors if not name.endswith(".weight")],
    }
    if layers := adapters.token_layers():
        ids = {layer: reader.read(keys[TOKEN_IDS]).tolist() for layer, keys in layers.items()}
        config["trainable_token_indices"] = ids
    files = {name: data for name, data in reader.files().items() if name != "config.json"}
    files[ADAPTER_CONFIG] = json.dumps(config, indent=2).encode()
    folder.remove(ADAPTER_CONFIG)
    write_tensors(
        folder, ADAPTER_WEIGHTS, dict(adapters.for_peft(dtype, meta=True)), adapters.for_peft(dtype, meta=False)
    )
    for name, data in files.items():
        folder.write(name, data)
    return [ADAPTER_WEIGHTS, *files]
