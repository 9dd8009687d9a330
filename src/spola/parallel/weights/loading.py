"""Builds a transformers model of which each rank holds, and reads, only its own part."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from spola.compat.transformers_loader import load_weights
from spola.models.pretrained.files import read_generation_config
from spola.models.pretrained.hub import weight_files
from spola.models.pretrained.vocabulary import grow, growing_parameters, with_vocabulary
from spola.parallel.experts import distribute_experts
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import apply_cut, plan_cuts, replace_parameters
from spola.parallel.plan.tensor_plan import TensorPlan, tensor_styles
from spola.parallel.weights.initialise import initialise


def new_model(
    config: PreTrainedConfig, mesh: Mesh, *, seed: int, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """A causal language model with weights drawn from `seed`, the same on any mesh. Collective."""
    model, cut = _skeleton(config, mesh, dtype, None)
    initialise(model, seed, mesh.device, cut)
    return model


def load_model(
    name: str,
    config: PreTrainedConfig,
    mesh: Mesh,
    *,
    dtype: torch.dtype = torch.float32,
    tensor_plan: TensorPlan | None = None,
    vocabulary: int = 0,
    zero_rows: bool = False,
) -> PreTrainedModel:
    """The causal language model in a folder or on the Hub. Collective.

    transformers' own loader renames and fuses the files' tensors, and reads only a DTensor's local part. A key that is
    missing, left over or of another shape is an error. On a mesh with sharding or tensor parallelism the model runs
    only after `parallelize`.

    A `vocabulary` above the config's adds rows to the embeddings and the head. They are the mean of the saved rows, or
    zeros with `zero_rows`, for a caller that keeps the values elsewhere.
    """
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantised, but Spola needs plain weights. Use its bfloat16 or float32 release.")
    model, cut = _skeleton(with_vocabulary(config, vocabulary), mesh, dtype, tensor_plan)
    if vocabulary > config.get_text_config().vocab_size:
        cut = _growing_first(model, meta_model(config, dtype), cut, zero_rows)
    model.generation_config = read_generation_config(name) or model.generation_config
    with _cutting_on_arrival(model, cut):
        load_weights(model, name, weight_files(name), mesh.device, dtype)
    return model


def meta_model(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The whole model, without values."""
    with torch.device("meta"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
    return model


def _skeleton(
    config: PreTrainedConfig, mesh: Mesh, dtype: torch.dtype, tensor_plan: TensorPlan | None
) -> tuple[PreTrainedModel, Callable[[str, Tensor], Tensor]]:
    """The model on the meta device with its experts spread, and what makes this rank's part of a parameter."""
    model = meta_model(config, dtype)
    cuts = plan_cuts(model, mesh.degrees, tensor_styles(model, mesh.degrees, tensor_plan))
    distribute_experts(model, mesh)
    return model, lambda name, parameter: apply_cut(parameter, cuts[name], mesh)


def _growing_first(
    model: PreTrainedModel, saved: PreTrainedModel, cut: Callable[[str, Tensor], Tensor], zero_rows: bool
) -> Callable[[str, Tensor], Tensor]:
    """Has the loader expect the shapes of `saved`. The result adds the new rows to a whole tensor, and then cuts it."""
    names, size = growing_parameters(saved, model), model.config.get_text_config().vocab_size
    replace_parameters(model, lambda name, parameter: saved.get_parameter(name) if name in names else parameter)

    def grow_and_cut(name: str, parameter: Tensor) -> Tensor:
        if name in names and len(parameter) < size:
            grown = nn.Parameter(grow(parameter.detach(), size, zeros=zero_rows and parameter.ndim == 2))
            vars(grown).update(vars(parameter))
            parameter = grown
        return cut(name, parameter)

    return grow_and_cut


@contextlib.contextmanager
def _cutting_on_arrival(model: nn.Module, cut: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Cuts each parameter as the loader sets it.

    The loader could slice by itself, but it does so before it fuses gate and up, which would shuffle their rows.
    """
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}

    def arrive(module: nn.Module, leaf: str, parameter: Tensor) -> Any:
        return cut(paths[module] + leaf, parameter) if module in paths else None

    with register_module_parameter_registration_hook(arrive):
        yield
