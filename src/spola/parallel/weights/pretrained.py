"""A saved transformers model, of which each rank reads only its own experts and keeps only its own part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig, PreTrainedModel

from spola.compat.transformers_loader import load_weights
from spola.models.pretrained.files import read_generation_config
from spola.models.pretrained.hub import weight_files
from spola.models.pretrained.language_model import meta_model
from spola.models.pretrained.saved_layout import SavedLayout
from spola.models.pretrained.saved_weights import SavedTensors
from spola.models.pretrained.vocabulary import grow, growing_parameters, with_vocabulary
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut
from spola.parallel.weights.cutting import apply_cut, renewed, replace_parameters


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

    def outline(self) -> PreTrainedModel:
        return meta_model(with_vocabulary(self.config, self.vocabulary), self.dtype)

    def fill(self, model: Any, cuts: Mapping[str, Cut], mesh: Mesh) -> None:
        if getattr(self.config, "quantization_config", None):
            raise ValueError(
                f"{self.name} is quantised, but Spola needs plain weights. Use its bfloat16 or float32 release."
            )
        files = weight_files(self.name)
        layout = SavedLayout(SavedTensors(files).outlines, model, tensors := model.state_dict(keep_vars=True))
        for name in layout.float32_weights() if self.keeps_float32 else ():
            tensors[name].data = tensors[name].float()
        del tensors
        # A converter of fused experts may look at the whole weight's shape, so those are cut when they arrive.
        sliced = {name for name, cut in cuts.items() if cut.expert} - layout.converted_whole()
        replace_parameters(model, lambda name, p: apply_cut(p, cuts[name].gathered, mesh) if name in sliced else p)
        growing: set[str] = set()
        if self.vocabulary > self.config.get_text_config().vocab_size:  # The loader must expect the saved shapes.
            growing = growing_parameters(saved := meta_model(self.config, self.dtype), model)
            replace_parameters(model, lambda name, p: saved.get_parameter(name) if name in growing else p)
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

        with register_module_parameter_registration_hook(on_arrival):
            load_weights(model, self.name, files, mesh.device, self.dtype, layout.strays(self.config))
