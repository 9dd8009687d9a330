"""Reads single weights from a saved model's files, under the names and in the shapes that the model has them."""

import contextlib
from collections.abc import Collection, Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from spola.models.pretrained.saved_layout import SavedLayout
from spola.models.pretrained.vocabulary import grow


class SavedTensors:
    """The tensors in safetensors files, by their keys."""

    def __init__(self, files: Sequence[str]) -> None:
        self.homes: dict[str, str] = {}
        self.outlines: dict[str, Tensor] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118  (it is no mapping)
                        self.homes[key], self.outlines[key] = path, file.get_tensor(key).to("meta")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error}). Fetch or save the model again.") from error

    def read(self, key: str) -> Tensor:
        with safe_open(self.homes[key], "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


class SavedWeights:
    """The weights `names` of `model`, renamed and fused as transformers' loader would."""

    def __init__(self, tensors: SavedTensors, model: PreTrainedModel | None, names: Collection[str]) -> None:
        self._homes, self._layout = tensors.homes, SavedLayout(tensors.outlines, model, names)
        self._weights = {name: (source, name, outline) for name, (source, outline) in self._layout.weights.items()}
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
            weight = self._layout.to_model(source, lambda key: files[self._homes[key]].get_tensor(key), experts)[name]
        if outline.shape != tuple(shape):
            weight = grow(weight, shape[0], zeros=True)
        return weight[slices]
