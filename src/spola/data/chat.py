"""Renders a conversation with the model's chat template, and finds the answers in the text."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from spola.data.records import Conversation, RecordError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Spans = list[tuple[int, int]]
"""Where the answers start and end, in characters."""

_TODAY = datetime(2025, 1, 1)


@lru_cache
def _dated(template: str) -> str:
    """Some templates print today's date, which would give a resumed run, or another host, other tokens."""
    return re.sub(
        r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: json.dumps(_TODAY.strftime(call[2])), template
    )


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", variables: Mapping[str, Any] | None = None) -> None:
        self._variables = dict(variables or {})
        self._tokenizer = tokenizer
        self._marks = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)

    def render(self, conversation: Conversation) -> Iterator[tuple[str, Spans]]:
        """Texts in which each answer follows exactly the prompt that the model would be given for it.

        That is one text, unless the template rewrites earlier turns, as those that drop old reasoning do. Then an
        answer whose prompt is not the text so far starts another.
        """
        text, spans = "", Spans()
        for place in conversation.answers:
            prompt, whole = self._apply(conversation, place, True), self._apply(conversation, place + 1, False)
            if spans and not whole.startswith(text):
                yield text, spans
                spans = []
            start = len(prompt if whole.startswith(prompt) else os.path.commonprefix([prompt, whole]))  # noqa: RUF071
            # The model stops at the mark that ends its turn, and so never writes the line break after it.
            text = whole.rstrip() if whole.rstrip().endswith(self._marks) else whole
            if start >= len(text):
                raise RecordError(f"{conversation.where}: the chat template does not print message {place + 1}.")
            spans.append((start, len(text)))
        yield text, spans

    def _apply(self, conversation: Conversation, messages: int, prompts: bool) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(
                f"{conversation.where} is a conversation, but the model has no chat template. Take its instruct "
                "version or that one's --tokenizer, give a --chat-template, or use 'prompt' and 'completion'."
            )
        try:
            text = self._tokenizer.apply_chat_template(
                conversation.messages[:messages],
                tools=conversation.tools,
                add_generation_prompt=prompts,
                tokenize=False,
                documents=conversation.documents,
                **self._variables | (conversation.template_args or {}),
                chat_template=_dated(self._tokenizer.get_chat_template(tools=conversation.tools)),
            )
        except Exception as error:  # A template is a program, and can fail as any does.
            raise RecordError(f"{conversation.where}: the chat template fails on this: {error}") from error
        return str(text)
