"""Builds a transformers model of which each rank holds, and reads, only its own part."""

import contextlib
import copy
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig, _get_resolved_checkpoint_files

from spola.parallel.cuts import apply_cut, plan_cuts, replace_parameters
from spola.parallel.experts import distribute_experts
from spola.parallel.hub import resolve
from spola.parallel.initialise import initialise
from spola.parallel.mesh import Mesh, like, local
from spola.parallel.pretrained import read_generation_config
from spola.parallel.tensor_plan import TensorPlan, tensor_styles
from spola.parallel.vocabulary import grow, growing_parameters, with_vocabulary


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
    options = LoadStateDictConfig(
        name,
        device_map={"": mesh.device},
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        weight_mapping=get_model_conversion_mapping(model),  # type: ignore[arg-type]
    )
    with _no_reading_ahead(), _cutting_on_arrival(model, cut):
        report, _ = model._load_pretrained_model(model, None, weight_files(name), options)
    for key, parameter in list(model.named_parameters()):
        # A rank without experts has nothing to stack, which the loader calls a fault.
        if parameter.is_meta and local(parameter).numel() == 0:
            owner, _, leaf = key.rpartition(".")
            part = torch.empty_like(local(parameter), device=mesh.device)
            model.get_submodule(owner).register_parameter(leaf, nn.Parameter(like(parameter, part)))
            model.get_parameter(key)._is_hf_initialized = True  # type: ignore[attr-defined]
            report.missing_keys.discard(key)
            report.conversion_errors.pop(key, None)
    model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    model._adjust_missing_and_unexpected_keys(report)
    faults = {
        "have another shape": {key for key, _, _ in report.mismatched_keys},
        "are missing or incomplete": report.missing_keys,
        "have no place in the model": report.unexpected_keys,
    }
    for fault, keys in faults.items():
        if keys:
            listed = ", ".join(sorted(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
            raise ValueError(f"The weights of {name} do not fit its config.json. These tensors {fault}: {listed}.")
    model._finalize_model_loading(model, options, report)
    return model


def weight_files(name: str) -> list[str]:
    """Local paths of a model's safetensors files, fetched from the Hub if need be."""
    repository, revision = resolve(name)
    files, _ = _get_resolved_checkpoint_files(
        repository, None, None, True, None, False, download_kwargs={"revision": revision}
    )
    return files or []


def weights_fingerprint(name: str) -> str:
    """Tells one set of weights from another by the start of every tensor, without reading them whole."""
    starts = {}
    for path in weight_files(name):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118  (it is no mapping)
                    starts[key] = file.get_tensor(key).flatten()[:256].view(torch.uint8).numpy().tobytes()
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}). Fetch or save the model again.") from error
    return hashlib.sha256(b"".join(starts[key] for key in sorted(starts))).hexdigest()[:16]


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
def _no_reading_ahead() -> Iterator[None]:
    """The loader's threads would hold every expert twice: apart, and fused. A value that the user has set stands."""
    with contextlib.ExitStack() as stack:
        if (switch := "HF_DEACTIVATE_ASYNC_LOAD") not in os.environ:
            os.environ[switch] = "1"
            stack.callback(os.environ.pop, switch)
        yield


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
