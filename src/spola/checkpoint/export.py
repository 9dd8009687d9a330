"""Turns a checkpoint into a folder that plain transformers loads, one layer at a time."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from spola.arguments import argument
from spola.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapters
from spola.checkpoint.base_model import base_files, locate
from spola.checkpoint.load import require_same_names
from spola.checkpoint.reader import Reader
from spola.checkpoint.tensorfile import stated_size, write_tensors
from spola.compat.transformers_models import config_from_fields, float32_patterns
from spola.models.expert_layer import expert_layer
from spola.storage import DamageError, Folder, PathLike
from spola.tracing import traced

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_FILE_BYTES = 5 * 10**9


def _skeleton(config: dict[str, Any]) -> Any:
    """The model with no weights, or None if its code is not part of transformers."""
    import transformers

    kind = getattr(transformers, config["architectures"][0], None)
    if kind is None:
        return None
    with torch.device("meta"):
        return kind(config_from_fields(kind.config_class, config))


class _Weights:
    """A checkpoint's weights under the names and in the shapes that `save_pretrained` would give them."""

    def __init__(
        self, reader: Reader, config: dict[str, Any] | None, dtype: torch.dtype | None, base: str | None
    ) -> None:
        self._reader, self._dtype, self._adapters = reader, dtype, Adapters(reader)
        saved = {name: value for name, value in self._adapters.plain.items() if isinstance(value, dict)}
        self._keys = {name: value["$tensor"] for name, value in saved.items() if "$tensor" in value}
        self._shapes = {name: reader.shape(key) for name, key in self._keys.items()}
        self._shapes |= {name: tuple(value["$base"]) for name, value in saved.items() if "$base" in value}
        self._model = None if config is None else _skeleton(config)
        if self._shapes.keys() - self._keys.keys():
            from spola.models.pretrained.saved_weights import SavedWeights

            self._base = SavedWeights(base_files(reader.manifest["base"], base), self._model, self._shapes)
        self._float32 = float32_patterns(self._model)
        if self._model is not None:
            self._adapters.require_exportable()
            expected = self._model.state_dict()
            require_same_names(f"its own {CONFIG}", expected, self._shapes, reader.folder)
            for name, shape in self._shapes.items():
                if shape != expected[name].shape:
                    raise ValueError(
                        f"{name} has the shape {list(shape)} in {reader.folder}, but its own {CONFIG} "
                        f"gives {list(expected[name].shape)}."
                    )
            for name, source in self._model.all_tied_weights_keys.items():
                if saved.get(name) == saved.get(source):
                    if any(one["weight"] in (name, source) for one in self._adapters.adapted):
                        raise ValueError(f"{name} is tied to {source}, so an adapter on one cannot be merged into it.")
                    self._shapes.pop(name, None)

    def layers(self) -> list[list[str]]:
        """The names in groups. transformers may fuse or split the tensors of one layer, never those of two."""
        groups = defaultdict(list)
        for name in self._shapes:
            numbered = re.match(r".*?\b\d+\.", name)
            groups[numbered[0] if numbered else name.rpartition(".")[0]].append(name)
        return list(groups.values())

    def get(self, layer: list[str], *, meta: bool = False) -> dict[str, torch.Tensor]:
        tensors = {}
        for name in layer:
            experts = self._model and expert_layer(self._model.get_submodule(name.rpartition(".")[0]))
            merged = self._adapters.merge(name, self._read(name, meta), bool(experts and experts.is_transposed))
            casts = self._dtype and merged.is_floating_point() and not any(part in name for part in self._float32)
            tensors[name] = merged.to(self._dtype) if casts else merged
        if self._model is None or not tensors:
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._model, tensors))

    def _read(self, name: str, meta: bool) -> torch.Tensor:
        if name in self._keys:
            return self._reader.read_or_meta(self._keys[name], meta)
        shape = self._shapes[name]
        if not self._base.holds(name, shape):
            raise ValueError(
                f"{self._reader.folder} takes {name}, of shape {list(shape)}, from a base model that has no such "
                f"weight. Save the model with save_pretrained, and give that copy as {argument('base')}."
            )
        return torch.empty(shape, dtype=self._base.dtype(name), device="meta") if meta else self._base.read(name, shape)


def _plan_files(weights: _Weights) -> list[tuple[list[list[str]], dict[str, torch.Tensor]]]:
    """For each file, its layers and the shapes of its tensors."""
    files: list[tuple[list[list[str]], dict[str, torch.Tensor]]] = []
    room = 0
    for layer in weights.layers():
        shapes = weights.get(layer, meta=True)
        size = sum(tensor.nbytes for tensor in shapes.values())
        if size > room or not files:
            files.append(([], {}))
            room = _FILE_BYTES
        files[-1][0].append(layer)
        files[-1][1].update(shapes)
        room -= size
    return files


@traced("export_model")
def export_model(
    checkpoint: PathLike, out: PathLike, *, dtype: torch.dtype | None = None, base: str | None = None
) -> list[str]:
    """Writes a checkpoint's model to the folder or URL `out` as `save_pretrained` would, and gives the files' names.

    One process calls, with no collective, and holds one layer at a time. The config and the tokenizer are those that
    were saved; a model that is not from transformers gives its weights alone. `dtype` casts the floating-point
    weights. A model already in `out` is replaced. config.json comes last, so a folder that has one is complete.

    LoRA adapters are merged into their weights, in float32. If the checkpoint takes its frozen weights from a saved
    model that has since moved, `base` is where it is now.

    Example:
        from spola.checkpoint import export_model

        spola.save_checkpoint("checkpoint", torch.nn.Embedding.from_pretrained(torch.eye(4)))
        if dist.get_rank() == 0:
            assert export_model("checkpoint", "exported") == ["model.safetensors"]
    """
    reader, folder = Reader(Folder(checkpoint)), Folder(out)
    reader.check_files()
    files = reader.files()
    config = json.loads(files.pop(CONFIG)) if CONFIG in files else None
    if "base" in reader.manifest and locate(str(out)) == locate(base or reader.manifest["base"]["name"]):
        raise ValueError(f"{out} holds the frozen weights that {checkpoint} needs. Export to another folder.")
    weights = _Weights(reader, config, dtype, base)
    plan = _plan_files(weights)

    folder.remove(CONFIG)
    folder.remove_partials(_WEIGHTS.fullmatch)
    count = len(plan)
    names = [SINGLE_FILE] if count == 1 else [f"model-{i + 1:05d}-of-{count:05d}.safetensors" for i in range(count)]
    homes: dict[str, str] = {}
    sizes: Counter[torch.dtype] = Counter()
    for name, (layers, shapes) in zip(names, plan, strict=True):
        write_tensors(folder, name, shapes, chain.from_iterable(weights.get(layer).items() for layer in layers))
        homes |= dict.fromkeys(shapes, name)
        for tensor in shapes.values():
            sizes[tensor.dtype] += tensor.nbytes
    for stale in set(filter(_WEIGHTS.fullmatch, folder.names())) - set(names):
        folder.remove(stale)
    if count > 1:
        index = {"metadata": {"total_size": sizes.total()}, "weight_map": homes}
        files[INDEX] = json.dumps(index, indent=2).encode()
    if config is not None:
        config["dtype"] = str(sizes.most_common(1)[0][0]).removeprefix("torch.")
        files[CONFIG] = json.dumps(config, indent=2).encode()
    for name, data in files.items():
        folder.write(name, data)
    return [*names, *files]


def require_whole_export(checkpoint: PathLike, out: PathLike, *, is_adapter: bool) -> None:
    """Raises DamageError if a file that the export of `checkpoint` wrote to `out` is missing or cut.

    A config or template that was edited since is no damage.
    """
    folder, written = Folder(out), Reader(Folder(checkpoint)).files()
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
