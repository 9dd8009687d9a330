"""Drives transformers' own loader by hand, so that it fills a model whose parameters are DTensors already."""

import contextlib
import os
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig, _get_resolved_checkpoint_files
from transformers.utils.hub import cached_file

from spola.compat.dtensor import like, local
from spola.compat.transformers_models import mark_initialised


def find_model_file(repository: str, revision: str | None, file: str) -> str | None:
    return cached_file(repository, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def find_weight_files(repository: str, revision: str | None) -> list[str]:
    options: Any = {"revision": revision}
    return _get_resolved_checkpoint_files(repository, None, None, True, None, False, download_kwargs=options)[0] or []


def unexpected_among(model: Any, keys: set[str]) -> set[str]:
    """Of keys that the model does not load, those that its class does not know to pass over."""
    model._adjust_missing_and_unexpected_keys(report := SimpleNamespace(missing_keys=set(), unexpected_keys=keys))
    return set(report.unexpected_keys)


def load_weights(
    model: Any,
    name: str,
    files: list[str] | dict[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
    strays: set[str],
    filled: Collection[str] = (),
) -> None:
    """Fills a model on the meta device. The loader renames and fuses tensors, and reads only a DTensor's local part.

    A key that is missing or of another shape is an error, and so are the `strays`. Other keys are passed over.
    In place of files it takes their tensors. The weights `filled` have their values already.
    """
    plan, mapping = model._get_dtype_plan(dtype), get_model_conversion_mapping(model)
    options = LoadStateDictConfig(name, device_map={"": device}, dtype=dtype, dtype_plan=plan, weight_mapping=mapping)  # type: ignore[arg-type]
    with contextlib.ExitStack() as stack:
        # The loader's threads would hold every expert twice: apart, and fused. A value that the user has set stands.
        if (switch := "HF_DEACTIVATE_ASYNC_LOAD") not in os.environ:
            os.environ[switch] = "1"
            stack.callback(os.environ.pop, switch)
        sources = (files, None) if isinstance(files, dict) else (None, files)
        report, _ = model._load_pretrained_model(model, *sources, options)
    report.missing_keys.difference_update(filled)
    for key in filled:
        mark_initialised(model.get_parameter(key))
    for key, parameter in list(model.named_parameters()):
        # A rank without experts has nothing to stack, which the loader calls a fault.
        if parameter.is_meta and local(parameter).numel() == 0:
            owner, _, leaf = key.rpartition(".")
            part = torch.empty_like(local(parameter), device=device)
            model.get_submodule(owner).register_parameter(leaf, nn.Parameter(like(parameter, part)))
            mark_initialised(model.get_parameter(key))
            report.missing_keys.discard(key)
            report.conversion_errors.pop(key, None)
    model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    model._adjust_missing_and_unexpected_keys(report)
    report.unexpected_keys = strays
    faults = {
        "have another shape": {key for key, _, _ in report.mismatched_keys},
        "are missing or incomplete": report.missing_keys,
        "have no place in the model": report.unexpected_keys,
    }
    for fault, keys in faults.items():
        if keys:
            listed = ", ".join(sorted(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
            raise ValueError(f"The weights of {name} do not fit its config.json. These tensors {fault}: {listed}.")
    # The rules would run on their loaded weights too, and not all of them take DTensors or quantised ones.
    for module in model.modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in own) and not any(
            tensor.is_meta for tensor in own
        ):
            mark_initialised(module)
    model._finalize_model_loading(model, options, report)
