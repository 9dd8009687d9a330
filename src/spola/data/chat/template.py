"""One compiled chat template, and what trial conversations show of how it wants messages and ends answers."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from spola.compat.transformers_models import compile_chat_template
from spola.data.formats.messages import REASONING_FIELDS, Message, function_of, reasoning_of
from spola.data.formats.values import from_json
from spola.data.text.affixes import common_prefix

_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)

_QUESTION = {"role": "user", "content": "TrialQuestion"}
_ANSWER = {"role": "assistant", "content": "TrialAnswer"}
_RESULT = {"role": "tool", "content": "TrialResult", "name": "trial", "tool_call_id": "trial0001"}
_ARGUMENTS = {"key": "TrialValue"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "trial", "description": "A trial.", "parameters": _SCHEMA}}]


class RenderError(ValueError):
    """The template cannot give a conversation's text, or leaves a part of it out."""


class Template:
    """A template's `source` with its `variables`. `marks` says of each added token whether it is special."""

    def __init__(self, source: str, variables: Mapping[str, Any], marks: Mapping[str, bool]) -> None:
        # apply_chat_template copies the messages and the tools several times over at each call.
        try:
            self._render: Callable[..., str] = compile_chat_template(source).render
        except Exception as error:
            raise ValueError(f"The chat template is not valid Jinja: {error}") from error
        self._variables, self._marks = variables, marks

    def render(self, messages: Sequence[Message], prompts: bool, tools: object = None, documents: object = None) -> str:
        """The text of messages that `adapt` gave, and if it `prompts`, the opening of the next answer."""
        try:
            return self._render(
                self._variables, messages=messages, add_generation_prompt=prompts, tools=tools, documents=documents
            )
        except Exception as error:  # A template is a program, and can fail as any does.
            raise RenderError(
                f"the chat template fails on this: {str(error).rstrip('.')}. Change that, or take another template."
            ) from error

    def adapt(self, message: Message) -> Message:
        """The message with its reasoning, arguments and content in the form that this template reads."""
        if message["role"] == "assistant" and (len(message) > 2 or "</think>" in message["content"]):
            message = self._with_reasoning(message)
            if "tool_calls" in message:
                message = message | {"tool_calls": [self._with_arguments(call) for call in message["tool_calls"]]}
        return _in_parts(message) if self._needs_parts else message

    def ended(self, answer: str, calls_tools: bool) -> str:
        """The answer up to and with the token at which the model should stop, if the tokenizer has any."""
        answer = answer.removesuffix(self._standing_prompt)
        if self._next_mark:
            return answer + (self._next_mark_after_calls if calls_tools else self._next_mark)
        end_token = str(self._variables.get("eos_token", ""))
        # If the template ends nothing itself, a special token at an answer's end is one of the answer's words.
        stops = self.stops if self.end_mark or calls_tools or not end_token else end_token
        if (stripped := answer.rstrip()).endswith(stops):
            return stripped  # The model never writes the line break after the mark that it stops at.
        return answer + end_token

    @cached_property
    def stops(self) -> tuple[str, ...]:
        """The marks that an answer may end in."""
        closing = (self._closing or "").rstrip()
        is_stop = (
            (mark, is_special or closing.endswith(mark) or self._next_mark == mark)
            for mark, is_special in self._marks.items()
        )
        return tuple(mark for mark, stops in is_stop if stops)

    @cached_property
    def end_mark(self) -> str:
        """The one that ends a plain answer. It is empty if the template leaves that to the tokenizer's end token."""
        closing = (self._closing or "").removesuffix(self._standing_prompt).rstrip()
        return self._next_mark or max(filter(closing.endswith, self.stops), key=len, default="")

    @cached_property
    def cuts_reasoning(self) -> bool:
        """Whether it takes <think> out of even the last answer, as a template that is meant for prompts alone does."""
        text = self._trial(_QUESTION, _ANSWER | {"content": "<think>TrialThought</think>TrialAnswer"})
        return "TrialAnswer" in text and "TrialThought" not in text and not self._needs_reasoning_field

    def _with_reasoning(self, message: Message) -> Message:
        reasoning = reasoning_of(message)
        if not reasoning and "</think>" in message["content"]:
            # An empty field would keep some templates from looking in the content.
            message = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
            if (inline := _INLINE_REASONING.fullmatch(message["content"])) and self._needs_reasoning_field:
                reasoning, message["content"] = inline[1].strip(), inline[2].lstrip()
        return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message

    def _with_arguments(self, call: Message) -> Message:
        function = dict(function_of(call))
        arguments = from_json(from_json(function.get("arguments") or {}))  # Some sets have encoded them twice.
        if isinstance(arguments, str):
            if not self._takes_text_arguments:
                raise RenderError(
                    f"the arguments of the call of {function['name']!r} are {arguments[:80]!r}, but the chat "
                    "template needs a JSON object. Correct them."
                )
        elif not self._takes_object_arguments and self._takes_text_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function["arguments"] = arguments
        return call | {"function": function} if isinstance(call.get("function"), Mapping) else function

    def _trial(self, *messages: Message, prompts: bool = False, in_parts: bool | None = None) -> str:
        """The text of a made-up conversation, or none if the template refuses it."""
        if self._needs_parts if in_parts is None else in_parts:
            messages = tuple(map(_in_parts, messages))
        for tools in (None, _TOOLS):
            with contextlib.suppress(RenderError):
                return self.render(list(messages), prompts, tools)
        return ""

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates for text and images may take content only as a list."""
        plain, in_parts = (self._trial(_QUESTION, _ANSWER, in_parts=choice) for choice in (False, True))
        return "TrialAnswer" not in plain and "TrialAnswer" in in_parts

    @cached_property
    def _needs_reasoning_field(self) -> bool:
        """Whether the template prints a field of reasoning, and would print <think> in the content otherwise."""
        for answer in (_ANSWER, self._trial_call | {"content": ""}):
            in_field = self._trial(_QUESTION, answer | dict.fromkeys(REASONING_FIELDS, "TrialThought"))
            inline = self._trial(_QUESTION, answer | {"content": f"<think>TrialThought</think>{answer['content']}"})
            if "TrialThought" in in_field:
                return "".join(in_field.split()) != "".join(inline.split())
        return False

    @cached_property
    def _takes_object_arguments(self) -> bool:
        text = self._trial(_QUESTION, _call(_ARGUMENTS))
        return "TrialValue" in text and str(_ARGUMENTS) not in text

    @cached_property
    def _takes_text_arguments(self) -> bool:
        text, spelt = self._trial(_QUESTION, _call(json.dumps(_ARGUMENTS))), json.dumps(_ARGUMENTS)
        return spelt in text and f"{{{spelt}}}" not in text

    @cached_property
    def _trial_call(self) -> Message:
        return _call(_ARGUMENTS if self._takes_object_arguments else json.dumps(_ARGUMENTS))

    @cached_property
    def _closing(self) -> str | None:
        """What follows the words of a last answer."""
        _, found, closing = self._trial(_QUESTION, _ANSWER).rpartition("TrialAnswer")
        return closing if found else None

    @cached_property
    def _standing_prompt(self) -> str:
        """The opening of a further answer, which some templates print whether or not they are asked to."""
        closing = (self._closing or "").lstrip()
        after_stop = closing.removeprefix(self._first_mark(closing))
        is_opening = after_stop != closing and self._trial(_QUESTION, prompts=True).endswith(after_stop)
        return after_stop if is_opening and after_stop.strip() else ""

    @cached_property
    def _next_mark(self) -> str:
        """Where nothing closes an answer, the mark that opens the user's turn ends it."""
        if self._closing is None or self._closing.strip():
            return ""
        return self._first_mark(self._trial(_QUESTION, _ANSWER, _QUESTION).rpartition("TrialAnswer")[2].lstrip())

    @cached_property
    def _next_mark_after_calls(self) -> str:
        before, after = (self._trial(_QUESTION, self._trial_call, *more) for more in ((), (_RESULT,)))
        return self._first_mark(after[common_prefix(before, after) :].lstrip()) or self._next_mark

    def _first_mark(self, text: str) -> str:
        return max((mark for mark in self._marks if text.startswith(mark) and mark.strip()), key=len, default="")


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _call(arguments: object) -> Message:
    call = {"id": "trial0001", "type": "function", "function": {"name": "trial", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
