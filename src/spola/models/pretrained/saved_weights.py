"""Reads single weights from a saved model's files, under the names and in the shapes that the model has them."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from spola.models.pretrained.files import read_fields
from spola.models.pretrained.saved_layout import SavedLayout
from spola.models.pretrained.vocabulary import grow
from spola.models.quantised.formats import format_of


class SavedTensors:
    """The tensors in safetensors files, by their keys.

    Where the config.json beside them names a quantised format, the codes and scales of a weight are one `Quantised`
    tensor, under the key that plain files have.
    """

    def __init__(self, files: Sequence[str]) -> None:
        self._homes: dict[str, str] = {}
        self.outlines: dict[str, Tensor] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118  (it is no mapping)
                        self._homes[key], self.outlines[key] = path, file.get_tensor(key).to("meta")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error}). Fetch or save the model again.") from error
        folder = str(Path(files[0]).parent) if files else ""
        self.format = format_of(read_fields(folder, "config.json") or {}, folder) if files else None
        self.packings = self.format.packings(self.outlines) if self.format else {}
        if self.format:
            used = {key for one in self.packings.values() for key in (one.codes, one.scales, one.shape)}
            for key in used | set(filter(self.format.is_for_activations, self.outlines)):
                self.outlines.pop(key or "", None)
            with self.reading() as read:
                for key in self.packings:
                    self.outlines[key] = torch.empty((weight := read(key)).shape, dtype=weight.dtype, device="meta")

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[str], Tensor]]:
        """Gives a function that reads a key. Each file is mapped once, and stays so while one of its tensors lives."""
        with contextlib.ExitStack() as stack:
            opened = cache(lambda path: stack.enter_context(safe_open(path, "pt")))

            def as_saved(key: str) -> Tensor:
                tensor: Tensor = opened(self._homes[key]).get_tensor(key)
                return tensor

            packings, saved = self.packings, self.format
            yield lambda key: saved.weight(packings[key], as_saved) if saved and key in packings else as_saved(key)

    def read(self, key: str) -> Tensor:
        with self.reading() as read:
            return read(key)


class SavedWeights:
    """The weights `names` of `model`, renamed and fused as transformers' loader would."""

    def __init__(self, tensors: SavedTensors, model: PreTrainedModel | None, names: Collection[str]) -> None:
        self._tensors, self.layout = tensors, SavedLayout(tensors.outlines, model, names)
        self._weights = {name: (source, name, outline) for name, (source, outline) in self.layout.weights.items()}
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
        """`weight[slices]`, on the CPU. The files are mapped, and other experts than those asked for are not read.

        It is `Quantised` if it is saved so.
        """
        source, name, outline = self._weights[name]
        experts = slice(None)
        if slices and outline.ndim == 3 and all(len(keys) == len(outline) > 1 for keys in source.keys.values()):
            experts, slices = slices[0], (slice(None), *slices[1:])
        with self._tensors.reading() as read:
            weight = self.layout.to_model(source, read, experts)[name]
        if outline.shape != tuple(shape):
            weight = grow(weight, shape[0], zeros=True)
        return weight[slices]
