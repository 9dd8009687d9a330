"""Turns prompts, typed or in a file, into tokens, before any weight is read."""

import reprlib
import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from spola.arguments import template_arguments
from spola.data.chat import ChatTemplate
from spola.data.formats.compression import decompressed, naming_failures
from spola.data.formats.json_records import read_values
from spola.data.formats.records import RecordError, read_conversation
from spola.data.formats.values import as_list, as_text
from spola.generate.settings import Settings
from spola.generate.source import ModelFiles
from spola.terminal import say

_EXAMPLE = 'Give a line such as {"prompt": "Hello"} for each prompt.'
_FOR_ALL = ("max_tokens", "max_new_tokens", "temperature", "top_k", "top_p", "stop")


class Prompt(NamedTuple):
    tokens: list[int]
    seed: int
    labels: dict[str, Any]
    """What its line of output repeats."""


class Prompter:
    def __init__(self, source: ModelFiles, settings: Settings) -> None:
        self._source, self._settings, self._warned = source, settings, 0
        self._template = ChatTemplate(source.tokenizer, template_arguments(settings.template_args), datetime.now())

    def read_file(self, path: str) -> list[Prompt]:
        name = "standard input" if path == "-" else path
        with (
            naming_failures(name),
            nullcontext(sys.stdin.buffer) if path == "-" else Path(path).expanduser().open("rb") as raw,
            decompressed(raw, path, name) as (stream, _),
        ):
            values, place = read_values(stream, name)
            records = list(values)
        if not records:
            raise ValueError(f"{name} has no prompts. {_EXAMPLE}")
        return self.read_records(records, place)

    def read_records(self, records: Iterable[tuple[int, object]], place: str) -> list[Prompt]:
        return [self.read(f"{place} {number}", record) for number, record in records]

    def read(self, where: str, record: object) -> Prompt:
        if isinstance(record, RecordError):
            raise RecordError(f"{record} {_EXAMPLE}" if "JSON" in str(record) else str(record))
        given = [
            name
            for name in ("prompt", "messages", "conversations")
            if isinstance(record, Mapping) and record.get(name) is not None
        ]
        if not isinstance(record, Mapping) or len(given) != 1:
            raise ValueError(f"{where}: {reprlib.repr(record)} must be an object with either 'prompt' or 'messages'.")
        seed = self._settings.seed if record.get("seed") is None else record["seed"]
        if (own := next((name for name in _FOR_ALL if record.get(name) is not None), None)) is not None:
            raise ValueError(f"{where} has {own!r}, but all prompts are decoded alike. Take it out of the line.")
        seed = int(seed) if type(seed) is float and seed.is_integer() else seed  # As pandas writes a column with gaps.
        if type(seed) is not int or not 0 <= seed < 1 << 64:
            raise ValueError(f"{where}: 'seed' is {reprlib.repr(seed)}, but it must be an integer from 0 to 2**64 - 1.")
        try:
            text, is_chat = self._text(where, record, given[0])
        except RecordError:
            raise
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
        return Prompt(self._tokens(where, text, is_chat), seed, {"id": record["id"]} if "id" in record else {})

    def _text(self, where: str, record: Mapping[str, Any], field: str) -> tuple[str, bool]:
        settings, value = self._settings, record[field]
        if field == "prompt" and not isinstance(value, list):
            value = as_text("'prompt'", value)
            if not (settings.chat or record.get("system") or settings.system is not None or settings.template_args):
                return value, False
            value = [{"role": "user", "content": value}]
        if not self._source.tokenizer.chat_template:
            raise ValueError(f"a chat needs a chat template, but {settings.model} has none. Give plain text.")
        if not (messages := as_list(repr(field), value)):
            raise ValueError(f"{field!r} is empty.")
        chat = read_conversation(where, [*messages, {"role": "assistant", "content": ""}], record, len(messages))
        if chat.messages[-2]["role"] == "assistant":
            raise ValueError("the last message is the assistant's, so there is nothing to answer. Take it out.")
        opening = [{"role": "system", "content": settings.system}] * (settings.system is not None)
        own = (
            chat.messages[:-1] if chat.messages[0]["role"] in ("system", "developer") else opening + chat.messages[:-1]
        )
        text = self._template.prompt(chat._replace(messages=own))
        for warning in list(self._template.warnings)[self._warned :]:
            say(warning)
            self._warned += 1
        return text, True

    def _tokens(self, where: str, text: str, is_chat: bool) -> list[int]:
        source = self._source
        tokenizer, config = source.tokenizer, source.config.get_text_config()
        tokens: list[int] = tokenizer(text, add_special_tokens=not is_chat, verbose=False).input_ids
        if not tokens:
            if tokenizer.bos_token_id is None:
                raise ValueError(f"{where} is empty, and this model has no token that begins a text. Give some text.")
            tokens = [tokenizer.bos_token_id]
        if max(tokens) >= max(config.vocab_size, source.vocabulary):
            raise ValueError(
                f"{where} has the token id {max(tokens)}, but the model's vocabulary holds {config.vocab_size}. "
                f"Save the model's own tokenizer in {self._settings.model}."
            )
        if len(tokens) >= source.positions:
            raise ValueError(
                f"{where} has {len(tokens)} tokens, but the model has only {source.positions} positions. Shorten it."
            )
        return tokens
