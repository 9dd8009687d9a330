"""A chat template for the byte tokenizer, and conversations."""

import itertools
import json
import re
from importlib.util import find_spec
from pathlib import Path

from spola.data import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def chat(*contents):
    """The user's and the assistant's messages in turn."""
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


_TRL = find_spec("trl")  # The GPU's tests do without it.
_TEMPLATE_FILES = sorted(Path(_TRL.origin).with_name("chat_templates").glob("*.jinja")) if _TRL else []
REAL_TEMPLATES = {path.stem: path for path in _TEMPLATE_FILES}
_MARK = re.compile(
    r"<\|[\w:.-]+\|?>|<\w+\|>|<\uff5c[^<>\s\uff5c]+\uff5c>|\[/?[A-Z_]{3,}\]|\[gMASK\]|<(?:start|end)_of_\w+>"
    r"|<sop>|</?assistant>"
)


def real_tokenizer(name):
    """Bytes, and the marks that a model's template spells as special tokens."""
    tokenizer = chat_tokenizer(REAL_TEMPLATES[name].read_text())
    marks = sorted(set(_MARK.findall(tokenizer.chat_template)))
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": marks})
    return tokenizer


def marked(samples, tokenizer):
    """The text of each sample, with what is labelled in « and »."""
    texts = []
    for number in range(len(samples)):
        batch = samples.batch([number])
        tokens, labels = (rows[batch.positions >= 0].tolist() for rows in (batch.tokens, batch.labels))
        runs = itertools.groupby(zip(tokens, labels, strict=True), lambda pair: pair[1] >= 0)
        parts = [(is_labelled, tokenizer.decode([token for token, _ in run])) for is_labelled, run in runs]
        texts.append("".join(f"«{text}»" if is_labelled else text for is_labelled, text in parts))
    return texts
