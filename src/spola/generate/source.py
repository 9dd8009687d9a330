"""Finds out what `--model` names, before any weight is read."""

import sys
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from spola.data import byte_tokenizer
from spola.models.pretrained.files import LARGEST_BYTE_VOCABULARY, read_config, read_tokenizer
from spola.models.pretrained.hub import forget_commits
from spola.models.pretrained.naming import find_model
from spola.models.quantised.formats import format_of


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

    @property
    def positions(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def find_source(name: str, *, is_quantised: bool = False) -> ModelFiles:
    forget_commits()
    (weights, adapter), vocabulary = find_model(name, prefers_adapter=is_quantised), 0
    if adapter:
        from spola.models.lora.peft_files import read_adapter, trained_tokens  # PEFT is slow to import.

        vocabulary = max(trained_tokens(read_adapter(adapter)), default=-1) + 1
    config = read_config(weights, f"The base model of {adapter}" if adapter else "--model")
    format_of(config.to_dict(), weights)
    tokenizer = (read_tokenizer(adapter) if adapter else None) or read_tokenizer(weights)
    if tokenizer is None and config.get_text_config().vocab_size > LARGEST_BYTE_VOCABULARY:
        raise ValueError(f"{adapter or weights} has no tokenizer. Save the model's own beside its weights.")
    return ModelFiles(weights, config, tokenizer or byte_tokenizer(), adapter, vocabulary)
