"""Makes a transformers tokenizer of a lone tokenizer.json, which does not say what its special tokens are for."""

from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, TokenizersBackend

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[eos]", "<|im_end|>")


def read_tokenizer_file(path: str, original: PreTrainedTokenizerBase | None = None) -> PreTrainedTokenizerBase:
    """The tokenizer in a file. `original` is the model's own, whose roles and chat template carry over if they fit.

    Failing that, the start and end tokens are those that the file puts around a text, or the end token is the first of
    `_END_TOKENS` among its added tokens. There may be none.
    """
    try:
        backend = Tokenizer.from_str(Path(path).read_text(encoding="utf-8-sig"))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ValueError(f"{path} cannot be read as a tokenizer.json: {error}. Give one, or a folder.") from error
    backend.no_padding()
    backend.no_truncation()
    tokenizer = TokenizersBackend(tokenizer_object=backend, **_own_roles(backend))
    if original is not None and backend.token_to_id(original.eos_token or "") is not None:
        for role in ("bos_token", "eos_token", "pad_token", "unk_token"):
            if backend.token_to_id(token := getattr(original, role) or "") is not None:
                setattr(tokenizer, role, token)
        if original.get_added_vocab().keys() <= backend.get_vocab().keys():
            tokenizer.chat_template = original.chat_template
    return tokenizer


def _own_roles(backend: Tokenizer) -> dict[str, str]:
    added = {token.content.lower(): token.content for token in backend.get_added_tokens_decoder().values()}
    roles = {}
    if ends := [added[name] for name in _END_TOKENS if name in added]:
        roles["eos_token"] = ends[0]
    probe = backend.encode("a")
    if 0 in probe.special_tokens_mask:
        for role, place in (("bos_token", 0), ("eos_token", -1)):
            if probe.special_tokens_mask[place]:
                roles[role] = probe.tokens[place]
    return roles
