"""Draws a new model's weights, so that they depend on the seed, the parameter's name and the expert's id alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from spola.compat.transformers_models import apply_initialisation_rules, mark_initialised
from spola.models.expert_layer import expert_layer
from spola.models.pretrained.language_model import meta_model
from spola.models.seeds import derive_seed
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut
from spola.parallel.weights.cutting import apply_cut


@dataclass(frozen=True)
class Drawn:
    """A causal language model whose values are drawn by its own rules, on the CPU, a parameter at a time."""

    config: PreTrainedConfig
    seed: int

    def outline(self) -> PreTrainedModel:
        return meta_model(self.config, towers=True)  # Or the export would not be a whole model.

    def fill(self, model: Any, cuts: Mapping[str, Cut], mesh: Mesh) -> None:
        tensors, values = dict(chain(model.named_parameters(), model.named_buffers())), {}
        for tensor in tensors.values():
            mark_initialised(tensor)  # That is quicker than drawing on meta.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for name, tensor in tensors.items():
                if name in cuts and cuts[name].is_absent:
                    values[tensor] = apply_cut(tensor, cuts[name], mesh)
                    continue
                if name in cuts and (layer := expert_layer(model.get_submodule(name.rpartition(".")[0]))):
                    value = torch.empty(len(layer.held), *tensor.shape[1:], dtype=tensor.dtype, device="cpu")
                    for place, expert in enumerate(layer.held):
                        _draw(model, name, value[place : place + 1], derive_seed(self.seed, name, expert))
                    value = layer.spread(value.to(mesh.device))
                else:
                    _draw(model, name, value := torch.empty_like(tensor, device="cpu"), derive_seed(self.seed, name))
                    value = value.to(mesh.device)
                if isinstance(tensor, nn.Parameter):
                    value = apply_cut(nn.Parameter(value, tensor.requires_grad), cuts[name], mesh)
                values[tensor] = value
        for module in model.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                setattr(module, name, values[tensor])  # By identity, which keeps tied weights tied.


def _draw(model: PreTrainedModel, name: str, target: Tensor, seed: int) -> None:
    """Runs the rules of every module above `name`, with `target` as the only tensor that is not on the meta device."""
    *path, leaf = name.split(".")
    modules = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
    owner, placeholder = modules[0], getattr(modules[0], leaf)
    target.fill_(torch.nan if target.is_floating_point() else 0)
    setattr(owner, leaf, nn.Parameter(target, False) if isinstance(placeholder, nn.Parameter) else target)
    torch.default_generator.manual_seed(seed)
    for depth, module in enumerate(modules):
        apply_initialisation_rules(next(m for m in modules[depth:] if isinstance(m, PreTrainedModel)), module)
    setattr(owner, leaf, placeholder)
    if target.isnan().any():
        raise ValueError(f"{type(model).__name__} has no rule that initialises {name}. Start from saved weights.")
