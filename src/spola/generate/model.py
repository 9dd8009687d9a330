"""Loads a model for generation."""

import math
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from spola.compat.dtensor import local
from spola.generate.source import ModelFiles
from spola.generate.tensor_parallel import split_linears
from spola.kernels.quantised.rounding import Scheme
from spola.kernels.quantised.tensor import Quantised
from spola.models.expert_layer import expert_layer, expert_layers
from spola.models.pretrained.files import read_generation_config
from spola.models.pretrained.language_model import saved_prefixes
from spola.models.quantised.formats import format_of
from spola.parallel import build
from spola.parallel.mesh import mesh_of
from spola.parallel.recipe import Recipe
from spola.parallel.weights.pretrained import Pretrained

_FOR_WEIGHTS = 0.75  # Of a GPU's memory. The rest is for the cache and a prompt's activations.


def _held_type(source: ModelFiles, dtype: str) -> Any:
    if dtype != "auto":
        return getattr(torch, dtype)
    is_packed = format_of(source.config.to_dict(), source.weights)
    return source.config.dtype or (torch.bfloat16 if is_packed else torch.float32)


def gpus_needed(source: ModelFiles, dtype: str, quantize: Scheme | None, most: int) -> int:
    """The fewest that hold the model, since each further one only adds waits to a decode step."""
    weights = Pretrained(source.weights, source.config, _held_type(source, dtype), keeps_packed=True, quantize=quantize)
    model = weights.packed_outline()
    sizes = {p: p.packed_bytes if isinstance(p, Quantised) else p.nbytes for p in model.parameters()}
    layers = [
        (one.num_experts, sum(map(sizes.__getitem__, one.module.parameters()))) for one in expert_layers(model).values()
    ]
    others = sum(sizes.values()) - sum(size for _, size in layers)  # While it loads, a rank has all of these.
    room = _FOR_WEIGHTS * torch.cuda.get_device_properties(0).total_memory - others

    def on_the_first(ranks: int) -> float:
        return sum(math.ceil(experts / ranks) / experts * size for experts, size in layers)

    return next((ranks for ranks in range(1, most) if on_the_first(ranks) <= room), most)


def load(
    source: ModelFiles, dtype: str = "auto", device: str = "cpu", quantize: Scheme | None = None
) -> PreTrainedModel:
    """This rank's share of the model, for inputs that are the same on all ranks of the default group. Collective."""
    group: Any = dist.group.WORLD
    held = _held_type(source, dtype)
    mesh = mesh_of(Recipe().degrees(group.size()), device)
    weights = Pretrained(source.weights, source.config, held, source.vocabulary, keeps_packed=True, quantize=quantize)
    model: Any = build.load(weights, Recipe(), mesh)
    if source.adapter:
        from spola.models.lora.peft_files import apply_adapter  # PEFT is slow to import.

        apply_adapter(model, source.adapter, saved_prefixes(model, source.config))
        # The adapter may have learnt to stop at other tokens.
        model.generation_config = read_generation_config(source.adapter) or model.generation_config
    model.eval().requires_grad_(False)
    model.config.get_text_config().output_router_logits = False
    for layer in expert_layers(model).values():
        module, layer.tensor_group = layer.module, group
        for name, parameter in list(module.named_parameters(recurse=False)):
            part = local(parameter)
            if layer.is_transposed and part.ndim == 3 and part.is_cpu:  # The core reads an output's weights in a row.
                part = part.mT.contiguous().mT
            module.register_parameter(name, nn.Parameter(part, False))
    split_linears(model, group)
    if device == "cpu":
        _compute_in_float32(model)
    return cast(PreTrainedModel, model)


def _compute_in_float32(model: nn.Module) -> None:
    """The large weights keep their type, since reading them is the cost. That leaves no cast between operations."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())
        elif not expert_layer(module):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                tensor.data = tensor.float() if tensor.is_floating_point() else tensor
