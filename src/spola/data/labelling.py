"""Tokenises examples, and labels the tokens of their answers."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from spola.data.chat import ChatTemplate, Spans
from spola.data.examples import TOKEN
from spola.data.packing import INDEX
from spola.data.records import Completion, Conversation, Labelled
from spola.data.tokenizer import CHARACTERS_AT_ONCE, Encoder


class ExampleWriter:
    """Tokenises examples in batches, and appends them to a file of tokens and to its index."""

    dtype = TOKEN

    def __init__(
        self, tokens: IO[bytes], index: IO[bytes], encoder: Encoder, template_args: Mapping[str, Any] | None = None
    ) -> None:
        self._tokens, self._index, self._encoder = tokens, index, encoder
        self._template = ChatTemplate(encoder.tokenizer, template_args)
        self._waiting: list[tuple[str, Spans, bool]] = []  # And whether the text still lacks its start and end tokens.
        self._characters = 0
        self.digest = hashlib.sha256()
        self.num_tokens = self.largest_id = 0
        self.stop_ids: set[int] = set()
        self.warnings: list[str] = []

    def add(self, item: Conversation | Completion | Labelled) -> Iterator[int]:
        """Yields about the bytes of each piece that it takes. A RecordError comes before any of the item is written."""
        if isinstance(item, Labelled):
            self.flush()
            self._write(item.ids, item.labelled)
            yield item.ids.nbytes
            return
        if isinstance(item, Completion):
            text = item.prompt + item.completion
            texts = [(text, [(len(item.prompt), len(text))] if item.completion else [])]
        else:
            texts = list(self._template.render(item))
        for text, spans in texts:
            self._waiting.append((text, spans, isinstance(item, Completion)))
            self._characters += len(text) + 64
            if self._characters >= CHARACTERS_AT_ONCE:
                self.flush()
            yield len(text)

    def flush(self) -> None:
        encoded = self._encoder.with_offsets([text for text, _, _ in self._waiting]) if self._waiting else []
        for (_, spans, is_bare), (ids, offsets) in zip(self._waiting, encoded, strict=True):
            labelled = np.zeros(len(ids), bool)
            for start, end in spans:  # A token that straddles an answer's start is the model's to write.
                labelled |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
            if is_bare:
                first, last = self._encoder.start, self._encoder.end
                ids = np.array([*first, *ids.tolist(), *last], np.int64)
                labelled = np.array([False] * len(first) + labelled.tolist() + [True] * len(last), bool)
            if labelled[-1:].any() and ids[-1] in self._encoder.tokenizer.all_special_ids:
                self.stop_ids.add(int(ids[-1]))
            self._write(ids, labelled)
        self._waiting, self._characters = [], 0

    def _write(self, ids: NDArray[Any], labelled: NDArray[np.bool_]) -> None:
        labelled[:1] = False  # Nothing comes before an example's first token to predict it from.
        first_label = int(labelled.argmax()) if labelled.any() else len(ids)
        entry = np.array([(self.num_tokens, len(ids), first_label)], INDEX).tobytes()
        coded = np.where(labelled, ids, ~ids).astype(TOKEN).tobytes()
        for file, data in ((self._index, entry), (self._tokens, coded)):
            file.write(data)
            self.digest.update(data)
        self.num_tokens += len(ids)
        self.largest_id = int(ids.max(initial=self.largest_id))
