"""Makes a run's model name the tokens at which it has learnt to stop."""

from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from spola.models.pretrained.files import read_generation_config
from spola.train.settings import Settings


def name_special_tokens(
    model: PreTrainedModel, settings: Settings, tokenizer: PreTrainedTokenizerBase | None, stop_ids: Iterable[int]
) -> None:
    """Has the model's config and generation config name the source's end tokens, the tokenizer's, and `stop_ids`.

    A new model also takes the tokenizer's start and padding tokens. The model is built already, so no weight changes.
    """
    text: Any = model.config.get_text_config()
    configs: list[Any] = [text, model.generation_config]
    if model.config is not text and hasattr(model.config, "eos_token_id"):
        configs.append(model.config)
    sources = list(configs)
    if settings.model and settings.draws_weights:
        sources.append(read_generation_config(settings.model))
    ends = [index for source in sources for index in _listed(getattr(source, "eos_token_id", None))]
    if settings.draws_weights and tokenizer is not None:
        # The config may be written for another tokenizer, and its ids then stand for ordinary text in this one.
        # But a model that hashes n-grams has trained with the first as the boundary between documents.
        boundary = ends[:1] if any(hasattr(module, "eos_token_id") for module in model.modules()) else []
        ends = boundary + [index for index in ends if _may_end_text(tokenizer, index)]
        for role in ("bos_token_id", "pad_token_id"):
            index = getattr(tokenizer, role)
            for config in configs:
                setattr(config, role, index if index is not None and index < text.vocab_size else None)
    learnt = [*_listed(None if tokenizer is None else tokenizer.eos_token_id), *sorted(map(int, stop_ids))]
    ends = list(dict.fromkeys(ends + [index for index in learnt if index < text.vocab_size]))
    for config in configs:
        if _listed(getattr(config, "eos_token_id", None)) != ends:
            config.eos_token_id = ends if len(ends) > 1 else next(iter(ends), None)


def _may_end_text(tokenizer: PreTrainedTokenizerBase, index: int) -> bool:
    has_other_role = index in (tokenizer.bos_token_id, tokenizer.unk_token_id, tokenizer.mask_token_id)
    return index in tokenizer.added_tokens_decoder and not has_other_role


def _listed(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
