"""From sources to samples, which are tokenised once into a cache and read from there."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spola.arguments import argument
from spola.data.cache import CachedFile, Facts, cache_folder, cached
from spola.data.corpus.documents import Corpus
from spola.data.corpus.examples import Examples
from spola.data.corpus.notes import BadRecordsError, Notes
from spola.data.corpus.packing import plan_samples
from spola.data.formats.readers import Reading, TokenType
from spola.data.sources.files import find
from spola.data.sources.hub import HubDataset, remember_commit, resolve_commit
from spola.data.text.tokenising import SUFFIXES, Options, tokenise
from spola.data.text.tokenizer import Encoder, byte_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Sources = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def _listed(sources: Sources) -> list[str]:
    return [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]


def load_samples(
    sources: Sources,
    tokenizer: "PreTrainedTokenizerBase | None",
    seq_len: int,
    *,
    column: str | None = None,
    pack: bool = True,
    token_type: TokenType | None = None,
    cache: str | os.PathLike[str] | None = None,
    template_args: Mapping[str, Any] | None = None,
    eval_share: float | None = None,
    skip_bad_records: bool = False,
    exclude: Sources = (),
) -> Corpus | Examples:
    """As `load_corpus`, but the data may also be examples, such as `messages`, or `prompt` and `completion`.

    Without a `column`, each file's first record says what it holds. With `pack`, a sample holds as many whole examples
    as fit in `seq_len`; without, one. Either result has `len()` and `batch(ids)`, which gives a `Batch`.
    `template_args` are variables for the chat template.

    Example:
        from pathlib import Path

        from spola.data import byte_tokenizer, load_samples

        path = Path(f"sums-{dist.get_rank()}.jsonl")
        path.write_text('{"prompt": "1+1=", "completion": "2"}\\n{"prompt": "2+2=", "completion": "4"}')
        batch = load_samples(path, byte_tokenizer(), seq_len=13).batch([0])
        assert batch.positions.tolist() == [[0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 5, -1]]
        assert batch.labels[batch.labels != -100].tolist() == [ord("2"), 0, ord("4"), 0]
    """
    if seq_len < 1:
        raise ValueError(f"seq_len is {seq_len}, but must be at least 1.")
    if eval_share is not None and not 0 < eval_share < 1:
        raise ValueError(f"eval_share is {eval_share}, but must lie between 0 and 1, as 0.05 does.")
    names, folder = _listed(sources), cache_folder(cache)
    data = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "") or "an empty list of sources"
    encoder = Encoder(byte_tokenizer() if tokenizer is None else tokenizer)
    options = Options(Reading(column, token_type), dict(template_args or {}), eval_share, tokenizer is not None)
    method = [repr(options), encoder.fingerprint, encoder.tokenizer.chat_template, encoder.special_tokens]
    excluded = [str(folder), *_listed(exclude)]
    found = [source for name in names for source in find(name, excluded)]
    found = [resolve_commit(source, folder, method) if isinstance(source, HubDataset) else source for source in found]
    # Skipping is not in the key: where nothing is bad it changes nothing, and otherwise the facts tell.
    build = partial(tokenise, found, options, encoder, skip_bad_records)
    (*files, skipped), facts = cached(folder, [method, [source.key for source in found]], SUFFIXES, build)
    if facts["bad_records"] and not skip_bad_records:
        raise BadRecordsError(facts["bad_records"], facts["first_bad_records"])
    from_hub = [source for source in found if isinstance(source, HubDataset)]
    for source in from_hub:
        remember_commit(source, folder, method)
    notes = Notes(
        warnings=(*(source.warning for source in from_hub if source.warning), *facts["warnings"]),
        bad_records=facts["bad_records"],
        first_bad_records=tuple(facts["first_bad_records"]),
        bad_records_file=skipped.path if skipped.size else None,
        pinned=tuple(source.pinned for source in from_hub),
    )
    train, held_out = facts["sides"]
    if train["num_tokens"] + held_out["num_tokens"] == 0:
        if notes.bad_records:
            listed = BadRecordsError(notes.bad_records, notes.first_bad_records)
            raise ValueError(f"Without its bad records, nothing is left of {data}. {listed}")
        raise ValueError(f"The corpus is empty: there is no text in {data}.")
    if eval_share:
        _require_both_sides(data, train, held_out, seq_len)
    cut = partial(_samples, folder, encoder.fingerprint, seq_len, pack)
    samples = cut(files[:2], train, data, notes)
    set_aside: Any = cut(files[2:], held_out, f"the held-out share of {data}", Notes()) if eval_share else None
    return replace(samples, held_out=set_aside)


def _require_both_sides(data: str, train: Facts, held_out: Facts, seq_len: int) -> None:
    least = seq_len if "dtype" in train else 1
    if train["num_tokens"] + held_out["num_tokens"] >= least > min(train["num_tokens"], held_out["num_tokens"]):
        side = held_out if held_out["num_tokens"] < least else train
        raise ValueError(
            f"{held_out['records']:,} of the {train['records'] + held_out['records']:,} records in {data} fall in the "
            f"held-out share, which leaves {side['num_tokens']:,} tokens to "
            f"{'evaluate' if side is held_out else 'train'} on, too few for a sample. Records are never split, and a "
            "file of plain text or of token ids is one record."
        )


def _samples(
    folder: Path,
    tokenizer_fingerprint: str,
    seq_len: int,
    pack: bool,
    files: Sequence[CachedFile],
    facts: Facts,
    data: str,
    notes: Notes,
) -> Corpus | Examples:
    """One side's tokens and index as samples. Messages call it `data`."""
    tokens, index = files
    common = {name: facts[name] for name in ("num_tokens", "largest_id", "fingerprint")}
    common |= {"tokenizer_fingerprint": tokenizer_fingerprint, "seq_len": seq_len}
    common["notes"] = replace(notes, records=facts["records"])
    if "dtype" in facts:
        if facts["num_tokens"] < seq_len:
            raise ValueError(
                f"{data} holds only {facts['num_tokens']} tokens, but one sample takes {seq_len}. "
                "Give more text or a shorter sequence length."
            )
        return Corpus(tokens, facts["dtype"], **common)
    key = [Path(index.path).name, seq_len, pack]
    plan, counts = cached(folder, key, (".members", ".ends"), partial(plan_samples, index, seq_len, pack))
    if counts["num_examples"] == 0:
        advice = f": 99% of the examples fit in {counts['fitting_length']}" if counts["fitting_length"] else ""
        raise ValueError(
            f"No example in {data} has an answer within its first {seq_len} tokens. "
            f"Raise {argument('seq_len')}{advice}."
        )
    return Examples((tokens, index, *plan), **common | counts, pack=pack, stop_ids=tuple(facts["stop_ids"]))


def load_corpus(
    sources: Sources,
    tokenizer: "PreTrainedTokenizerBase | None",
    seq_len: int,
    *,
    column: str = "text",
    token_type: TokenType | None = None,
    cache: str | os.PathLike[str] | None = None,
    eval_share: float | None = None,
    skip_bad_records: bool = False,
    exclude: Sources = (),
) -> Corpus:
    """Reads files, folders, globs, URLs and Hub data sets, in the order given, as samples of `seq_len` tokens.

    A plain text file is one document; JSON Lines, CSV and Parquet have one in each record's `column`, as text or as
    token ids. So do .npy files, and .bin files of `token_type`. Ids alone need no `tokenizer`. Folders and globs pass
    over the folders in `exclude`. The tokens are kept under `cache`: by default $SPOLA_CACHE, or ~/.cache/spola. Any
    number of processes may call at once, with no process group: one tokenises while the others wait.

    Bad data raises ValueError, naming the file and the line. With `skip_bad_records`, bad records are left out instead,
    and listed in the result's `notes`, as any warnings are. An `eval_share` such as 0.05 moves about that share of the
    records, chosen by their content, to the result's `held_out`.

    Example:
        from torch.utils.data import DataLoader

        from spola.data import byte_tokenizer, load_corpus, standard_library

        corpus = load_corpus(standard_library()[:3], byte_tokenizer(), seq_len=128)  # or ["notes/", "s3://web/*.jsonl"]
        sampler = spola.DistributedBatchSampler(len(corpus), global_batch=64, consumed_samples=0, epochs=1)
        for tokens in DataLoader(corpus, sampler=sampler, batch_size=None):
            print(tokens.shape)  # int64 [this rank's samples, 128]
    """
    choices: dict[str, Any] = {"eval_share": eval_share, "skip_bad_records": skip_bad_records, "exclude": exclude}
    corpus = load_samples(sources, tokenizer, seq_len, column=column, token_type=token_type, cache=cache, **choices)
    if not isinstance(corpus, Corpus):
        raise ValueError(f"The column {column!r} holds conversations, not documents. Read them with load_samples.")
    return corpus
