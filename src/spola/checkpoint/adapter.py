"""The LoRA adapters in a checkpoint: what they add to each weight, and how PEFT spells them."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from spola.checkpoint.base_model import name_base
from spola.checkpoint.model_files import CONFIG
from spola.checkpoint.origin import ORIGIN, Origin
from spola.checkpoint.reader import Reader
from spola.checkpoint.tensorfile import write_tensors
from spola.models.lora.adapters import BASE_WEIGHTS, Described, by_expert
from spola.models.lora.token_rows import TOKEN_IDS, TOKEN_ROWS
from spola.storage import Folder, PathLike

ALPHA = "lora_alpha"
"""In checkpoints whose manifest has no `lora`, the model's buffer that says that there are adapters."""

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PEFT_MODEL = "base_model.model."
_FACTOR_A = re.compile(r"(?P<linear>.+)\.lora_A\.default\.weight|(?P<experts>.+)_lora_A")
_UNSUPPORTED = {
    "DoRA": r"\.lora_magnitude_vector\.",
    "lora_bias": r"\.lora_B\.[^.]+\.bias$",
    "modules_to_save": r"\.modules_to_save\.",
    "an adapter on embeddings": r"\.lora_embedding_A\.",
    "PEFT's trainable tokens": r"\.trainable_tokens_delta\.",
}


def _plain(name: str) -> str:
    return name.removeprefix(_PEFT_MODEL).replace(".base_layer", "")


def _by_their_names(reader: Reader) -> Iterator[Described]:
    saved = reader.manifest["model"]
    alpha = float(reader.read(saved[ALPHA]["$tensor"]))
    for a in filter(None, map(_FACTOR_A.fullmatch, saved)):
        weight, r = a["experts"] or f"{a['linear']}.weight", reader.shape(saved[a[0]]["$tensor"])[-2]
        b = "lora_B".join(a[0].rsplit("lora_A", 1))
        yield Described(weight=weight, A=a[0], B=b, r=r, alpha=alpha, is_parameter=bool(a["experts"]))


class Adapters:
    """`adapted` has each adapter in the order of the weights, and `tokens` the keys of trained rows and their ids.

    `plain` is the manifest's model without either, and `others` names what was trained besides.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._saved = reader, reader.manifest["model"]
        self.plain: dict[str, Any] = self._saved
        self.tokens: dict[str, dict[str, str]] = defaultdict(dict)
        lora = reader.manifest.get("lora") or {"adapters": list(_by_their_names(reader)) if ALPHA in self.plain else []}
        self.adapted: list[Described] = [one | {"weight": _plain(one["weight"])} for one in lora["adapters"]]
        self.others = [name for name in lora.get("others", ()) if not name.endswith(TOKEN_ROWS)]
        self.changed: list[str] = lora.get("changed", [])
        if self.adapted:
            factors, self.plain = {ALPHA, *(name for one in self.adapted for name in (one["A"], one["B"]))}, {}
            for name, value in self._saved.items():
                owner, _, leaf = name.rpartition(".")
                if leaf in (TOKEN_ROWS, TOKEN_IDS):
                    self.tokens[f"{owner}.weight"][leaf] = value["$tensor"]
                elif name not in factors:
                    self.plain[_plain(name)] = value
            order = {name: place for place, name in enumerate(self.plain)}
            self.adapted.sort(key=lambda one: order[one["weight"]])

    def require_exportable(self) -> None:
        left = self.others if self.adapted else self.plain  # An adapter that is switched off does not count.
        found = [(kind, name) for kind, sign in _UNSUPPORTED.items() for name in self.plain if re.search(sign, name)]
        found += [("LoRA that is not plain or not active", name) for name in left if ".lora_A." in name]
        if found:
            raise ValueError(
                f"{self._reader.folder} has {found[0][0]} ({found[0][1]}), which neither export supports. Load it "
                "into the same PEFT model with spola.load_checkpoint in one process, and save that with PEFT."
            )

    def merge(self, name: str, weight: torch.Tensor, is_transposed: bool) -> torch.Tensor:
        """A weight with what was trained for it, if anything. In float32, as bfloat16 would round much of that away."""
        adapters = [one for one in self.adapted if one["weight"] == name]
        if not adapters and name not in self.tokens:
            return weight
        weight = weight.float()
        for one in () if weight.is_meta else adapters:
            a, b = self._factors(one, torch.float32, meta=False)
            a, b = by_expert(a, b, one["r"]) if a.ndim < weight.ndim else (a, b)
            b = b * (one["alpha"] / one["r"])
            weight = weight + (a.mT @ b.mT if is_transposed else b @ a)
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

    def for_peft(
        self, renamed: Callable[[str], str], key_for: Callable[[str], str], dtype: torch.dtype | None, *, meta: bool
    ) -> Iterator[tuple[str, torch.Tensor]]:
        # PEFT wraps an experts module once for each of its weights, the first innermost.
        owners = [one["weight"].rpartition(".")[0] for one in self.adapted]
        for place, (owner, one) in enumerate(zip(owners, self.adapted, strict=True)):
            a, b = self._factors(one, dtype, meta)
            layer = renamed(owner) + ".base_layer" * owners[place + 1 : place + 3].count(owner)
            # For experts, these undo `by_expert`.
            yield _PEFT_MODEL + key_for(f"{layer}.lora_A.weight"), a.flatten(0, -2)
            yield _PEFT_MODEL + key_for(f"{layer}.lora_B.weight"), b.permute(1, 2, 0).flatten(1) if b.ndim == 3 else b
        for layer, keys in self.token_layers().items():
            rows = self._reader.read_or_meta(keys[TOKEN_ROWS], meta).to(dtype)
            yield f"{_PEFT_MODEL}{renamed(layer)}.token_adapter.trainable_tokens_delta", rows

    def _factors(self, one: Described, dtype: torch.dtype | None, meta: bool) -> Iterator[torch.Tensor]:
        for name in (one["A"], one["B"]):
            yield self._reader.read_or_meta(self._saved[name]["$tensor"], meta).to(dtype)


class AdapterExport:
    """Making one raises for whatever would stop the writing."""

    def __init__(self, reader: Reader, dtype: torch.dtype | None = None, base: str | None = None) -> None:
        adapters, (renamed, key_for) = Adapters(reader), _spelling(reader, base)
        adapters.require_exportable()
        targets = {
            renamed(one["weight"]).removesuffix("" if one["is_parameter"] else ".weight"): one
            for one in adapters.adapted
        }
        if not targets:
            raise ValueError(f"{reader.folder} holds no LoRA adapter of the plain kind. Export its whole model.")
        lost = [f"trains {name} too" for name in adapters.others]
        lost += [f"has frozen weights that are no longer the base's ({cause})" for cause in adapters.changed]
        if lost or len(targets) < len(adapters.adapted):
            more = lost[0] if lost else "has several adapters on one weight"
            raise ValueError(f"{reader.folder} {more}, which one adapter cannot hold. Export its whole model.")
        r, alpha = adapters.adapted[0]["r"], adapters.adapted[0]["alpha"]
        entry = reader.manifest.get("base", {})
        model, revision = name_base(entry, base) if entry or base else (None, None)
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model,
            "revision": revision,
            "r": r,
            "lora_alpha": alpha,
            "rank_pattern": {re.escape(name): one["r"] for name, one in targets.items() if one["r"] != r},
            "alpha_pattern": {re.escape(name): one["alpha"] for name, one in targets.items() if one["alpha"] != alpha},
            "target_modules": [name for name, one in targets.items() if not one["is_parameter"]],
            "target_parameters": [name for name, one in targets.items() if one["is_parameter"]],
        }
        if layers := adapters.token_layers():
            ids = {renamed(layer): reader.read(keys[TOKEN_IDS]).tolist() for layer, keys in layers.items()}
            config["trainable_token_indices"] = ids
        self._files = {name: data for name, data in reader.files().items() if name not in (CONFIG, ORIGIN)}
        self._files[ADAPTER_CONFIG] = json.dumps(config, indent=2).encode()
        self._tensors = partial(adapters.for_peft, renamed, key_for, dtype)
        self._outlines = dict(self._tensors(meta=True))
        self._metadata = {BASE_WEIGHTS: reader.manifest["base"]["weights"]} if "base" in reader.manifest else {}

    def write(self, folder: Folder) -> list[str]:
        folder.remove(ADAPTER_CONFIG)
        write_tensors(folder, ADAPTER_WEIGHTS, self._outlines, self._tensors(meta=False), self._metadata)
        for name, data in self._files.items():
            folder.write(name, data)
        return [ADAPTER_WEIGHTS, *self._files]


def _spelling(reader: Reader, base: str | None) -> tuple[Callable[[str], str], Callable[[str], str]]:
    """An adapter is to fit the class that its base's config names, which may hold the trained one.

    Gives what that class calls a trained layer, and the key that PEFT, which renames as transformers does, loads there.
    """
    from spola.checkpoint.export_config import parse, skeleton
    from spola.models.pretrained.language_model import is_multimodal, saved_model, saved_prefixes, with_prefix
    from spola.models.pretrained.saved_layout import before_renaming

    origin, config = Origin.of(reader, base), json.loads(reader.files().get(CONFIG, "{}"))
    if origin is None or not config or not is_multimodal(whole := parse(origin.config)):
        return str, str
    prefixes = saved_prefixes(skeleton(config), whole)
    return partial(with_prefix, prefixes=prefixes), before_renaming(saved_model(whole))


def export_adapter(
    checkpoint: PathLike, out: PathLike, *, dtype: torch.dtype | None = None, base: str | None = None
) -> list[str]:
    """Writes the LoRA adapters of a checkpoint as a folder that PEFT loads, and gives its files.

    One process calls, with no collective. `base` is the folder or Hub id that the adapter is to name as its model, in
    place of the one that the run started from. adapter_config.json comes last, so a folder that has one is complete.
    """
    reader = Reader(Folder(checkpoint))
    reader.check_files()
    return AdapterExport(reader, dtype, base).write(Folder(out))
