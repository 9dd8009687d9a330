"""Reads single weights from a saved model's files, under the names and in the shapes that the model has them."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from spola.models.pretrained.vocabulary import grow


@dataclass
class _Source:
    """The tensors in the files that make one weight, or a few that are split from them."""

    name: str
    converter: WeightConverter | None
    keys: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By the converter's pattern, in the order of the experts."""


class SavedWeights:
    """The weights `names` of `model` in safetensors `files`, renamed and fused as transformers' loader would.

    Without a model, names are the files' keys.
    """

    def __init__(self, files: Sequence[str], model: PreTrainedModel | None, names: Collection[str]) -> None:
        self._model = model
        self._homes: dict[str, str] = {}
        outlines = {}
        for path in files:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118  (it is no mapping)
                    self._homes[key], outlines[key] = path, file.get_tensor(key).to("meta")
        self._weights: dict[str, tuple[_Source, str, Tensor]] = {}
        for source in self._sources(names):
            for name, outline in self._convert(source, outlines.__getitem__).items():
                self._weights[name] = source, name, outline
        for pair in getattr(model, "all_tied_weights_keys", {}).items():  # The files hold either of the two.
            for name, other in (pair, pair[::-1]):
                if other in self._weights:
                    self._weights.setdefault(name, self._weights[other])

    def holds(self, name: str, shape: Sequence[int]) -> bool:
        """Whether the files have that weight. A matrix may have more rows than there, which are read as zeros."""
        if name not in self._weights:
            return False
        saved = self._weights[name][2].shape
        has_grown = len(saved) == len(shape) == 2 and saved[0] < shape[0] and saved[1] == shape[1]
        return saved == tuple(shape) or has_grown

    def dtype(self, name: str) -> torch.dtype:
        return self._weights[name][2].dtype

    def read(self, name: str, shape: Sequence[int], slices: tuple[slice, ...] = ()) -> Tensor:
        """`weight[slices]`, on the CPU. The files are mapped, and other experts than those asked for are not read."""
        source, name, outline = self._weights[name]
        experts = slice(None)
        if slices and outline.ndim == 3 and all(len(keys) == len(outline) > 1 for keys in source.keys.values()):
            experts, slices = slices[0], (slice(None), *slices[1:])
        with contextlib.ExitStack() as stack:
            paths = {self._homes[key] for keys in source.keys.values() for key in keys}
            files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
            weight = self._convert(source, lambda key: files[self._homes[key]].get_tensor(key), experts)[name]
        if outline.shape != tuple(shape):
            weight = grow(weight, shape[0], zeros=True)
        return weight[slices]

    def _sources(self, names: Collection[str]) -> list[_Source]:
        transforms = [] if self._model is None else get_model_conversion_mapping(self._model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix, known = getattr(self._model, "base_model_prefix", None), dict.fromkeys(names, True)
        sources: dict[str, _Source] = {}
        for key in sorted(self._homes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, known)
            if name not in known and key in known:
                name, pattern = key, None
            if name in known:
                converter = None if pattern is None else by_pattern[pattern]
                sources.setdefault(name, _Source(name, converter)).keys[pattern].append(key)
        return list(sources.values())

    def _convert(
        self, source: _Source, read: Callable[[str], Tensor], experts: slice = slice(None)
    ) -> dict[str, Tensor]:
        if source.converter is None or self._model is None:
            return {source.name: read(source.keys[None][0])}
        converter: Any = copy.deepcopy(source.converter)
        for pattern, keys in source.keys.items():
            for key in keys[experts]:
                converter.add_tensor(source.name, key, pattern, read(key))
        converted = converter.convert(source.name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
