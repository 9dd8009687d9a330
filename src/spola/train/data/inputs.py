"""Turns settings into a run's config, tokenizer and data, and says what a resumed run must share with them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from spola.arguments import template_arguments
from spola.data import Corpus, Examples, Mixture, byte_tokenizer, load_samples, standard_library
from spola.data.cache import READING_VERSION
from spola.data.corpus.notes import BadRecordsError
from spola.data.text.tokenising import NoTokenizerError
from spola.models.pretrained.files import weights_fingerprint
from spola.train.model.build import hub_commits, model_tokenizer, reads_bytes
from spola.train.model.vocabulary import new_tokens
from spola.train.settings import Settings

# Entries of config.json that say how it was saved or how to call it, not what the model is.
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache", "output_router_logits"}
Identity = dict[str, Any]
"""What a checkpoint's position and optimizer state depend on, by the names that a refusal uses."""

_OF_THE_DATA = {"data", "--weights", "--seq-len", "--pack"}


@dataclass(frozen=True)
class Inputs:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None
    """None for token ids that came without one."""
    data: Mixture
    held_out: Mixture | None
    identity: Identity
    new_tokens: tuple[int, ...]
    """The tokenizer's ids that the model does not know."""
    pinned: dict[str, str]
    """Each flag that names something on the Hub, with the value that pins it to what was read."""

    @property
    def largest_id(self) -> int:
        return max(corpus.largest_id for data in (self.data, self.held_out) if data for corpus in data.corpora)

    @property
    def stop_ids(self) -> set[int]:
        """The tokens that end the answers which are trained on."""
        return {token for corpus in self.data.corpora if isinstance(corpus, Examples) for token in corpus.stop_ids}


def name_of(corpus: Corpus | Examples) -> str:
    """The same for corpora that have the same samples."""
    return f"{corpus.fingerprint}/{corpus.seq_len}/{getattr(corpus, 'pack', True)}"


def read_inputs(settings: Settings, config: PreTrainedConfig, *, with_weights: bool = True) -> Inputs:
    vocabulary = config.get_text_config().vocab_size
    own = model_tokenizer(settings)
    tokenizer = byte_tokenizer() if own is None and reads_bytes(settings, vocabulary) else own
    if settings.chat_template and tokenizer is not None:
        tokenizer.chat_template = _read_template(settings.chat_template)
    reads_weights = with_weights and not settings.draws_weights
    weights = weights_fingerprint(str(settings.model)) if reads_weights else "drawn from the seed"
    added = new_tokens(settings, own, vocabulary)
    vocabulary = max(vocabulary, max(added, default=0) + 1)
    data = _read_data(settings.data or standard_library(), settings, tokenizer, vocabulary, settings.eval_share)
    held_out = _read_data(settings.eval_data, settings, tokenizer, vocabulary) if settings.eval_data else None
    if settings.eval_share:
        held_out = Mixture([corpus.held_out for corpus in data.corpora if corpus.held_out is not None])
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
        "--quantize": settings.quantize,
        "first adapter": _adapter_fingerprint(settings.adapter) if settings.adapter else None,
        "model type": config.model_type,
        **{f"model's {key}": value for key, value in described.items() if key not in _INCIDENTAL},
        "model's first weights": weights,
        "tokenizer": data.corpora[0].tokenizer_fingerprint,
        "data": " ".join(corpus.fingerprint for corpus in data.corpora),
    }
    if own is None and tokenizer is not None and any(corpus.largest_id >= len(tokenizer) for corpus in data.corpora):
        tokenizer = None
    pinned = hub_commits(settings)
    if names := [name for corpus in data.corpora for name in corpus.notes.pinned]:
        pinned["--data"] = " ".join(names)
    return Inputs(config, tokenizer, data, held_out, identity, added, pinned)


def _read_data(
    sources: Sequence[str],
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase | None,
    vocabulary: int,
    eval_share: float | None = None,
) -> Mixture:
    options = {name: getattr(settings, name) for name in ("column", "pack", "token_type", "skip_bad_records")}
    options |= {"template_args": template_arguments(settings.template_args), "eval_share": eval_share}
    groups = [[source] for source in sources] if settings.weights else [list(sources)]
    try:
        corpora = [
            load_samples(group, tokenizer, settings.seq_len, exclude=settings.out or (), **options) for group in groups
        ]
    except BadRecordsError as error:
        raise ValueError(f"{error}\nMend the data, or leave such records out with --skip-bad-records.") from error
    except NoTokenizerError as error:
        raise ValueError(
            f"{settings.model} has no tokenizer. Name one with --tokenizer, or read bytes with --from-scratch. {error}"
        ) from error
    for group, corpus in zip(groups, corpora, strict=True):
        if (largest := max(corpus.largest_id, corpus.held_out.largest_id if corpus.held_out else 0)) >= vocabulary:
            way_out = "raise its config's vocab_size" if settings.draws_weights else "that one with tokens added"
            raise ValueError(
                f"{group[0] if len(group) == 1 else 'The data'} has the token id {largest}, but the model's "
                f"vocabulary holds {vocabulary}. Give the model's own --tokenizer, or {way_out}."
            )
    return Mixture(corpora)


def _adapter_fingerprint(adapter: str) -> str:
    from spola.models.lora.peft_files import adapter_fingerprint  # PEFT is slow to import.

    return adapter_fingerprint(adapter)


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


def _changed(then: Identity, now: Identity) -> list[str]:
    then = {"--quantize": None, "first adapter": None} | then
    # Any other entry that only one side has comes from another version of transformers.
    return [key for key in now if then.get(key, now[key]) != now[key]]


def has_other_data(then: Identity, now: Identity) -> bool:
    return not _OF_THE_DATA.isdisjoint(_changed(then, now))


def refuse_changes(
    state: Mapping[str, Any], now: Identity, pinned: Mapping[str, str], out: str, *, new_data: bool
) -> None:
    """`state` is the checkpoint's, and `pinned` is as in `Inputs`."""
    then = state["identity"]
    if not (changed := [key for key in _changed(then, now) if not (new_data and key in _OF_THE_DATA)]):
        return
    lines = [f"The run in {out} cannot go on, because this changed:"]
    lines += [f"  {key}: was {then[key]}, is {now[key]}" for key in changed]
    lines += [
        f"The run read {name}, but {key} is now {pinned[key]}. To go on, give {key} {name} and --out {out}."
        for key, name in state.get("pinned", {}).items()
        if pinned.get(key, name) != name
    ]
    if "data" in changed and state.get("reading_version", 0) < READING_VERSION:
        lines.append(
            "An earlier Spola began the run. If the files are the same, it misread some of them, and this one gives "
            "them the right tokens, which --preview shows."
        )
    hint = " To go on with other data, add --new-data." if _OF_THE_DATA.issuperset(changed) else ""
    raise ValueError("\n".join([*lines, f"Go back to the old values, or start a new run with another --out.{hint}"]))
