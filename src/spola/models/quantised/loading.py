"""Reads the weights of a saved model that transformers' loader cannot: those that are quantised, or are to be."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from spola.kernels.quantised.tensor import Quantised
from spola.models.pretrained.saved_weights import SavedTensors, SavedWeights
from spola.models.quantised.cache import QuantisedCache
from spola.models.quantised.targets import Target, targets


class QuantisedWeights:
    """Those of the saved model `label`, for `model` on the meta device.

    With a `cache`, its plain targets are quantised too, except those that are `growing`.
    """

    def __init__(
        self, label: str, tensors: SavedTensors, model: Any, cache: QuantisedCache | None, growing: Collection[str]
    ) -> None:
        expected = model.state_dict(keep_vars=True)
        try:
            saved = SavedWeights(tensors, model, expected)
        except RuntimeError as error:  # Such as an expert with a gate but no up projection.
            raise ValueError(f"The weights of {label} are incomplete, or do not fit each other: {error}") from error
        self._saved, self._cache, self._whole = saved, cache, saved.layout.converted_whole()
        self._to_round: dict[str, Target] = {}
        self.taken = set(saved.layout.left_over)
        """The keys that are not for transformers' loader."""
        self.shapes: dict[str, torch.Size] = {}
        chosen = targets(model) if cache else {}
        for name, (source, outline) in saved.layout.weights.items():
            keys = {key for own in source.keys.values() for key in own}
            if keys.isdisjoint(tensors.packings):
                # Weights that are split from one tensor go together, and stay with transformers' loader.
                is_alone = source.converter is None or len(source.converter.target_patterns) == 1
                if expected.get(name) not in chosen or name in growing or not is_alone:
                    continue
                self._to_round[name] = chosen[expected[name]]
            if outline.shape != expected[name].shape:
                raise ValueError(
                    f"The weights of {label} do not fit its config.json: {name} has the shape {list(outline.shape)}, "
                    f"and not {list(expected[name].shape)}."
                )
            self.shapes[name] = outline.shape
            self.taken |= keys

    def read(self, name: str, held: Sequence[int] | None) -> Tensor:
        """A weight, or a run of its experts. It is plain where a conversion has had to widen it."""
        if held is not None and not held:
            return self.read(name, [0])[:0]
        shape, experts = self.shapes[name], None if held is None else range(held[0], held[-1] + 1)
        if name not in self._to_round or self._cache is None:
            return self._saved.read(name, shape, () if experts is None else (slice(experts.start, experts.stop),))
        target, whole = self._to_round[name], cache(partial(self._saved.read, name, shape))
        is_transposed, scheme = target.is_transposed, target.scheme(self._cache.scheme)

        def plain(some: slice) -> Tensor:
            if len(shape) == 2:
                return whole()[None]
            matrices = whole()[some] if name in self._whole else self._saved.read(name, shape, (some,))
            return matrices.mT if is_transposed else matrices

        count, sides = shape[0] if len(shape) == 3 else 1, shape[-2:]
        parts = self._cache.parts(
            name, [count, *(sides[::-1] if is_transposed else sides)], scheme, experts or range(count), plain
        )
        weight = Quantised.of(parts if len(shape) == 3 else parts[0], self._saved.dtype(name))
        return weight.mT if is_transposed else weight
