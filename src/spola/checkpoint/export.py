"""Turns a checkpoint into a folder that plain transformers loads, a few tensors at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from spola.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from spola.checkpoint.base_model import locate
from spola.checkpoint.export_weights import ExportWeights, Piece
from spola.checkpoint.model_files import CONFIG
from spola.checkpoint.origin import ORIGIN, Origin
from spola.checkpoint.reader import Reader
from spola.checkpoint.tensorfile import stated_size, write_tensors
from spola.storage import DamageError, Folder, PathLike
from spola.tracing import traced

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_FILE_BYTES = 5 * 10**9


class ModelExport:
    """Making one works out every file on the meta device, and raises for whatever would stop the writing."""

    def __init__(
        self, reader: Reader, dtype: torch.dtype | None = None, base: str | None = None, *, text_only: bool = False
    ) -> None:
        self._files = reader.files()
        self._files.pop(ORIGIN, None)
        origin, model, config, follows_origin = Origin.of(reader, base), None, None, False
        if CONFIG in self._files:
            model, config, follows_origin = _configure(json.loads(self._files.pop(CONFIG)), reader, origin)
        if dtype is None and reader.manifest.get("base", {}).get("quantised"):  # A model that size needs 16 bits.
            is_half = origin and "float16" in (origin.config.get("dtype"), origin.config.get("torch_dtype"))
            dtype = torch.float16 if is_half else torch.bfloat16
        weights = ExportWeights(reader, model, origin, dtype, base)
        self._shards = _plan_shards(weights.pieces(follows_origin=follows_origin, carries=not text_only))
        outlines = {key: outline for _, own in self._shards.values() for key, outline in own.items()}
        if model is not None:
            weights.require_loadable(outlines)
        entry = reader.manifest.get("base") or (origin and origin.base)
        self.base = locate(base or entry["name"]) if entry and weights.reads_base else None
        """The saved model from which it reads, if any."""
        sizes: Counter[torch.dtype] = Counter()
        for outline in outlines.values():
            sizes[outline.dtype] += outline.nbytes
        if len(self._shards) > 1:
            homes = {key: name for name, (_, own) in self._shards.items() for key in own}
            index = {"metadata": {"total_size": sizes.total()}, "weight_map": homes}
            self._files[INDEX] = json.dumps(index, indent=2).encode()
        if config is not None:
            from spola.checkpoint.export_config import drop_claims, set_type

            floating = (kind for kind, _ in sizes.most_common() if kind.is_floating_point)
            drop_claims(config, quantised=True, prediction_layers=not text_only)
            set_type(config, next(floating, torch.float32))
            self._files[CONFIG] = json.dumps(config, indent=2).encode()

    def write(self, folder: Folder) -> list[str]:
        folder.remove(CONFIG)
        folder.remove_partials(_WEIGHTS.fullmatch)
        for name, (pieces, outlines) in self._shards.items():
            write_tensors(folder, name, outlines, chain.from_iterable(piece(False).items() for piece in pieces))
        for stale in set(filter(_WEIGHTS.fullmatch, folder.names())) - set(self._shards):
            folder.remove(stale)
        for name, data in self._files.items():
            folder.write(name, data)
        return [*self._shards, *self._files]


def _configure(config: dict[str, Any], reader: Reader, origin: Origin | None) -> tuple[Any, dict[str, Any], bool]:
    """The checkpoint's model on the meta device, the export's config, and whether that is the origin's."""
    from spola.checkpoint.export_config import as_written, drop_claims, skeleton

    is_new = origin is None or origin.base is None
    drop_claims(
        config,
        quantised=any(reader.dtype(key).itemsize < 2 for key in reader.tensors if key.startswith("model/")),
        prediction_layers=not is_new or any("mtp" in name for name in reader.manifest["model"]),
    )
    model = skeleton(config)
    written = as_written(origin.config, model, is_new=is_new) if origin and model else None
    return model, written or config, written is not None


def _plan_shards(pieces: list[Piece]) -> dict[str, tuple[list[Piece], dict[str, torch.Tensor]]]:
    """For each file, its pieces and the outlines of their tensors."""
    shards: list[tuple[list[Piece], dict[str, torch.Tensor]]] = []
    room = 0
    for piece in pieces:
        outlines = piece(True)
        size = sum(tensor.nbytes for tensor in outlines.values())
        if size > room or not shards:
            shards.append(([], {}))
            room = _FILE_BYTES
        shards[-1][0].append(piece)
        shards[-1][1].update(outlines)
        room -= size
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


@traced("export_model")
def export_model(
    checkpoint: PathLike,
    out: PathLike,
    *,
    dtype: torch.dtype | None = None,
    base: str | None = None,
    text_only: bool = False,
) -> list[str]:
    """Writes a checkpoint's model to the folder or URL `out` for transformers, and gives the files' names.

    One process calls, with no collective, and holds at most a layer at a time. The config and the tokenizer are those
    that were saved; a model that is not from transformers gives its weights alone. `dtype` casts the floating-point
    weights. A model already in `out` is replaced. config.json comes last, so a folder that has one is complete.

    If the checkpoint knows the saved model that its run began from, the export has that model's config, keys and
    float32 tensors, and carries over what the run did not load. LoRA adapters are merged into their weights, in
    float32, and over quantised weights then cast to 16 bits. If the export needs tensors of a saved model that has
    since moved, `base` is where it is now. `text_only` leaves out towers and prediction layers, and so needs no saved
    model after full fine-tuning.

    Example:
        from spola.checkpoint import export_model

        spola.save_checkpoint("checkpoint", torch.nn.Embedding.from_pretrained(torch.eye(4)))
        if dist.get_rank() == 0:
            assert export_model("checkpoint", "exported") == ["model.safetensors"]
    """
    reader = Reader(Folder(checkpoint))
    reader.check_files()
    export = ModelExport(reader, dtype, base, text_only=text_only)
    if export.base == locate(str(out)):
        raise ValueError(f"{out} holds the frozen weights that {checkpoint} needs. Export to another folder.")
    return export.write(Folder(out))


def require_whole_export(checkpoint: PathLike, out: PathLike, *, is_adapter: bool) -> None:
    """Raises DamageError if a file that the export of `checkpoint` wrote to `out` is missing or cut.

    A config or template that was edited since is no damage.
    """
    folder, written = Folder(out), Reader(Folder(checkpoint)).files()
    written.pop(ORIGIN, None)
    if is_adapter:
        written.pop(CONFIG, None)
        written[ADAPTER_CONFIG] = b""
    for name, original in written.items():
        if name.endswith(".json"):
            _read_json(folder, name)
        elif len(data := folder.read(name)) < len(original.rstrip()) and original.startswith(data):
            raise DamageError(f"{folder.address(name)} is cut short.")
    for name in [ADAPTER_WEIGHTS] if is_adapter else _weight_files(folder):
        if (size := folder.size(name)) != (stated := stated_size(folder, name)):
            raise DamageError(f"{folder.address(name)} has {size:,} bytes, but its header says {stated:,}.")


def _weight_files(folder: Folder) -> Iterator[str]:
    if not folder.has(INDEX):
        yield SINGLE_FILE
        return
    match _read_json(folder, INDEX):
        case {"weight_map": dict(homes)}:
            yield from sorted(set(map(str, homes.values())))
        case _:
            raise DamageError(f"{folder.address(INDEX)} has no weight_map.")


def _read_json(folder: Folder, name: str) -> object:
    try:
        return json.loads(folder.read(name))
    except ValueError as error:
        raise DamageError(f"{folder.address(name)} is not whole JSON ({error}).") from error
