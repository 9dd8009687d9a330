"""An export's tensors: a checkpoint's weights under the keys of its origin, and what the run never loaded of that."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from spola.arguments import argument
from spola.checkpoint.adapter import Adapters
from spola.checkpoint.base_model import base_files
from spola.checkpoint.load import require_same_names
from spola.checkpoint.model_files import CONFIG
from spola.checkpoint.origin import Origin
from spola.checkpoint.reader import Reader
from spola.compat.transformers_models import float32_patterns
from spola.kernels.quantised.tensor import widened
from spola.models.expert_layer import expert_layer

_RECOMPUTED = ("rotary_emb.inv_freq", ".position_ids")  # Buffers in old files, which nothing reads.

Piece = Callable[[bool], dict[str, Tensor]]
"""Gives a few of the export's tensors, or if told True only their outlines."""


class ExportWeights:
    """`model` is the checkpoint's on the meta device, or None if it is not from transformers."""

    def __init__(
        self, reader: Reader, model: Any, origin: Origin | None, dtype: torch.dtype | None, base: str | None
    ) -> None:
        self._reader, self._model, self._origin, self._dtype, self._base_name = reader, model, origin, dtype, base
        self._adapters = Adapters(reader)
        saved = {name: value for name, value in self._adapters.plain.items() if isinstance(value, dict)}
        self._keys = {name: value["$tensor"] for name, value in saved.items() if "$tensor" in value}
        self._shapes = {name: reader.shape(key) for name, key in self._keys.items()}
        self._shapes |= {name: tuple(value["$base"]) for name, value in saved.items() if "$base" in value}
        self._float32 = float32_patterns(model)
        self._tied: dict[str, str] = {}  # Weights that are another's, which files need to have only once.
        self.reads_base = self._shapes.keys() != self._keys.keys()
        if model is not None:
            self._fit_model()
            self._tied = {
                name: other
                for name, other in model.all_tied_weights_keys.items()
                if saved.get(name) == saved.get(other)
            }
        for name, other in self._tied.items():
            if any(one["weight"] in (name, other) for one in self._adapters.adapted):
                raise ValueError(f"{name} is tied to {other}, so an adapter on one cannot be merged into it.")

    def _fit_model(self) -> None:
        from spola.models.pretrained.language_model import drop_towers

        self._adapters.require_exportable()
        if self._origin and self._origin.base and self._model.state_dict().keys() - self._shapes.keys():
            drop_towers(self._model)
        expected = self._model.state_dict()
        require_same_names(f"its own {CONFIG}", expected, self._shapes, self._reader.folder)
        for name, shape in self._shapes.items():
            if shape != expected[name].shape:
                raise ValueError(
                    f"{name} has the shape {list(shape)} in {self._reader.folder}, but its own {CONFIG} "
                    f"gives {list(expected[name].shape)}."
                )

    def pieces(self, *, follows_origin: bool, carries: bool) -> list[Piece]:
        """Without `follows_origin`, the keys are those of `save_pretrained`. It `carries` what the run did not load."""
        pieces: list[Piece] = []
        left = dict.fromkeys(name for name in self._shapes if name not in self._tied)
        if follows_origin and self._origin and self._origin.base:
            from spola.models.pretrained.saved_layout import SavedLayout

            layout, names = SavedLayout(self._origin.outlines(), self._model, self._shapes), defaultdict(list)
            for name, (source, _) in layout.weights.items():
                names[source].append(name)
                left.pop(self._tied.get(name, name), None)
            pieces += [partial(self._as_in_origin, layout, source, own) for source, own in names.items()]
            carried = [key for key in layout.left_over if carries and not key.endswith(_RECOMPUTED)]
            pieces += [partial(self._carried, layout, key) for key in carried]
            self.reads_base |= bool(carried)
        layers = defaultdict(list)  # transformers may fuse or split the tensors of one layer, never those of two.
        for name in left:
            numbered = re.match(r".*?\b\d+\.", name)
            layers[numbered[0] if numbered else name.rpartition(".")[0]].append(name)
        return pieces + [partial(self._as_transformers_saves, layer) for layer in layers.values()]

    def require_loadable(self, outlines: dict[str, Tensor]) -> None:
        """Works out what transformers would make of these files."""
        from spola.models.pretrained.saved_layout import SavedLayout

        layout = SavedLayout(outlines, self._model, self._shapes)
        loaded = {name: outline.shape for name, (_, outline) in layout.weights.items()}
        loaded = {other: loaded[name] for name, other in self._tied.items() if name in loaded} | loaded
        for name, shape in self._shapes.items():
            if name not in self._tied and loaded.get(name) != shape:
                raise ValueError(
                    f"transformers cannot save {type(self._model).__name__} so that it loads {name} again."
                )

    def _as_in_origin(self, layout: Any, source: Any, names: list[str], meta: bool) -> dict[str, Tensor]:
        stays = layout.float32_keys.issuperset(source.key_of.values())
        tensors: dict[str, Tensor] = layout.to_files(source, {name: self._weight(name, meta, stays) for name in names})
        return tensors

    def _as_transformers_saves(self, names: list[str], meta: bool) -> dict[str, Tensor]:
        tensors = {name: self._weight(name, meta) for name in names}
        if self._model is None:
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._model, tensors))

    def _carried(self, layout: Any, key: str, meta: bool) -> dict[str, Tensor]:
        from spola.models.pretrained.vocabulary import grow

        try:
            tensors = self._base_tensors  # Even for outlines, so that its absence shows first.
        except ValueError as error:
            if "base" in self._reader.manifest:
                raise
            raise ValueError(f"{error} Or leave out {key} and the like with {argument('text_only')}.") from error
        tensor = layout.outlines[key] if meta else widened(tensors.read(key))
        saved, grown = self._embeddings
        if tensor.shape == saved != grown and re.search("embed|head", key):  # A prediction layer has copies of them.
            tensor = grow(tensor, grown[0])
        return {key: tensor if key in layout.float32_keys or tensor.itemsize < 2 else self._cast(key, tensor)}

    @cached_property
    def _embeddings(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Their shape in the origin, and now."""
        from spola.checkpoint.export_config import parse

        assert self._origin is not None
        rows, width = self._model.get_input_embeddings().weight.shape
        before, now = (config.get_text_config() for config in (parse(self._origin.config), self._model.config))
        return (rows - now.vocab_size + before.vocab_size, width), (rows, width)

    def _weight(self, name: str, meta: bool, stays_float32: bool = False) -> Tensor:
        experts = self._model and expert_layer(self._model.get_submodule(name.rpartition(".")[0]))
        merged = self._adapters.merge(name, self._read(name, meta), bool(experts and experts.is_transposed))
        return merged.float() if stays_float32 else self._cast(name, merged)

    def _cast(self, name: str, tensor: Tensor) -> Tensor:
        casts = self._dtype and tensor.is_floating_point() and not any(part in name for part in self._float32)
        return tensor.to(self._dtype) if casts else tensor

    @cached_property
    def _base_tensors(self) -> Any:
        from spola.models.pretrained.saved_weights import SavedTensors

        entry = self._reader.manifest.get("base") or (self._origin and self._origin.base)
        return SavedTensors(base_files(entry or {}, self._base_name))

    @cached_property
    def _base(self) -> Any:
        from spola.models.pretrained.saved_weights import SavedWeights

        return SavedWeights(self._base_tensors, self._model, self._shapes)

    def _read(self, name: str, meta: bool) -> Tensor:
        if name in self._keys:
            return self._reader.read_or_meta(self._keys[name], meta)
        shape = self._shapes[name]
        if not self._base.holds(name, shape):
            raise ValueError(
                f"{self._reader.folder} takes {name}, of shape {list(shape)}, from a base model that has no such "
                f"weight. Save the model with save_pretrained, and give that copy as {argument('base')}."
            )
        if meta:
            return torch.empty(shape, dtype=self._base.dtype(name), device="meta")
        return widened(self._base.read(name, shape))
