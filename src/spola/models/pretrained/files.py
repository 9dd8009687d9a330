"""Reads what lies beside a model's weights, in a folder or on the Hub. No code from there is run."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)

from spola.models.pretrained.hub import find_file, resolve, weight_files
from spola.models.pretrained.language_model import has_language_model

LARGEST_BYTE_VOCABULARY = 512
"""A model this small that has no tokenizer is taken to read bytes."""

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[eos]", "<|im_end|>")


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
    if not has_language_model(config):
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


def read_tokenizer_file(path: str, original: PreTrainedTokenizerBase | None = None) -> PreTrainedTokenizerBase:
    """The tokenizer in a file. `original` is the model's own, whose roles and chat template carry over if they fit.

    Failing that, the start and end tokens are those that the file puts around a text, or the end token is the first of
    `_END_TOKENS` among its added tokens. There may be none.
    """
    try:
        backend = Tokenizer.from_str(Path(path).read_text(encoding="utf-8-sig"))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ValueError(f"{path} cannot be read as a tokenizer.json: {error}. Give one, or a folder.") from error
    backend.no_padding()
    backend.no_truncation()
    tokenizer = TokenizersBackend(tokenizer_object=backend, **_own_roles(backend))
    if original is not None and backend.token_to_id(original.eos_token or "") is not None:
        for role in ("bos_token", "eos_token", "pad_token", "unk_token"):
            if backend.token_to_id(token := getattr(original, role) or "") is not None:
                setattr(tokenizer, role, token)
        if original.get_added_vocab().keys() <= backend.get_vocab().keys():
            tokenizer.chat_template = original.chat_template
    return tokenizer


def _own_roles(backend: Tokenizer) -> dict[str, str]:
    added = {token.content.lower(): token.content for token in backend.get_added_tokens_decoder().values()}
    roles = {}
    if ends := [added[name] for name in _END_TOKENS if name in added]:
        roles["eos_token"] = ends[0]
    probe = backend.encode("a")
    if 0 in probe.special_tokens_mask:
        for role, place in (("bos_token", 0), ("eos_token", -1)):
            if probe.special_tokens_mask[place]:
                roles[role] = probe.tokens[place]
    return roles
