"""Reads a command's options from values, as a TOML file or a Python call has them, and hints at the right names."""

import dataclasses
import difflib
import json
import numbers
import os
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
# What transformers, TRL, Axolotl, LLaMA-Factory, Megatron, vLLM and llama.cpp call our options.
_ELSEWHERE = {
    "model": "model_name model_name_or_path model_id base_model pretrained_model_name_or_path",
    "data": "dataset datasets dataset_name dataset_path data_path data_files train_file train_data train_dataset",
    "column": "dataset_text_field text_column",
    "out": "output output_dir save_dir save run_name",
    "lr": "learning_rate",
    "global_batch": "batch batch_size train_batch_size global_batch_size total_batch_size bs",
    "micro_batch": "micro_batch_size per_device_train_batch_size per_device_batch_size gradient_accumulation_steps "
    "grad_accum",
    "seq_len": "max_length max_seq_length max_seq_len seq_length sequence_len sequence_length cutoff_len block_size",
    "steps": "max_steps train_iters num_steps iters",
    "epochs": "num_train_epochs num_epochs",
    "save_every": "save_steps save_interval",
    "keep": "save_total_limit",
    "keep_best": "load_best_model_at_end",
    "resume_from": "resume_from_checkpoint resume",
    "eval_every": "eval_steps eval_interval",
    "eval_data": "eval_dataset validation_file val_data",
    "eval_share": "val_size val_set_size test_size validation_split",
    "optimizer": "optim",
    "betas": "adam_beta1 adam_beta2 adam_betas",
    "decay": "lr_scheduler_type lr_scheduler lr_decay_style scheduler schedule",
    "warmup_steps": "warmup_ratio lr_warmup_iters warmup",
    "clip": "max_grad_norm clip_grad gradient_clipping",
    "dtype": "bf16 fp16 torch_dtype precision mixed_precision",
    "lora": "lora_r lora_rank use_peft use_lora",
    "lora_targets": "lora_target_modules lora_target target_modules",
    "quantize": "load_in_4bit load_in_8bit quantization quantization_bit qlora",
    "pack": "packing sample_packing",
    "recompute": "gradient_checkpointing activation_checkpointing",
    "ranks": "nproc nproc_per_node num_processes world_size num_gpus gpus",
    "sharding": "fsdp deepspeed zero",
    "tensor_parallel": "tp tp_size tensor_parallel_size tensor_model_parallel_size",
    "expert_parallel": "ep ep_size expert_parallel_size expert_model_parallel_size",
    "pipeline": "pp pp_size pp_degree pipeline_parallel pipeline_parallel_size pipeline_model_parallel_size",
    "balance_coef": "router_aux_loss_coef moe_aux_loss_coeff",
    "wandb": "report_to wandb_project",
    "max_new_tokens": "max_tokens max_length n_predict",
    "temperature": "temp do_sample",
    "batch": "batch_size max_num_seqs",
    "prompts": "file input input_file prompt_file",
    "system": "system_prompt",
}


def likely_meant(name: str, names: Collection[str]) -> str | None:
    """Which of `names` another tool calls so, or else is spelt nearly so."""
    known = (ours for ours, theirs in _ELSEWHERE.items() if ours in names and name.lower() in theirs.split())
    return next(known, None) or next(iter(difflib.get_close_matches(name.lower(), names, n=1)), None)


def read_options(kind: Any, given: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The values, checked and keyed by the fields of a dataclass. None leaves a field at its default."""
    hints, names, values = get_type_hints(kind), [field.name for field in dataclasses.fields(kind)], {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in names:
            hint = (
                f"Did you mean {meant}?" if (meant := likely_meant(name, names)) else "The command's help lists them."
            )
            raise ValueError(f"{source} sets {key}, but there is no such setting. {hint}")
        if name in values:
            raise ValueError(f"{source} sets {name} twice. Keep one.")
        if name in ("skip_positions", "skip_samples") and value is not None:  # Text for FROM:TO, but a number will do.
            value = [str(item) if type(item) is int else item for item in _listed(value)]
        if name == "template_args" and isinstance(value, dict):
            value = json.dumps(value)
        if value is not None:
            values[name] = _convert(value, hints[name], f"{source} sets {key}")
        if name in ("model", "tokenizer", "adapter") and values.get(name, "").startswith("~/"):  # As a shell would.
            values[name] = str(Path(values[name]).expanduser())
    return values


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _convert(value: Any, kind: Any, where: str) -> Any:
    if get_origin(kind) is types.UnionType or type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is tuple:
        return tuple(_convert(item, get_args(kind)[0], where) for item in _listed(value))
    if get_origin(kind) is Literal:
        if (word := str(value).removeprefix("torch.")) in get_args(kind):
            return word
        raise ValueError(f"{where} to {value!r}, but it must be one of: {', '.join(get_args(kind))}.")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if type(value) is kind or (is_number and (kind is float or (kind is int and value % 1 == 0))):
        return kind(value)
    raise ValueError(f"{where} to {value!r}, but it must be {_KINDS[kind]}.")
