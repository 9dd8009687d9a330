"""Reads the weights of a saved model that transformers' loader cannot: those that are quantised, or are to be."""

from collections.abc import Collection
from functools import cache, partial

from torch import Tensor, nn

from spola.kernels.quantised.tensor import Quantised
from spola.models.pretrained.saved_weights import SavedTensors, SavedWeights
from spola.models.quantised.cache import QuantisedCache
from spola.models.quantised.targets import targets


class QuantisedWeights:
    """`model` is on the meta device. With a `cache`, its plain targets are quantised too, except those `kept`."""

    def __init__(
        self,
        tensors: SavedTensors,
        saved: SavedWeights,
        model: nn.Module,
        cache: QuantisedCache | None,
        kept: Collection[str],
    ) -> None:
        self._saved, self._cache, self._whole = saved, cache, saved.layout.converted_whole()
        chosen, parameters = targets(model) if cache else {}, dict(model.named_parameters(remove_duplicate=False))
        self._to_round: dict[str, bool] = {}
        self.shapes = {}
        """Of those weights, in the files."""
        self.keys: set[str] = set()
        for name, (source, outline) in saved.layout.weights.items():
            keys = {key for own in source.keys.values() for key in own}
            if keys.isdisjoint(tensors.packings):
                # Weights that are split from one tensor go together, and stay with transformers' loader.
                is_alone = source.converter is None or len(source.converter.target_patterns) == 1
                if parameters.get(name) not in chosen or name in kept or not is_alone:
                    continue
                self._to_round[name] = chosen[parameters[name]].is_transposed
            self.shapes[name] = outline.shape
            self.keys |= keys

    def read(self, name: str, experts: range | None) -> Tensor:
        """A weight, or some experts of it. It is plain where a conversion has had to widen it."""
        shape = self.shapes[name]
        if experts is not None and not experts:
            return self.read(name, range(1))[:0]
        if name not in self._to_round or self._cache is None:
            return self._saved.read(name, shape, () if experts is None else (slice(experts.start, experts.stop),))
        is_transposed, whole = self._to_round[name], cache(partial(self._saved.read, name, shape))

        def plain(some: slice) -> Tensor:
            if len(shape) == 2:
                return whole()[None]
            matrices = whole()[some] if name in self._whole else self._saved.read(name, shape, (some,))
            return matrices.mT if is_transposed else matrices

        count, sides = shape[0] if len(shape) == 3 else 1, shape[-2:]
        parts = self._cache.parts(
            name, [count, *(sides[::-1] if is_transposed else sides)], experts or range(count), plain
        )
        weight = Quantised.of(parts if len(shape) == 3 else parts[0], self._saved.dtype(name))
        return weight.mT if is_transposed else weight
