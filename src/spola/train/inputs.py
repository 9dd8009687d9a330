"""Turns settings into a run's config, tokenizer and data, and says what a resumed run must share with them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from spola.data import Corpus, Examples, Mixture, byte_tokenizer, load_samples, standard_library
from spola.parallel.loading import weights_fingerprint
from spola.train.model import model_config, model_tokenizer
from spola.train.settings import Settings

# Entries of config.json that say how it was saved or how to call it, not what the model is.
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache", "output_router_logits"}


@dataclass(frozen=True)
class Inputs:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None
    """None for token ids that came without one."""
    data: Mixture
    held_out: Mixture | None
    identity: dict[str, Any]
    """What a checkpoint's position and optimizer state depend on, by the names that a refusal uses."""

    @property
    def held_out_name(self) -> list[str]:
        return [name_of(corpus) for corpus in self.held_out.corpora] if self.held_out else []


def name_of(corpus: Corpus | Examples) -> str:
    """The same for corpora that have the same samples."""
    return f"{corpus.fingerprint}/{corpus.seq_len}/{getattr(corpus, 'pack', True)}"


def read_inputs(settings: Settings, *, with_weights: bool = True) -> Inputs:
    config = model_config(settings.model)
    vocabulary = config.get_text_config().vocab_size
    own = model_tokenizer(settings, vocabulary)
    tokenizer = byte_tokenizer() if own is None else own
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
    reads_weights = with_weights and not settings.draws_weights
    weights = weights_fingerprint(str(settings.model)) if reads_weights else "drawn from the seed"
    data = _read_data(settings.data or standard_library(), settings, tokenizer, vocabulary)
    held_out = _read_data(settings.eval_data, settings, tokenizer, vocabulary) if settings.eval_data else None
    if len(set(map(name_of, data.corpora))) < len(data.corpora):
        raise ValueError("Two entries of --data have the same content. Give it once, with the sum of their --weights.")
    described = json.loads(config.to_json_string(use_diff=False))
    shares = [Fraction(str(weight)) for weight in settings.weights or [1]]
    identity = {
        "--seed": settings.seed,
        "--seq-len": settings.seq_len,
        "--pack": all(getattr(corpus, "pack", True) for corpus in data.corpora),
        "--weights": " ".join(str(share / sum(shares)) for share in shares),
        "--optimizer": settings.optimizer,
        "--train-only": sorted(settings.train_only),
        "--lora": settings.lora,
        "--lora-alpha": settings.lora and settings.alpha,
        "--lora-targets": sorted(settings.lora_targets),
        "model type": config.model_type,
        **{f"model's {key}": value for key, value in described.items() if key not in _INCIDENTAL},
        "model's first weights": weights,
        "tokenizer": data.corpora[0].tokenizer_fingerprint,
        "data": " ".join(corpus.fingerprint for corpus in data.corpora),
    }
    is_known = own is not None or all(corpus.largest_id < len(tokenizer) for corpus in data.corpora)
    return Inputs(config, tokenizer if is_known else None, data, held_out, identity)


def describe_data(settings: Settings, inputs: Inputs) -> Iterator[str]:
    """A line for each corpus of examples, and for each of a mixture."""
    for option, names, data in (
        ("--data", settings.data, inputs.data),
        ("--eval-data", settings.eval_data, inputs.held_out),
    ):
        for number, corpus in enumerate(data.corpora if data else ()):
            line = f"{names[number] if settings.weights else option}: "
            if isinstance(corpus, Examples):
                line += f"{corpus.num_examples:,} examples in {len(corpus):,} samples, "
                line += f"{corpus.num_tokens / len(corpus) / corpus.seq_len:.0%} full; "
                line += f"{corpus.truncated:,} truncated at --seq-len {corpus.seq_len}"
                if corpus.left_out:
                    line += f", and {corpus.left_out:,} more left out, since no answer begins that early"
                yield f"{line}."
            elif settings.weights:
                yield f"{line}{len(corpus):,} samples."


def _read_data(
    sources: Sequence[str], settings: Settings, tokenizer: PreTrainedTokenizerBase, vocabulary: int
) -> Mixture:
    options: dict[str, Any] = {"column": settings.column, "pack": settings.pack, "token_type": settings.token_type}
    groups = [[source] for source in sources] if settings.weights else [list(sources)]
    data = Mixture([load_samples(group, tokenizer, settings.seq_len, **options) for group in groups])
    for group, corpus in zip(groups, data.corpora, strict=True):
        if corpus.largest_id >= vocabulary:
            raise ValueError(
                f"{group[0] if len(group) == 1 else 'The data'} has the token id {corpus.largest_id}, but the model's "
                f"vocabulary holds {vocabulary}. Give the model's own --tokenizer, or raise its config's vocab_size."
            )
    return data


def _read_template(path: str) -> str:
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(
            f"--chat-template must be a Jinja file in UTF-8, but {path} cannot be read: {error}"
        ) from error
    if "messages" not in template:
        raise ValueError(
            f"--chat-template {path} never uses `messages`. Give a Jinja file such as chat_template.jinja."
        )
    return template
