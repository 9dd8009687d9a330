"""The files that a checkpoint keeps for its export: config, tokenizer, and what else lay beside the first weights."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from spola.checkpoint.origin import ORIGIN, Origin
from spola.checkpoint.state_names import unwrap

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CONFIG = "config.json"

_TOKENIZER_CONFIG, _PROCESSORS_TEMPLATE = "tokenizer_config.json", "chat_template.json"
_OF_TOKENIZERS = (_TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_OF_VOCABULARIES = ("tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json", "merges.txt")
_OF_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")


def model_files(
    model: nn.Module, tokenizer: "PreTrainedTokenizerBase | None", origin: Origin | None = None, name: str = ""
) -> dict[str, bytes]:
    """What transformers keeps beside a model's weights. With an `origin`, also the files of `name`, where that lies."""
    files = {}
    module: Any = unwrap(model)
    module = module.get_base_model() if hasattr(module, "get_base_model") else module  # Inside a PeftModel.
    kinds = [kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers")]
    if kinds and hasattr(module, "save_pretrained"):
        config = json.loads(module.config.to_json_string()) | {"architectures": [kinds[0].__name__]}
        config.pop("distributed_config", None)
        files[CONFIG] = json.dumps(config, indent=2).encode()
        if generation := getattr(module, "generation_config", None):
            files["generation_config.json"] = generation.to_json_string().encode()
    if origin is None or CONFIG not in files:
        return files | _saved(tokenizer)
    files |= _tokenizer_files(tokenizer, name) | _read(name, (*_OF_PROCESSORS, *_LICENCES))
    configs = [data for file, data in files.items() if file.endswith("_config.json")]
    return files | _named_code(name, [json.dumps(origin.config).encode(), *configs]) | {ORIGIN: origin.to_json()}


def _read(name: str, files: Iterable[str]) -> dict[str, bytes]:
    from spola.models.pretrained.hub import find_file

    return {file: Path(path).read_bytes() for file in files if (path := find_file(name, file))}


def _saved(tokenizer: "PreTrainedTokenizerBase | None") -> dict[str, bytes]:
    if tokenizer is None:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _tokenizer_files(tokenizer: "PreTrainedTokenizerBase | None", name: str) -> dict[str, bytes]:
    """If it is the tokenizer of `name`, those very files: transformers 4 cannot read what 5 writes."""
    from spola.models.pretrained.files import read_tokenizer

    ours = _saved(tokenizer)
    try:
        theirs = _saved(read_tokenizer(name) if ours else None)
    except ValueError:  # Which is why the run has another.
        return ours
    changed = {file for file in ours.keys() | theirs.keys() if ours.get(file) != theirs.get(file)}
    if not ours or not all(file.endswith(".jinja") for file in changed):
        has_template = any(file.endswith(".jinja") for file in ours)
        return ours if has_template else ours | _read(name, [_PROCESSORS_TEMPLATE])
    files = ours | _read(name, (*_OF_TOKENIZERS, *_OF_VOCABULARIES, _PROCESSORS_TEMPLATE))
    if changed:  # Some tools would take these in place of the new chat_template.jinja.
        files.pop(_PROCESSORS_TEMPLATE, None)
        fields = json.loads(files[_TOKENIZER_CONFIG])
        fields.pop("chat_template", None)
        files[_TOKENIZER_CONFIG] = json.dumps(fields, indent=2).encode()
    return files


def _named_code(name: str, configs: Iterable[bytes]) -> dict[str, bytes]:
    """The Python files that the configs' `auto_map` names for other tools, and those they import. None is run."""
    maps = ""
    for data in configs:
        with contextlib.suppress(ValueError, AttributeError):  # Training does not read it, and it is copied as it is.
            maps += str(json.loads(data).get("auto_map"))
    files: dict[str, bytes] = {}
    modules = re.findall(r"'(\w+)\.\w+'", maps)
    while found := _read(name, sorted({f"{module}.py" for module in modules} - files.keys())):
        files |= found
        modules = re.findall(r"^\s*from \.(\w+) import", b"\n".join(found.values()).decode("latin-1"), re.MULTILINE)
    return files
