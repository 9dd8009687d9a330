"""Which of a tokenizer's tokens a run adds to its model, and at which of them the model learns to stop."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from huggingface_hub.errors import StrictDataclassFieldValidationError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from spola.checkpoint import CheckpointError, Checkpoints
from spola.checkpoint.manifest import read_manifest
from spola.models.pretrained.files import read_generation_config, read_tokenizer
from spola.storage import Folder
from spola.train.settings import Settings

if TYPE_CHECKING:
    from spola.train.data.inputs import Inputs

ADDED_TOKENS = "added_tokens"
"""The LoRA target that trains the rows of all the tokenizer's added tokens, new or not."""


def original_tokenizer(settings: Settings) -> PreTrainedTokenizerBase | None:
    """The model's own tokenizer, if --tokenizer replaces one that can be read."""
    with contextlib.suppress(ValueError, OSError):
        return read_tokenizer(settings.model) if settings.model and settings.tokenizer else None
    return None


def new_tokens(settings: Settings, tokenizer: PreTrainedTokenizerBase | None, vocabulary: int) -> tuple[int, ...]:
    """The ids, ascending, of the tokens that the model does not know: past its `vocabulary`, or in its spare rows.

    A tokenizer that is not the model's with tokens added has none, so that a wrong one is refused.
    """
    if tokenizer is None:
        if ADDED_TOKENS in settings.lora_targets:
            raise ValueError(f"--lora-targets {ADDED_TOKENS} needs a tokenizer. Name one with --tokenizer.")
        return ()
    entries, added = tokenizer.get_vocab(), set(tokenizer.get_added_vocab().values())
    new = {index for index in entries.values() if index >= vocabulary}
    if (original := original_tokenizer(settings)) is not None:
        known, replaceable = original.get_vocab(), original.get_added_vocab()
        is_extension = all(entries.get(token) == index for token, index in known.items() if token not in replaceable)
        new |= {index for token, index in entries.items() if known.get(token) != index}
    else:
        is_extension = new <= added
    if not is_extension:
        new = set()
    if ADDED_TOKENS in settings.lora_targets:
        if not added:
            raise ValueError(f"--lora-targets has {ADDED_TOKENS}, but the tokenizer has none. Leave it out.")
        new |= added
    # Ids that the tokenizer skips get rows too, and PEFT would draw any that an adapter lacks.
    return tuple(sorted(new.union(range(vocabulary, max(new, default=0)))))


def tokens_to_add(settings: Settings, inputs: "Inputs", checkpoints: Checkpoints | None = None) -> tuple[int, ...]:
    """The ids that `build_model` takes: all new tokens, if the data reaches them. Collective.

    A run that has `checkpoints` keeps what it began with, whatever its data is now.
    """
    vocabulary, new = inputs.config.get_text_config().vocab_size, inputs.new_tokens
    if checkpoints is not None and (state := stored_state(checkpoints)) is not None:
        begun = tuple(state.get("added_tokens", ()))
        size = max([vocabulary, *(index + 1 for index in begun)])
        if inputs.largest_id >= size:
            raise ValueError(
                f"The data has the token id {inputs.largest_id}, but the run in --out began with a vocabulary of "
                f"{size}, which cannot grow now. Start a new run from its exported model, with another --out."
            )
        return begun
    first = new[0] if new and settings.lora else vocabulary  # Without LoRA, spare rows train like all others.
    needed = new if inputs.largest_id >= first or ADDED_TOKENS in settings.lora_targets else ()
    if not settings.adapter:
        return needed
    from spola.models.lora.peft_files import read_adapter, trained_tokens  # PEFT is slow to import.

    return tuple(sorted({*needed, *trained_tokens(read_adapter(settings.adapter))}))


def stored_state(checkpoints: Checkpoints) -> dict[str, Any] | None:
    """That of the newest checkpoint whose manifest can be read. Collective."""
    for step in reversed(checkpoints.steps()):
        with contextlib.suppress(CheckpointError):  # The resume reports it.
            return dict(read_manifest(Folder(checkpoints.path(step)))["state"])
    return None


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
    if settings.adapter:  # It may have learnt to stop at other tokens.
        sources.append(read_generation_config(settings.adapter))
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
            try:
                config.eos_token_id = ends if len(ends) > 1 else next(iter(ends), None)
            except StrictDataclassFieldValidationError:  # Its class takes only one. The generation config has all.
                config.eos_token_id = ends[0]


def _may_end_text(tokenizer: PreTrainedTokenizerBase, index: int) -> bool:
    has_other_role = index in (tokenizer.bos_token_id, tokenizer.unk_token_id, tokenizer.mask_token_id)
    return index in tokenizer.added_tokens_decoder and not has_other_role


def _listed(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
