"""A corpus of documents, whose tokens lie end to end in a file and are cut into samples."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from spola.data.batch import Batch, sample_number
from spola.data.cache import CachedFile
from spola.data.corpus.notes import Notes
from spola.data.formats.records import Text, Tokens
from spola.data.text.tokenizer import CHARACTERS_AT_ONCE, Encoder

_PIECE = 1 << 16  # Characters. A tokenizer needs some hundred bytes for each, so long documents go to it in pieces.


@dataclass(frozen=True)
class Corpus(Dataset[torch.Tensor]):
    """From `load_corpus`: the documents' tokens end to end, cut into samples of `seq_len`. A shorter rest is left out.

    `corpus[i]` is int64 [seq_len], and `corpus[ids]` is [len(ids), seq_len], also for no ids. `fingerprint` depends on
    the documents' text and order alone: not on where they lie, their format or their compression. `held_out` is the
    part that an `eval_share` set aside, and `notes` says what else the reading found.
    """

    file: CachedFile
    dtype: str
    num_tokens: int
    largest_id: int
    fingerprint: str
    tokenizer_fingerprint: str
    seq_len: int
    held_out: "Corpus | None" = None
    notes: Notes = field(default=Notes(), compare=False)

    @property
    def path(self) -> str:
        return self.file.path

    def __len__(self) -> int:
        return self.num_tokens // self.seq_len

    def __getitem__(self, ids: int | Sequence[int]) -> torch.Tensor:
        wanted, dtype = np.asarray(ids, np.int64), np.dtype(self.dtype)
        tokens = np.empty((wanted.size, self.seq_len), np.int64)
        for row, sample in enumerate(wanted.ravel().tolist()):
            tokens[row] = self.file.read(dtype, sample_number(sample, len(self)) * self.seq_len, self.seq_len)
        return torch.from_numpy(tokens.reshape(*wanted.shape, self.seq_len))

    def batch(self, ids: Sequence[int]) -> Batch:
        return Batch.of(self[ids])


def _pieces(document: Iterable[str]) -> Iterator[str]:
    """The text in pieces of at most `_PIECE`, cut where a tokenizer minds least: after a line, or before a word."""
    parts, length = [], 0
    for part in document:
        parts.append(part)
        length += len(part)
        if length > _PIECE:
            text, start = "".join(parts), 0
            while len(text) - start > _PIECE:
                end = start + _PIECE
                cut = text.rfind("\n", start, end) + 1 or max(text.rfind(" ", start + 1, end), 0) or end
                yield text[start:cut]
                start = cut
            parts, length = [text[start:]], len(text) - start
    if length:
        yield "".join(parts)


def _without_marks(pieces: Iterable[str], start: str, end: str) -> Iterator[str]:
    """The text without the start and end tokens that it spells out, and without the white space outside those."""
    held: list[str] = []  # The end token may lie across the last cut.
    for piece in pieces:
        if not held and start and piece.lstrip().startswith(start):
            held.append(piece.lstrip().removeprefix(start))
        else:
            held.append(piece)
        if len(held) > 2:
            yield held.pop(0)
    rest = "".join(held)
    yield rest.rstrip().removesuffix(end) if end and rest.rstrip().endswith(end) else rest


class CorpusWriter:
    """Tokenises documents in batches and appends them to a file."""

    def __init__(self, file: IO[bytes], encoder: Encoder, dtype: str) -> None:
        self._file, self._encoder = file, encoder
        self._waiting: list[str | list[int]] = []
        self._characters = 0
        self.dtype = np.dtype(dtype)
        self.digest = hashlib.sha256()
        self.num_tokens = self.largest_id = 0

    def add(self, item: Text | Tokens) -> Iterator[int]:
        """Yields the bytes of each piece that it takes."""
        return self._add_text(item) if isinstance(item, Text) else self._add_tokens(item)

    def _add_text(self, text: Text) -> Iterator[int]:
        if self._encoder.dtype.itemsize > self.dtype.itemsize:
            raise ValueError(f"{text.where} is text, whose ids may not fit the 16 bits of those before. List it first.")
        started = False
        # Taken off as text, so a document has the tokens and the fingerprint that it would have without them.
        for piece in _pieces(_without_marks(_pieces(text.parts), *self._encoder.marks)):
            self._waiting += [piece] if started else [self._encoder.start, piece]
            started = True
            self._characters += len(piece) + 64  # Each piece has a cost of its own, however short.
            if self._characters >= CHARACTERS_AT_ONCE:
                self.flush()
            self.digest.update(data := piece.encode())
            yield len(data)
        if started:
            self._waiting.append(self._encoder.end)
            self.digest.update(b"\xff")  # No text holds this byte.

    def _add_tokens(self, tokens: Tokens) -> Iterator[int]:
        self.flush()
        most = np.iinfo(self.dtype).max
        for part in tokens.parts:
            for extreme in (int(part.min(initial=0)), int(part.max(initial=0))):
                if not 0 <= extreme <= most:
                    raise ValueError(f"{tokens.where} holds the token id {extreme}, but ids here are from 0 to {most}.")
            self.digest.update(part.astype("<u4").data)
            self._write(part.astype(self.dtype, copy=False))
            yield part.nbytes

    def flush(self) -> None:
        if self._waiting:
            texts = [item for item in self._waiting if isinstance(item, str)]
            encoded = iter(self._encoder(texts) if texts else [])
            parts = [next(encoded) if isinstance(item, str) else item for item in self._waiting]
            self._write(np.concatenate([[], *parts], dtype=self.dtype, casting="unsafe"))
            self._waiting, self._characters = [], 0

    def _write(self, tokens: NDArray[Any]) -> None:
        self._file.write(tokens.data)
        self.num_tokens += len(tokens)
        self.largest_id = int(tokens.max(initial=self.largest_id))
