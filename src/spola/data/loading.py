"""From sources to samples: tokenised once into a cache, and mapped into memory."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from spola.data.cache import Facts, cache_folder, cached
from spola.data.corpus import Corpus, CorpusWriter
from spola.data.examples import Examples
from spola.data.labelling import ExampleWriter
from spola.data.packing import plan_samples
from spola.data.readers import Reading, TokenType
from spola.data.records import Item, RecordError, RecordWarning, Text, Tokens
from spola.data.sources import Source, find
from spola.data.tokenizer import Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Sources = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def _read(source: Source, reading: Reading) -> Iterator[Item]:
    """The source's items, with the failures of storage and decompression named after it."""

    def named(items: Iterable[Any]) -> Iterator[Any]:
        try:
            yield from items
        except Exception as error:  # Each storage client and each codec has errors of its own.
            if type(error) is ValueError and source.name in str(error):
                raise
            raise ValueError(f"{source.name} cannot be read: {error}") from error

    for item in named(source.items(reading)):
        if isinstance(item, RecordError):
            raise item
        if isinstance(item, RecordWarning):
            warnings.warn(item, stacklevel=1)
            continue
        yield item._replace(parts=named(item.parts)) if isinstance(item, Text | Tokens) else item


def _tokenise(
    sources: Sequence[Source], reading: Reading, encoder: Encoder, files: Sequence[IO[bytes]]
) -> tuple[str, Facts]:
    """The first item decides whether the data is documents or examples."""
    writer: Any = CorpusWriter(files[0], encoder, encoder.dtype.str)
    first: Item | None = None
    starts = list(itertools.accumulate((source.size for source in sources), initial=0))
    columns = TextColumn("Tokenising"), BarColumn(), TextColumn("{task.fields[tokens]:,} tokens"), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task("", total=starts[-1] or None, tokens=0)
        for source, done in zip(sources, starts, strict=False):
            read = shown = 0
            for item in _read(source, reading):
                if first is None and isinstance(item, Tokens):
                    writer = CorpusWriter(files[0], encoder, item.dtype)
                elif first is None and not isinstance(item, Text):
                    writer = ExampleWriter(files[0], files[1], encoder)
                _require_same_kind(first := first or item, item)
                for size in writer.add(item):
                    read += size
                    if writer.num_tokens >= shown + 10_000:
                        shown = writer.num_tokens
                        # A compressed file gives more text than its size: the bar then waits at the file's end.
                        progress.update(task, completed=done + min(read, source.size * 0.99), tokens=shown)
        writer.flush()
        progress.update(task, total=starts[-1], completed=starts[-1], tokens=writer.num_tokens)
    fingerprint = writer.digest.hexdigest()[:32]
    facts = {"num_tokens": writer.num_tokens, "largest_id": writer.largest_id, "fingerprint": fingerprint}
    if isinstance(writer, CorpusWriter):
        facts["dtype"] = writer.dtype.str
    return f"{fingerprint}-{encoder.fingerprint}-{writer.dtype.name}", facts


def _require_same_kind(first: Item, item: Item) -> None:
    if isinstance(first, Text | Tokens) != isinstance(item, Text | Tokens):
        document, example = (first, item) if isinstance(first, Text | Tokens) else (item, first)
        raise ValueError(
            f"{example.where} is an example with an answer, but {document.where} is a document, and one corpus holds "
            "one kind. Give them as two sources, and mix those with --weights."
        )


def load_samples(
    sources: Sources,
    tokenizer: "PreTrainedTokenizerBase",
    seq_len: int,
    *,
    column: str | None = None,
    pack: bool = True,
    token_type: TokenType | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Corpus | Examples:
    """As `load_corpus`, but the data may also be examples: `messages`, or `prompt` and `completion`.

    Without a `column`, each file's first record says what it holds. With `pack`, a sample holds as many whole examples
    as fit in `seq_len`; without, one. Either result has `len()` and `batch(ids)`, which gives a `Batch`.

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
    names = [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    data = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    found = [source for name in names for source in find(name)]
    encoder, reading, folder = Encoder(tokenizer), Reading(column, token_type), cache_folder(cache)
    key = [reading, encoder.fingerprint, tokenizer.chat_template, [(source.name, source.stamp) for source in found]]
    (tokens, index), facts = cached(folder, key, (".tokens", ".index"), partial(_tokenise, found, reading, encoder))
    if facts["num_tokens"] == 0:
        raise ValueError(f"The corpus is empty: there is no text in {data or 'an empty list of sources'}.")
    facts |= {"tokenizer_fingerprint": encoder.fingerprint, "seq_len": seq_len}
    if "dtype" in facts:
        if facts["num_tokens"] < seq_len:
            raise ValueError(
                f"{data} holds only {facts['num_tokens']} tokens, but one sample takes {seq_len}. "
                "Give more text or a shorter sequence length."
            )
        return Corpus(tokens, **facts)
    name = f"{facts['fingerprint']}-{seq_len}-{'packed' if pack else 'single'}"
    plan, counts = cached(folder, name, (".members", ".ends"), lambda f: (name, plan_samples(index, seq_len, pack, *f)))
    if counts["num_examples"] == 0:
        raise ValueError(f"No example in {data} has an answer within its first {seq_len} tokens. Raise --seq-len.")
    return Examples((tokens, index, *plan), **facts | counts, pack=pack)


def load_corpus(
    sources: Sources,
    tokenizer: "PreTrainedTokenizerBase",
    seq_len: int,
    *,
    column: str = "text",
    token_type: TokenType | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Corpus:
    """Reads files, folders, globs, URLs and Hub data sets, in the order given, as samples of `seq_len` tokens.

    A plain text file is one document; JSON Lines, CSV and Parquet have one in each record's `column`, as text or as
    token ids. So do .npy files, and .bin files of `token_type`. The tokens are kept under `cache`: by default
    $SPOLA_CACHE, or ~/.cache/spola. Any number of processes may call at once, with no process group: one tokenises
    while the others wait. Bad data raises ValueError, naming the file and the line.

    Example:
        from torch.utils.data import DataLoader

        from spola.data import byte_tokenizer, load_corpus, standard_library

        corpus = load_corpus(standard_library()[:3], byte_tokenizer(), seq_len=128)  # or ["notes/", "s3://web/*.jsonl"]
        sampler = spola.DistributedBatchSampler(len(corpus), global_batch=64, consumed_samples=0, epochs=1)
        for tokens in DataLoader(corpus, sampler=sampler, batch_size=None):
            print(tokens.shape)  # int64 [this rank's samples, 128]
    """
    corpus = load_samples(sources, tokenizer, seq_len, column=column, token_type=token_type, cache=cache)
    if not isinstance(corpus, Corpus):
        raise ValueError(f"The column {column!r} holds conversations, not documents. Read them with load_samples.")
    return corpus
