"""Finds out what `--model` names, and turns the prompt into its tokens, before any weight is read."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from spola.arguments import template_arguments
from spola.data import byte_tokenizer
from spola.data.chat import ChatTemplate
from spola.generate.settings import Settings
from spola.models.pretrained.files import LARGEST_BYTE_VOCABULARY, read_config, read_fields, read_tokenizer
from spola.models.pretrained.hub import find_file, pin
from spola.models.quantised.formats import format_of
from spola.terminal import say


@dataclass(frozen=True)
class ModelFiles:
    weights: str
    """The folder or Hub id of the whole model."""
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    adapter: str | None = None
    """That of a PEFT adapter to apply."""
    vocabulary: int = 0
    """What the model must grow to, for the tokens that the adapter adds."""


def find_source(name: str, *, is_quantised: bool = False) -> ModelFiles:
    name = _model_of_run(Path(name).expanduser(), is_quantised) or name
    adapter = name if _is_adapter(name) else None
    weights, vocabulary = _base_of(adapter) if adapter else (name, 0)
    config = read_config(weights, f"The base model of {adapter}" if adapter else "--model")
    format_of(config.to_dict(), weights)
    tokenizer = read_tokenizer(name) or (read_tokenizer(weights) if adapter else None)
    if tokenizer is None and config.get_text_config().vocab_size > LARGEST_BYTE_VOCABULARY:
        raise ValueError(f"{name} has no tokenizer. Save the model's own beside its weights.")
    return ModelFiles(weights, config, tokenizer or byte_tokenizer(), adapter, vocabulary)


def prompt_tokens(source: ModelFiles, settings: Settings) -> list[int]:
    tokenizer, config = source.tokenizer, source.config.get_text_config()
    text = _as_chat(tokenizer, settings) if settings.chat else settings.prompt
    tokens: list[int] = tokenizer(text, add_special_tokens=not settings.chat, verbose=False).input_ids
    if not tokens:
        if tokenizer.bos_token_id is None:
            raise ValueError("--prompt is empty, and this model has no token that begins a text. Give some text.")
        tokens = [tokenizer.bos_token_id]
    if max(tokens) >= max(config.vocab_size, source.vocabulary):
        raise ValueError(
            f"The prompt has the token id {max(tokens)}, but the model's vocabulary holds {config.vocab_size}. "
            f"Save the model's own tokenizer in {settings.model}."
        )
    limit = getattr(config, "max_position_embeddings", None)
    if limit and len(tokens) >= limit:
        raise ValueError(f"--prompt has {len(tokens)} tokens, but the model has only {limit} positions. Shorten it.")
    return tokens


def _model_of_run(folder: Path, is_quantised: bool) -> str | None:
    """The model that a training run left in its --out. Any other folder stands for itself.

    Over quantised weights that is its adapter, since the merged model has neither those weights nor their size.
    """
    if any((folder / file).is_file() for file in ("config.json", "adapter_config.json")):
        return str(folder)
    if (folder / "adapter/adapter_config.json").is_file() and (is_quantised or _has_quantised_base(folder / "adapter")):
        return str(folder / "adapter")
    for result in ("model/config.json", "adapter/adapter_config.json"):
        if (folder / result).is_file():
            return str((folder / result).parent)
    if (folder / "checkpoints").is_dir() or (folder / "manifest.json").is_file():
        raise ValueError(
            f"--model is {folder}, which holds checkpoints but no finished model. Make one with `spola export`."
        )
    return None


def _has_quantised_base(adapter: Path) -> bool:
    try:
        fields = read_fields(str(adapter), "adapter_config.json") or {}
        base = pin(str(fields.get("base_model_name_or_path")), fields.get("revision"))
        return format_of(read_fields(base, "config.json") or {}, base) is not None
    except (OSError, ValueError):  # The merged model needs neither.
        return False


def _is_adapter(name: str) -> bool:
    try:
        return find_file(name, "adapter_config.json") is not None
    except (OSError, ValueError):  # No such repository, which the caller's own error says.
        return False


def _base_of(adapter: str) -> tuple[str, int]:
    """An adapter's model, and the vocabulary that its added tokens need."""
    from spola.models.lora.peft_files import read_adapter  # PEFT is slow to import.

    config = read_adapter(adapter)
    trained = getattr(config, "trainable_token_indices", None) or []
    lists = trained.values() if isinstance(trained, dict) else [trained]
    vocabulary = max((int(token) + 1 for tokens in lists for token in tokens), default=0)
    # As in transformers, a whole model in the adapter's own folder comes before the one that it names.
    if Path(adapter, "config.json").is_file() and any(Path(adapter).glob("model*.safetensors")):
        return adapter, vocabulary
    if not config.base_model_name_or_path:
        raise ValueError(f"{adapter} names no model. Set base_model_name_or_path in its adapter_config.json.")
    return pin(str(config.base_model_name_or_path), config.revision), vocabulary


def _as_chat(tokenizer: PreTrainedTokenizerBase, settings: Settings) -> str:
    if not tokenizer.chat_template:
        raise ValueError(f"--chat needs a chat template, but {settings.model} has none. Leave --chat out.")
    roles = {"system": settings.system, "user": settings.prompt}
    messages = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
    template = ChatTemplate(tokenizer, template_arguments(settings.template_args), datetime.now())
    text = template.prompt("--chat", messages)
    for warning in template.warnings:
        say(warning)
    return text
