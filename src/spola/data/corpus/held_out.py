"""Which records are held out. Each one's content decides alone, and stored runs depend on how: it must never change."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from spola.data.formats.records import Completion, Conversation, Item, Labelled, Text, Tokens

_PART = 1 << 20  # Bytes.


def choose_side(item: Item, share: float, scratch: IO[bytes]) -> tuple[bool, Item]:
    """Whether the item is held out, and the item again, whose parts may now lie in `scratch` until the next call.

    White space does not count, nor does more of a chat than its roles and words. So formats agree, and records that
    differ in little else fall on one side. A larger share holds all that a smaller one does.
    """
    digest = hashlib.sha256()
    if isinstance(item, Conversation):
        digest.update(json.dumps([[m["role"], _words(m.get("content") or "")] for m in item.messages]).encode())
    elif isinstance(item, Completion):
        digest.update(_words(item.prompt + item.completion).encode())
    elif isinstance(item, Labelled):
        digest.update(_content(item.ids))
    elif isinstance(item.parts, list):
        digest.update(b"".join(map(_content, item.parts)))
    else:
        item = _hash_file(item, digest, scratch)
    return int.from_bytes(digest.digest()[:8]) < share * 2**64, item


def _words(text: str) -> str:
    return "".join(text.split())


def _content(part: Any) -> bytes:
    return _words(part).encode() if isinstance(part, str) else bytes(part.astype("<u4").data)


def _hash_file(item: Text | Tokens, digest: Any, copy: IO[bytes]) -> Text | Tokens:
    """Reads a whole file into `digest`, and gives an item that reads it once more, from `copy`."""
    copy.seek(0)
    dtype, ends = None, [0]
    parts: Iterable[Any] = item.parts
    for part in parts:
        digest.update(_content(part))
        dtype = None if isinstance(part, str) else part.dtype
        copy.write(part.encode() if dtype is None else part.tobytes())
        if copy.tell() >= ends[-1] + _PART:
            ends.append(copy.tell())
    sizes = np.diff([*ends, copy.tell()]).tolist()
    copy.seek(0)
    again: Iterator[Any] = (
        data.decode() if dtype is None else np.frombuffer(data, dtype) for data in map(copy.read, sizes) if data
    )
    return item._replace(parts=again)
