"""Which tensors of a saved model's files make which weights of a model, in both directions. It reads no values."""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
)

from spola.compat.transformers_loader import unexpected_among
from spola.models.pretrained.language_model import is_multimodal, saved_model

PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
"""What configs call their number of multi-token-prediction layers, which transformers does not load."""


@dataclass(eq=False)
class Source:
    """The tensors in the files that make one weight, or a few that are split from them."""

    name: str
    converter: WeightConverter | None
    keys: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By the converter's pattern, in the order of the experts."""
    key_of: dict[str, str] = field(default_factory=dict)
    """The same keys, by the names that the reversed converter gives."""


class SavedLayout:
    """Maps the files' `outlines` to the weights `names` of `model`, as transformers' loader would.

    Without a model, names are the files' keys.
    """

    def __init__(self, outlines: Mapping[str, Tensor], model: PreTrainedModel | None, names: Collection[str]) -> None:
        self.outlines, self._model = outlines, model
        self.left_over: dict[str, str] = {}
        """The keys that make no weight, with the names that they would have."""
        transforms = [] if model is None else get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix, known = getattr(model, "base_model_prefix", None), dict.fromkeys(names, True)
        sources: dict[str, Source] = {}
        for key in sorted(outlines, key=dot_natural_key):
            converted, pattern = apply_converters(renamed := apply_renamings(key, renamings), converters)
            name, _ = rename_source_key(converted, [], [], prefix, known)
            if name not in known and key in known:
                name, pattern = key, None
            if name not in known:
                self.left_over[key] = name
                continue
            source = sources.setdefault(name, Source(name, None if pattern is None else by_pattern[pattern]))
            source.keys[pattern].append(key)
            has_gained = len(name) > len(converted)  # The base model's prefix.
            source.key_of[
                name.removesuffix(converted) + renamed if has_gained else renamed[len(converted) - len(name) :]
            ] = key
        self.sources = list(sources.values())

    @cached_property
    def weights(self) -> dict[str, tuple[Source, Tensor]]:
        """Each weight's source and outline."""
        made = ((source, self.to_model(source, self.outlines.__getitem__)) for source in self.sources)
        return {name: (source, outline) for source, outlines in made for name, outline in outlines.items()}

    def to_model(
        self, source: Source, read: Callable[[str], Tensor], experts: slice = slice(None)
    ) -> dict[str, Tensor]:
        if source.converter is None:
            return {source.name: read(source.keys[None][0])}
        converter: Any = copy.deepcopy(source.converter)
        for pattern, keys in source.keys.items():
            for key in keys[experts]:
                converter.add_tensor(source.name, key, pattern, read(key))
        return self._convert(converter, source.name)

    def to_files(self, source: Source, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undoes `to_model`. Where transformers cannot, the weights keep the model's names, which it loads too."""
        if source.converter is None:
            return {source.keys[None][0]: weights[source.name]}
        converter: Any = source.converter.reverse_transform()
        renamed = {name: converter.rename_source_key(name) for name in sorted(weights, key=dot_natural_key)}
        first = next(iter(renamed.values()))[0]
        for name, (_, pattern) in renamed.items():
            converter.add_tensor(first, name, pattern, weights[name])
        tensors = self._convert(converter, first)
        if tensors.keys() != source.key_of.keys():
            return dict(weights)
        return {source.key_of[name]: self._as_saved(source.key_of[name], tensor) for name, tensor in tensors.items()}

    def _as_saved(self, key: str, tensor: Tensor) -> Tensor:
        """transformers transposes some weights only if their shape asks for it, and so never transposes them back."""
        shape = self.outlines[key].shape
        return tensor.mT if tensor.ndim == 3 and tensor.shape != shape and tensor.mT.shape == shape else tensor

    def _convert(self, converter: Any, name: str) -> dict[str, Tensor]:
        converted = converter.convert(name, model=self._model, config=getattr(self._model, "config", None))
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def keys_of(self, weights: Collection[str]) -> set[str]:
        """Those that make these weights."""
        return {key for source in self.sources if source.name in weights for key in source.key_of.values()}

    def converted_whole(self) -> set[str]:
        """The weights that a converter makes from tensors which each hold all experts."""
        converted = (source for source in self.sources if source.converter)
        return {source.name for source in converted if all(len(keys) == 1 for keys in source.keys.values())}

    @cached_property
    def float32_keys(self) -> set[str]:
        """Those that a 16-bit model keeps in float32."""
        sizes: Counter[bool] = Counter()
        for outline in self.outlines.values():
            sizes[outline.dtype == torch.float32] += outline.numel()
        return {key for key, one in self.outlines.items() if one.dtype == torch.float32 and sizes[True] < sizes[False]}

    def float32_weights(self) -> set[str]:
        """The weights that those keys make."""
        kept = (source for source in self.sources if self.float32_keys.issuperset(source.key_of.values()))
        return {name for source in kept for name in self.to_model(source, self.outlines.__getitem__)}

    def strays(self, config: PreTrainedConfig) -> set[str]:
        """The keys left over that are neither a tower's, nor a prediction layer's, nor known to the model's class."""
        keys = self._unexpected()
        if keys and is_multimodal(config):
            whole = saved_model(config)
            keys = SavedLayout({key: self.outlines[key] for key in keys}, whole, whole.state_dict())._unexpected()
        text = config.get_text_config()
        count = max(getattr(text, name, None) or 0 for name in PREDICTION_LAYERS)
        numbers = [rf"layers\.{text.num_hidden_layers + number}" for number in range(count)]
        return {key for key in keys if not re.search(rf"\b({'|'.join(['mtp', *numbers])})\.", key)}

    def _unexpected(self) -> set[str]:
        unexpected = unexpected_among(self._model, {*self.left_over, *self.left_over.values()})
        return {key for key, name in self.left_over.items() if key in unexpected and name in unexpected}


def before_renaming(model: PreTrainedModel) -> Callable[[str], str]:
    """Gives, for a name in `model`, a key that the renamings of transformers' loader turn into that name.

    Most leave the model's own names alone. A few add a part once more, and need the name without it.
    """
    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]

    def key_for(name: str) -> str:
        parts = name.split(".")
        shorter = (".".join(parts[:place] + parts[place + 1 :]) for place in range(len(parts)))
        return next((key for key in (name, *shorter) if apply_renamings(key, renamings) == name), name)

    return key_for
