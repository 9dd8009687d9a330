"""Reads what lies beside a model's weights, in a folder or on the Hub. No code from there is run."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from spola.models.pretrained.hub import find_file, resolve, weight_files

LARGEST_BYTE_VOCABULARY = 512
"""A model this small that has no tokenizer is taken to read bytes."""

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def read_config(name: str, label: str) -> PreTrainedConfig:
    """The config of a causal language model. Messages call `name` by `label`."""
    if not Path(name, "config.json").is_file() and (Path(name).exists() or name.startswith(("/", "."))):
        raise ValueError(f"{label} is {name}, but that is no folder with a config.json. Give one, or a Hub id.")
    repository, revision = resolve(name)
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(repository, revision=revision, trust_remote_code=False)
    except Exception as error:  # transformers and the Hub's client raise many kinds, for a wrong name or a wrong field.
        hidden = isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError)
        cause = f" {error.__context__}. transformers takes only JSON in UTF-8, with no byte-order mark." * hidden
        raise ValueError(f"{label} {name} cannot be read: {error}{cause}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{label} {name} is a {config.model_type}, but Spola needs a causal language model.")
    return config


def read_tokenizer(name: str) -> PreTrainedTokenizerBase | None:
    """None if there is none. transformers would build an empty one without a word."""
    if not any(find_file(name, file) for file in _TOKENIZER_FILES):
        return None
    repository, revision = resolve(name)
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            repository, revision=revision, trust_remote_code=False
        )
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ValueError(f"The tokenizer of {name} cannot be read: {error}") from error
    return tokenizer


def read_generation_config(name: str) -> GenerationConfig | None:
    """None if there is none. transformers would say the same of one that it cannot read, and lose its end tokens."""
    fields = read_fields(name, "generation_config.json")
    try:
        return None if fields is None else GenerationConfig.from_dict(fields)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The generation_config.json of {name} has a wrong value: {error}") from error


def read_fields(name: str, file: str) -> dict[str, Any] | None:
    """A JSON file as any editor saves it, or None if there is none."""
    path = find_file(name, file)
    if path is None:
        return None
    try:
        fields = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"The {file} of {name} is not JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ValueError(f"The {file} of {name} holds {fields!r:.40}, but it must be one JSON object.")
    return fields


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
