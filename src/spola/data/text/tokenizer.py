"""The byte tokenizer, and what the corpus needs of any tokenizer."""

import hashlib
import json
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHARACTERS_AT_ONCE = 1 << 18


def byte_tokenizer() -> "PreTrainedTokenizerBase":
    """A transformers tokenizer of 256 ids, one for each byte of UTF-8. Byte 0 ends a document, and pads.

    Example:
        from spola.data import byte_tokenizer

        assert byte_tokenizer().encode("Aé") == [65, 195, 169]
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import TokenizersBackend

    # ByteLevel spells a printable byte as itself, and the others, in order, as the characters from 256 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= 256)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    letters[0] = "\0"  # A special token is matched in the raw text, where byte 0's stand-in is an ordinary letter.
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return TokenizersBackend(tokenizer_object=tokenizer, eos_token="\0", pad_token="\0")


# Tokenizers with one vocabulary can still differ in merges, normalisation and splitting. This text shows how.
_PROBE = (
    "  The QUICK brown fox's 1234567 jumps, didn't they?!\n\n"
    "\tdef f(x_y):  return x_y ** 2.50  # internationalisation\r\n"
    "Café Cafe\u0301 \ufb01ne \uff21 Straße Привет мир 你好世界 こんにちは مرحبا नमस्ते 🙂 \u00a0end "
)


class Encoder:
    """Turns text into ids. A document is `start`, its text's ids, then `end`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.start: list[int] = [bos] if tokenizer.encode("a")[:1] == [bos] else []
        self.end: list[int] = [] if eos is None else [eos]
        self.marks = self._spelling(self.start), self._spelling(self.end)
        """How a text spells `start` and `end`. Empty for one that there is none of, or that no text gives."""
        vocabulary = sorted(tokenizer.get_vocab().items())
        probe = tokenizer.encode(_PROBE, add_special_tokens=False, verbose=False)
        self.dtype = np.dtype("<u2" if max(index for _, index in vocabulary) < 2**16 else "<u4")
        self._reads_bytes = len(vocabulary) == 256 and probe == list(_PROBE.encode())
        # Behaviour, not files: those are spelt anew by each release of transformers, and name where they were read.
        behaviour = json.dumps([vocabulary, probe, self.start, self.end])
        self.fingerprint = hashlib.sha256(behaviour.encode()).hexdigest()[:32]

    @property
    def special_tokens(self) -> str:
        """What a template and the labelling see of the tokenizer, beyond what `fingerprint` covers."""
        added = sorted((number, repr(token)) for number, token in self.tokenizer.added_tokens_decoder.items())
        return repr([sorted(self.tokenizer.special_tokens_map.items()), added])

    def _spelling(self, ids: list[int]) -> str:
        text = "".join(self.tokenizer.convert_ids_to_tokens(ids))
        return text if text and self.tokenizer.encode(text, add_special_tokens=False) == ids else ""

    def __call__(self, texts: list[str]) -> list[NDArray[np.unsignedinteger]]:
        if self._reads_bytes:
            return [np.frombuffer(text.encode(), np.uint8).astype(self.dtype) for text in texts]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(ids, self.dtype) for ids in encoded["input_ids"]]
