"""Writes examples to the cache as tokens, with those of their answers labelled."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from spola.data.chat import ChatTemplate
from spola.data.corpus.examples import TOKEN
from spola.data.corpus.packing import INDEX
from spola.data.formats.records import Completion, Conversation, Labelled
from spola.data.text.encoding import ChatEncoder, Encoded, encode_completions
from spola.data.text.tokenizer import CHARACTERS_AT_ONCE, Encoder


class ExampleWriter:
    """Tokenises examples in batches, and appends them to a file of tokens and to its index.

    After the last `flush`, `stop_ids` holds the tokens that end answers, and `warnings` what the user should know.
    """

    dtype = TOKEN

    def __init__(
        self, tokens: IO[bytes], index: IO[bytes], encoder: Encoder, template_args: Mapping[str, Any] | None = None
    ) -> None:
        self._tokens, self._index, self._encoder = tokens, index, encoder
        self._template = ChatTemplate(encoder.tokenizer, template_args)
        self._marks = set(encoder.tokenizer.added_tokens_decoder)
        self._kind: type | None = None  # Of the items that wait.
        self._completions: list[Completion] = []
        self._characters = 0
        self._unanswered, self._first_unanswered = 0, ""
        self.digest = hashlib.sha256()
        self.num_tokens = self.largest_id = 0
        self.stop_ids: set[int] = set()

    @property
    def warnings(self) -> list[str]:
        unanswered = (
            f"{self._first_unanswered}: the messages after the last answer are left out, since nothing is learnt from "
            f"them. Conversations that end so: {self._unanswered:,}."
        )
        return [*self._template.warnings, *([unanswered] if self._unanswered else [])]

    def add(self, item: Conversation | Completion | Labelled) -> Iterator[int]:
        """Yields about the bytes of each piece that it takes. A RecordError comes before any of the item is written."""
        if type(item) is not self._kind:
            self.flush()
        if isinstance(item, Labelled):
            self._write(item.ids, item.labelled)
            yield item.ids.nbytes
        elif isinstance(item, Completion):
            self._kind = Completion
            self._completions.append(item)
            yield self._count(len(item.prompt) + len(item.completion))
        else:
            examples = self._template.examples(item)
            if item.answers[-1] + 1 < len(item.messages):
                self._unanswered, self._first_unanswered = self._unanswered + 1, self._first_unanswered or item.where
            for example in examples:
                self._kind = Conversation
                yield self._count(self._chats.queue(example))

    def flush(self) -> None:
        if self._kind is Completion:
            self._write_all(encode_completions(self._encoder, self._completions))
        elif self._kind is Conversation:
            self._write_all(self._chats.encode())
        self._kind, self._completions, self._characters = None, [], 0

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._encoder.tokenizer)

    def _count(self, characters: int) -> int:
        self._characters += characters + 64  # Each example has a cost of its own, however short.
        if self._characters >= CHARACTERS_AT_ONCE:
            self.flush()
        return characters

    def _write_all(self, examples: Iterable[Encoded]) -> None:
        for ids, spans in examples:
            labelled = np.zeros(len(ids), bool)
            for start, end in spans:
                labelled[start:end] = True
                if start < end and (last := int(ids[end - 1])) in self._marks:
                    self.stop_ids.add(last)
            self._write(ids, labelled)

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
