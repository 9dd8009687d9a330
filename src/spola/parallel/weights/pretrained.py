"""A saved transformers model, of which each rank reads only its stage and experts, and keeps only its own part."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig, PreTrainedModel

from spola.compat.transformers_loader import load_weights
from spola.kernels.quantised.rounding import Scheme
from spola.kernels.quantised.tensor import is_quantised, widened
from spola.models.expert_layer import expert_layer
from spola.models.pretrained.files import read_generation_config
from spola.models.pretrained.hub import weight_files
from spola.models.pretrained.language_model import meta_model
from spola.models.pretrained.saved_layout import SavedLayout
from spola.models.pretrained.saved_weights import SavedTensors
from spola.models.pretrained.vocabulary import grow, growing_parameters, with_vocabulary
from spola.models.quantised.cache import QuantisedCache
from spola.models.quantised.formats import format_of, unlabelled
from spola.models.quantised.loading import QuantisedWeights
from spola.models.quantised.targets import packed_outlines
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut
from spola.parallel.weights.cutting import apply_cut, renewed, replace_parameters
from spola.terminal import say


@dataclass(frozen=True)
class Pretrained:
    """The language model in a folder or on the Hub."""

    name: str
    config: PreTrainedConfig
    dtype: torch.dtype = torch.float32
    vocabulary: int = 0
    """Above the config's, it adds rows to the embeddings and the head, which are the mean of the saved rows."""
    zero_rows: bool = False
    """Makes them zeros instead, for a caller that keeps the values elsewhere."""
    keeps_float32: bool = False
    """Holds in float32 what the files of a 16-bit model do. Such a mix needs autocast."""
    keeps_packed: bool = False
    """Leaves quantised weights as the files have them, which then cannot train. Otherwise they are widened."""
    quantize: Scheme | None = None
    """Rounds the plain experts and linear layers so."""

    def outline(self) -> PreTrainedModel:
        """Raises ValueError for a quantised format that cannot be read."""
        format_of(self.config.to_dict(), self.name)
        return meta_model(unlabelled(with_vocabulary(self.config, self.vocabulary)), self.dtype)

    def packed_outline(self) -> PreTrainedModel:
        """With the weights that will be quantised as such, as far as the config tells."""
        model, saved = self.outline(), format_of(self.config.to_dict(), self.name) if self.keeps_packed else None
        packed = packed_outlines(model, saved, self.quantize)
        replace_parameters(model, lambda _, p: nn.Parameter(packed[p], False) if p in packed else p)
        return model

    def fill(self, model: Any, cuts: Mapping[str, Cut], mesh: Mesh) -> None:
        files = weight_files(self.name)
        saved = SavedTensors(files)
        layout = SavedLayout(saved.outlines, model, tensors := model.state_dict(keep_vars=True))
        for name in layout.float32_weights() if self.keeps_float32 else ():
            tensors[name].data = tensors[name].float()
        del tensors
        # A converter of fused experts may look at the whole weight's shape, so those are cut when they arrive.
        sliced = {name for name, cut in cuts.items() if cut.expert} - layout.converted_whole()
        replace_parameters(model, lambda name, p: apply_cut(p, cuts[name].gathered, mesh) if name in sliced else p)
        absent = {name for name, cut in cuts.items() if cut.is_absent}
        growing: set[str] = set()
        if self.vocabulary > self.config.get_text_config().vocab_size:  # The loader must expect the saved shapes.
            growing = growing_parameters(small := meta_model(self.config, self.dtype), model) - absent
            replace_parameters(model, lambda name, p: small.get_parameter(name) if name in growing else p)
        model.generation_config = read_generation_config(self.name) or model.generation_config
        paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}

        def on_arrival(module: nn.Module, leaf: str, parameter: Tensor) -> Any:
            """The loader could slice by itself, but before it fuses gate and up, which would shuffle their rows."""
            if module not in paths:
                return None
            if (name := paths[module] + leaf) in growing and len(parameter) < self.vocabulary:
                zeros = self.zero_rows and parameter.ndim == 2
                parameter = renewed(parameter, grow(parameter.detach(), self.vocabulary, zeros=zeros))
            return apply_cut(parameter, cuts[name], mesh)

        source: list[str] | dict[str, Tensor] = files
        filled, skipped = absent & dict(model.named_parameters()).keys(), layout.keys_of(absent)
        cache = self.quantize and QuantisedCache(files, self.quantize, partial(self._announce, mesh))
        if saved.packings or cache:
            weights = QuantisedWeights(self.name, saved, model, cache, growing)
            skipped |= weights.taken
            for name in (name for name in weights.shapes if name not in absent):
                filled.add(name)
                path, _, leaf = name.rpartition(".")
                weight = self._read(weights, name, module := model.get_submodule(path), mesh)
                # Sharding leaves a quantised weight whole.
                own = (
                    apply_cut(weight, cuts[name].gathered, mesh)
                    if is_quantised(weight)
                    else on_arrival(module, leaf, weight)
                )
                module.register_parameter(leaf, own)
        if skipped:
            with saved.reading() as read:
                source = {key: read(key) for key in saved.outlines if key not in skipped}
        replace_parameters(model, lambda name, p: apply_cut(p, cuts[name], mesh) if name in absent else p)
        if saved.format and not self.keeps_packed and mesh.is_first_rank:
            say(f"{self.name} is quantised ({saved.format.name}). So that its weights can train, they are widened.")
        with register_module_parameter_registration_hook(on_arrival):
            load_weights(model, self.name, source, mesh.device, self.dtype, layout.strays(self.config), filled)
        if cache:  # Other ranks may have got to every missing piece before this one.
            misses = mesh.sum_world(torch.tensor([float(cache.has_missed)], device=mesh.device))
            if misses.item() and not cache.has_missed:
                self._announce(mesh, cache.folder)

    def _announce(self, mesh: Mesh, folder: Path) -> None:
        if mesh.is_first_rank:
            say(f"Quantising {self.name} to {self.quantize}. The result is kept in {folder}")

    def _read(self, weights: QuantisedWeights, name: str, module: nn.Module, mesh: Mesh) -> Any:
        """A parameter that is whole, or has this rank's experts."""
        layer, dtype = expert_layer(module), module.get_parameter(name.rpartition(".")[2]).dtype
        weight = weights.read(name, None if layer is None else layer.held).to(mesh.device, dtype)
        weight = weight if self.keeps_packed else widened(weight)
        return nn.Parameter(layer.spread(weight) if layer else weight, not is_quantised(weight))
