"""Tokenises a long text in overlapping chunks. A tokenizer needs some hundred bytes for each character it is given."""

import bisect
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

CHUNK = 1 << 16  # Characters.
_OVERLAP = 3 << 10
_SHIFTS = 32


class Chunk(NamedTuple):
    start: int
    encoding: "Encoding"

    def span(self, token: int) -> tuple[int, int]:
        first, last = self.encoding.token_to_chars(token) or (0, 0)
        return self.start + first, self.start + last

    def tokens_before(self, position: int) -> int:
        """The number of tokens that end at that character or earlier."""
        return bisect.bisect_right(range(len(self.encoding)), position, key=lambda token: self.span(token)[1])


def encode_long(tokenizer: "Tokenizer", text: str, position: int = 0) -> tuple[NDArray[np.int32], int]:
    """The ids of the whole text, and how many of them end before the character `position`."""
    parts, before = [], 0
    for chunk, first, last in _chunks(tokenizer, text):
        parts.append(np.array(chunk.encoding.ids[first:last], np.int32))
        before += min(max(chunk.tokens_before(position), first), last) - first
    return np.concatenate(parts), before


def _chunks(tokenizer: "Tokenizer", text: str) -> Iterator[tuple[Chunk, int, int]]:
    """Each chunk, and the range of its tokens that are the whole text's.

    A chunk's edges disturb only the tokens near them. Two chunks are joined where they give the same tokens at the
    same characters, all through the middle third of their overlap. For BPE that is exact: a sequence is a text's
    encoding if each two neighbours in it are the encoding of their own text.
    """

    def encode(start: int, end: int) -> Chunk:
        return Chunk(start, tokenizer.encode(text[start:end], add_special_tokens=False))

    left, first, end = encode(0, CHUNK), 0, CHUNK
    while end < len(text):
        seam = end - 2 * _OVERLAP // 3
        last, expected = _tokens_from(left, seam)
        start = left.span(left.tokens_before(end - _OVERLAP))[0] if expected else 0
        # In a run of one letter, or of digits, the tokens depend on where counting starts.
        for shift in range(_SHIFTS if expected else 0):
            if _tokens_from(encode(max(start - shift, 0), end), seam)[1] == expected:
                right = encode(max(start - shift, 0), end + CHUNK)
                following, found = _tokens_from(right, seam)
                if found == expected:
                    yield left, first, last
                    left, first, end = right, following, end + CHUNK
                    break
        else:
            end += end - left.start
            left = encode(left.start, end)
    yield left, first, len(left.encoding)


def _tokens_from(chunk: Chunk, seam: int) -> tuple[int, list[tuple[int, tuple[int, int]]]]:
    """The place of the first token after the seam, and the ids and characters of those in the next third."""
    first, last = chunk.tokens_before(seam), chunk.tokens_before(seam + _OVERLAP // 3)
    return first, list(zip(chunk.encoding.ids[first:last], map(chunk.span, range(first, last)), strict=True))
