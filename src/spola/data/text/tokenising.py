"""The one pass over the sources that fills the cache's files."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from spola.arguments import argument
from spola.data.cache import Facts
from spola.data.corpus.documents import CorpusWriter
from spola.data.corpus.held_out import choose_side
from spola.data.corpus.notes import LISTED, BadRecordsError
from spola.data.formats.compression import naming_failures
from spola.data.formats.readers import Reading
from spola.data.formats.records import Completion, Found, Item, Labelled, RecordError, RecordWarning, Text, Tokens
from spola.data.sources.files import Source
from spola.data.text.labelling import ExampleWriter
from spola.data.text.tokenizer import Encoder
from spola.terminal import printable

SUFFIXES = (".tokens", ".index", ".tokens", ".index", ".skipped")
"""The files of the side to train on, those of the held-out side, and the list of bad records."""

_NO_END_TOKEN = (
    "The tokenizer has no end token, so nothing marks where a text ends, and the model will not learn to stop. "
    "Name one as eos_token in the tokenizer_config.json beside its tokenizer.json."
)


class NoTokenizerError(ValueError):
    """There is text to read, and no tokenizer."""


class Options(NamedTuple):
    """All that decides the tokens, besides the sources and the tokenizer."""

    reading: Reading
    template_args: dict[str, Any]
    eval_share: float | None
    has_tokenizer: bool


def tokenise(
    sources: Sequence[Source], options: Options, encoder: Encoder, skip_bad_records: bool, files: Sequence[IO[bytes]]
) -> Facts:
    """Fills a file for each of SUFFIXES."""
    starts = list(itertools.accumulate((source.size for source in sources), initial=0))
    columns = TextColumn("Tokenising"), BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with (
        tempfile.TemporaryFile(dir=Path(files[0].name).parent) as scratch,
        Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as progress,
    ):
        sorter = _Sorter(options, encoder, skip_bad_records, files, scratch)
        task = progress.add_task("", total=starts[-1] or None)
        for source, done in zip(sources, starts, strict=False):
            read = shown = 0
            for found in _read(source, options.reading):
                for size in sorter.add(found):
                    read += size
                    if read >= shown + 50_000:
                        shown = read
                        # A compressed file gives more text than its size: the bar then waits at the file's end.
                        completed = done + min(read, source.size * 0.99)
                        progress.update(task, completed=completed, description=sorter.status())
        facts = sorter.finish()
        progress.update(task, total=starts[-1], completed=starts[-1], description=sorter.status())
    return facts


def _read(source: Source, reading: Reading) -> Iterator[Found]:
    """The source's items, with the failures of storage and decompression named after it."""

    def named(items: Iterable[Any]) -> Iterator[Any]:
        with naming_failures(source.name):
            yield from items

    for item in named(source.items(reading)):
        if isinstance(item, Text | Tokens) and not isinstance(item.parts, list):
            yield item._replace(parts=named(item.parts))
        else:
            yield item


class _Sorter:
    """Sends each item to the writer of its side, and notes what is bad. The first item decides the kind of writer."""

    def __init__(
        self, options: Options, encoder: Encoder, skip_bad_records: bool, files: Sequence[IO[bytes]], scratch: IO[bytes]
    ) -> None:
        self._options, self._encoder, self._skips, self._scratch = options, encoder, skip_bad_records, scratch
        self._sides, self._skipped = (files[:2], files[2:4]), files[4]
        self._first: Item | None = None
        self._writers: list[Any] = [CorpusWriter(tokens, encoder, encoder.dtype.str) for tokens, _ in self._sides]
        self._records = [0, 0]
        self._bad = 0
        self._first_bad: list[str] = []
        self._warnings: dict[str, None] = {}  # In order, and each once.

    def add(self, found: Found) -> Iterator[int]:
        """Yields about the bytes of each piece that it takes."""
        if isinstance(found, RecordWarning):
            self._warnings[str(found)] = None
        elif isinstance(found, RecordError):
            yield self._note_bad(found)
        else:
            try:
                yield from self._add_item(found)
            except RecordError as error:
                yield self._note_bad(error)

    def _add_item(self, item: Item) -> Iterator[int]:
        if self._first is None:
            self._start(item)
        _require_same_kind(self._first or item, item)
        if not (self._options.has_tokenizer or isinstance(item, Tokens | Labelled)):
            raise NoTokenizerError(f"{item.where} is text, which needs a tokenizer.")
        if not self._encoder.end and isinstance(item, Text | Completion):
            self._warnings[_NO_END_TOKEN] = None
        if self._bad and not self._skips and isinstance(item, Text | Tokens):
            yield from map(len, item.parts)  # The data will be refused, and tokenising finds no fault in a document.
            return
        is_held_out = False
        if self._options.eval_share:
            is_held_out, item = choose_side(item, self._options.eval_share, self._scratch)
        yield from self._writers[is_held_out].add(item)
        self._records[is_held_out] += 1

    def _start(self, first: Item) -> None:
        self._first = first
        if isinstance(first, Tokens):
            self._writers = [CorpusWriter(tokens, self._encoder, first.dtype) for tokens, _ in self._sides]
        elif not isinstance(first, Text):
            arguments = self._options.template_args
            self._writers = [ExampleWriter(tokens, index, self._encoder, arguments) for tokens, index in self._sides]

    def _note_bad(self, error: RecordError) -> int:
        line = printable(str(error)).replace("\n", "\\n")
        self._bad += 1
        if len(self._first_bad) < LISTED:
            self._first_bad.append(line)
        if self._skips:
            self._skipped.write(f"{line}\n".encode())
        return len(line)

    def status(self) -> str:
        tokens = sum(writer.num_tokens for writer in self._writers)
        return f"{tokens:,} tokens" + (f", {self._bad:,} bad records" if self._bad else "")

    def finish(self) -> Facts:
        if self._bad and not self._skips:
            raise BadRecordsError(self._bad, self._first_bad)
        sides = []
        for writer, records in zip(self._writers, self._records, strict=True):
            writer.flush()
            side = {"records": records, "num_tokens": writer.num_tokens, "largest_id": writer.largest_id}
            side["fingerprint"] = writer.digest.hexdigest()[:32]
            if isinstance(writer, CorpusWriter):
                side["dtype"] = writer.dtype.str
            else:
                side["stop_ids"] = sorted(writer.stop_ids)
                self._warnings |= dict.fromkeys(writer.warnings)
            sides.append(side)
        warnings = list(self._warnings)
        if len(warnings) > LISTED:  # Each of a thousand files may give one.
            warnings[LISTED:] = [f"There are {len(warnings) - LISTED:,} more warnings."]
        return {"sides": sides, "warnings": warnings, "bad_records": self._bad, "first_bad_records": self._first_bad}


def _require_same_kind(first: Item, item: Item) -> None:
    if isinstance(first, Text | Tokens) != isinstance(item, Text | Tokens):
        document, example = (first, item) if isinstance(first, Text | Tokens) else (item, first)
        raise ValueError(
            f"{example.where} is an example with an answer, but {document.where} is a document, and one corpus holds "
            f"one kind. Give them as two sources, and mix those with {argument('weights')}."
        )
