"""Tokenises examples in batches, so that each answer follows exactly the tokens of its prompt."""

import bisect
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spola.arguments import argument
from spola.data.chat import Example
from spola.data.formats.records import Completion
from spola.data.text.affixes import common_prefix
from spola.data.text.long_texts import CHUNK, Chunk, encode_long
from spola.data.text.tokenizer import Encoder

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

Ids: TypeAlias = "array[int]"


class Encoded(NamedTuple):
    """An example's ids, and the tokens at which each of its answers starts and ends."""

    ids: NDArray[np.int32]
    spans: list[tuple[int, int]]


class _Edge(NamedTuple):
    """Where an answer starts or ends: in which piece of its text, and after which part of that piece."""

    piece: int
    before: str


class _Queued(NamedTuple):
    """An example as the first `kept` pieces of the one before it, and then `pieces`."""

    kept: int
    pieces: list[str]
    answers: list[tuple[_Edge, _Edge, str]]


def backend_of(tokenizer: "PreTrainedTokenizerBase") -> "Tokenizer":
    if not tokenizer.is_fast:
        raise ValueError(
            f"{type(tokenizer).__name__} cannot say which tokens are the answer's. Give a {argument('tokenizer')} that "
            "has a tokenizer.json, or data with 'input_ids' and 'labels'."
        )
    tokenizer("")  # This turns off any padding and truncation that tokenizer.json asks for.
    backend: Tokenizer = tokenizer.backend_tokenizer
    return backend


def encode_completions(encoder: Encoder, items: Sequence[Completion]) -> Iterator[Encoded]:
    """Prompt and completion are tokenised as one text, and a token that straddles them is the model's to write."""
    backend, end_mark = backend_of(encoder.tokenizer), encoder.tokenizer.eos_token
    texts = []
    for _, prompt, completion in items:
        has_end = end_mark and completion.rstrip().endswith(end_mark)
        texts.append(prompt + (completion.rstrip() if has_end else completion))
    short = iter(backend.encode_batch([text for text in texts if len(text) <= CHUNK], add_special_tokens=False))
    for item, text in zip(items, texts, strict=True):
        if len(text) <= CHUNK:
            encoding = next(short)
            ids, start = np.array(encoding.ids, np.int32), Chunk(0, encoding).tokens_before(len(item.prompt))
        else:
            ids, start = encode_long(backend, text, len(item.prompt))
        first = [] if ids[:1].tolist() == encoder.start else encoder.start
        last = [] if ids[start:][-1:].tolist() == encoder.end else encoder.end
        ids = np.concatenate([np.array(first, np.int32), ids, np.array(last, np.int32)])
        yield Encoded(ids, [(len(first) + start, len(ids))])


class ChatEncoder:
    """Queues examples, and then tokenises them together.

    A tokenizer first splits a text at its added tokens, and never joins across them. So texts are cut there, and a
    piece that recurs, such as a system prompt or an earlier turn, is tokenised once.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._backend = backend_of(tokenizer)
        self._marks = self._separating_marks(tokenizer)
        self._cuts = re.compile("|".join(map(re.escape, self._marks)) or "(?!)")
        self._longest_mark = max(map(len, self._marks), default=0)
        self._queue: list[_Queued] = []
        self._text, self._starts = "", [0]  # The last example that was queued, and where its pieces start.
        self._ids, self._offsets = array("i"), [0]  # The last that was tokenised, and where its pieces' ids start.

    def queue(self, example: Example) -> int:
        """Gives the number of characters that are now held for it."""
        text, starts = example.text, self._starts
        kept = max(bisect.bisect_right(starts, common_prefix(self._text, text) - self._longest_mark) - 1, 0)
        del starts[kept + 1 :]
        starts += [mark.start() for mark in self._cuts.finditer(text, starts[-1] + 1)]
        pieces = [text[start:end] for start, end in zip(starts[kept:], [*starts[kept + 1 :], len(text)], strict=True)]

        def edge(position: int) -> _Edge:
            piece = max(bisect.bisect_left(starts, position) - 1, 0)
            return _Edge(piece, text[starts[piece] : position])

        answers = [(edge(start), edge(end), text[start:end]) for start, end in example.spans]
        self._queue.append(_Queued(kept, pieces, answers))
        self._text = text
        return len(text) - starts[kept] + sum(len(start.before) for start, _, _ in answers)

    def encode(self) -> Iterator[Encoded]:
        """The examples that were queued, in order."""
        queue, self._queue = self._queue, []
        texts = {piece for example in queue for piece in example.pieces}
        texts.update(edge.before for example in queue for start, end, _ in example.answers for edge in (start, end))
        known = self._encode_all(texts)
        for kept, pieces, answers in queue:
            del self._offsets[kept + 1 :], self._ids[self._offsets[-1] :]
            for piece in pieces:
                self._ids += known[piece]
                self._offsets.append(len(self._ids))
            yield from self._label(answers, known)

    def _label(self, answers: list[tuple[_Edge, _Edge, str]], known: dict[str, Ids]) -> Iterator[Encoded]:
        ids, spans = self._ids, []
        for start, end, answer in answers:
            (first, prompt), (last, ending) = ((self._offsets[e.piece], known[e.before]) for e in (start, end))
            start_at, end_at = first + len(prompt), last + len(ending)
            if ids[first:start_at] == prompt and ids[last:end_at] == ending:
                spans.append((start_at, end_at))
                continue
            # The prompt's end merges with the answer's start. The model is given the prompt alone, so it must learn to
            # go on from those tokens. Later prompts hold the merged ones, and so belong to another example.
            own = ids[:first] + prompt + self._continuation(start.before, answer)
            yield Encoded(np.array(own, np.int32), [*spans, (start_at, len(own))])
            spans = []
        if spans:
            yield Encoded(np.array(ids[: spans[-1][1]], np.int32), spans)

    def _continuation(self, before: str, text: str) -> Ids:
        """The ids of a text that begins with a token of its own, without the space that a text's start may get."""
        before = before[-64:]
        prompt, joint = self._encode(before), self._encode(before + text)
        if joint[: len(prompt)] == prompt:
            return joint[len(prompt) :]
        meant = self._backend.decode(joint.tolist(), skip_special_tokens=False)
        for lead in ("", *self._marks[:1], "\n", "0", "."):
            lead_ids, ids = self._encode(lead), self._encode(lead + text)
            rest = ids[len(lead_ids) :]
            if ids[: len(lead_ids)] == lead_ids and self._backend.decode([*prompt, *rest], False) == meant:
                return rest
        return self._encode(text)

    def _encode_all(self, texts: set[str]) -> dict[str, Ids]:
        short = [text for text in texts if len(text) <= CHUNK]
        encodings = self._backend.encode_batch_fast(short, add_special_tokens=False)
        known = {text: array("i", encoding.ids) for text, encoding in zip(short, encodings, strict=True)}
        return known | {text: self._encode(text) for text in texts if len(text) > CHUNK}

    def _encode(self, text: str) -> Ids:
        if len(text) > CHUNK:
            return array("i", encode_long(self._backend, text)[0].tobytes())
        return array("i", self._backend.encode(text, add_special_tokens=False).ids)

    def _separating_marks(self, tokenizer: "PreTrainedTokenizerBase") -> list[str]:
        """The template's added tokens before which a text can be cut, and keep its ids."""
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        used = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
        endings = {mark[start:] for mark in added for start in range(1, len(mark))}

        def separates(mark: str) -> bool:
            # Another added token could begin before this one, and take its start.
            if mark[0].isspace() or any(mark[:end] in endings for end in range(1, len(mark) + 1)):
                return False
            if any(mark in other[1:] for other in added):
                return False
            return all(
                self._encode(left + mark + right) == self._encode(left) + self._encode(mark + right)
                for left in ("a", "a ", "a\n", mark)
                for right in ("b", " b", "")
            )

        return [mark for mark in added if mark in used and separates(mark)]
