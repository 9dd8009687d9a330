"""Checks that a template has printed each part of a conversation.

A short text such as "4" is found in almost any prompt. So the checks also run on a copy of the conversation in which
each text is a word that occurs nowhere else, once for all conversations of one shape.
"""

import itertools
import json
import re
from collections.abc import Hashable, Iterator, Mapping

from spola.data.chat.template import RenderError, Template
from spola.data.formats.messages import REASONING_FIELDS, Message, function_of
from spola.data.formats.records import Conversation
from spola.data.formats.values import from_json

_THINK_TAG = re.compile("(</?think>)")
_WORD = re.compile(r"[^\W_]+")
_OTHER_TEMPLATE = "take a template that prints it"


class DroppedError(RenderError):
    """The template runs, but its text lacks a part."""


def _is_printed(part: str, text: str) -> bool:
    """Whether `text` has `part`, or at least all its words: templates trim, indent and escape."""
    if text.rfind(part.strip()) >= 0:
        return True
    words = set(_WORD.findall(part))
    if not words:
        return json.dumps(part.strip())[1:-1] in text or json.dumps(part.strip(), ensure_ascii=False)[1:-1] in text
    return all(word in text or json.dumps(word)[1:-1] in text for word in words)


def check_message(message: Message, text: str, name: str, *, is_learnt: bool) -> None:
    """`text` is the message's own if it `is_learnt`. Otherwise it is a prompt, which may lack old reasoning."""
    content = message["content"]
    if message["role"] == "assistant" and "</think>" in content:
        *thoughts, content = content.split("</think>")
        parts = (part for thought in thoughts for part in thought.split("<think>"))
        if is_learnt and not all(_is_printed(part, text) for part in parts):
            raise _dropped(f"the reasoning before </think> in {name}", f"Remove it, or {_OTHER_TEMPLATE}")
    if not _is_printed(content, text):
        what = f"the content of {name} (role {message['role']!r})"
        if "tool_calls" in message:
            raise _dropped(f"{what}, beside its tool calls", f"Remove the content, or {_OTHER_TEMPLATE}")
        raise _dropped(what, f"Put it in a message that is printed, or {_OTHER_TEMPLATE}")
    if len(message) == 2:
        return
    for field in REASONING_FIELDS if is_learnt else ():
        if not _is_printed(message.get(field, ""), text):
            way_out = f"Turn thinking on in the template's arguments, move it into the content, or {_OTHER_TEMPLATE}"
            raise _dropped(f"the reasoning of {name} ({field!r})", way_out)
    for field in ("function_calls", "functions", "tools"):  # Some models' own forms.
        entries = from_json(message.get(field)) or []
        names = [_tool_parts(e) if isinstance(e, Mapping) else [str(e)] for e in _listed(entries)]
        if not all(_is_printed(part, text) for parts in names for part in parts):
            raise _dropped(f"{field!r} of {name}", f"Use 'tool_calls' and the record's 'tools', or {_OTHER_TEMPLATE}")
    for number, call in enumerate(message.get("tool_calls", ()), 1):
        function = function_of(call)
        if not all(_is_printed(part, text) for part in (function["name"], *_strings(_arguments(function)))):
            remedy = "Give each call a message of its own" if number > 1 else "Write the call in the content"
            raise _dropped(f"tool call {number} of {name}", f"{remedy}, or {_OTHER_TEMPLATE}")


def check_tools_and_documents(template: Template, conversation: Conversation, prompt: str) -> None:
    """`prompt` is that of the first answer. What its messages spell out themselves need not be printed again."""
    messages = conversation.messages[: conversation.answers[0]]
    adapted = [template.adapt(message) for message in messages]
    for field, entries in (("tools", conversation.tools), ("documents", conversation.documents)):
        if not entries:
            continue
        try:
            others = {"tools": conversation.tools, "documents": conversation.documents, field: None}
            is_used = template.render(adapted, True, **others) != prompt
        except RenderError:
            is_used = True
        for number, entry in enumerate(entries, 1):
            parts = _tool_parts(entry) if field == "tools" else _document_parts(entry)
            if is_used:
                is_there = all(_is_printed(part, prompt) for part in parts)
            else:
                is_there = any(all(part in message["content"] for part in parts) for message in messages)
            if not is_there:
                way_out = f"Write it in a message, remove {field!r}, or {_OTHER_TEMPLATE}"
                raise _dropped(f"entry {number} of {field!r}", way_out)


def shape_of(conversation: Conversation) -> Hashable:
    """The same for conversations that differ only in their words."""
    messages = tuple(
        (message["role"], bool(message["content"].strip()), "</think>" in message["content"], _fields_of(message))
        for message in conversation.messages
    )
    return messages, tuple(conversation.answers), bool(conversation.tools), bool(conversation.documents)


def with_unique_words(conversation: Conversation) -> Conversation:
    words = (f"Part{number}Text" for number in itertools.count())

    def replaced(text: str) -> str:
        parts = _THINK_TAG.split(text)
        return "".join(part if _THINK_TAG.fullmatch(part) or not part.strip() else next(words) for part in parts)

    def replaced_call(call: Message) -> Message:
        function = {**function_of(call), "name": next(words), "arguments": {"key": next(words)}}
        return call | {"function": function} if "function" in call else function

    messages = []
    for message in conversation.messages:
        thoughts = {message[field]: replaced(message[field]) for field in REASONING_FIELDS if field in message}
        copy = message | {field: thoughts[message[field]] for field in REASONING_FIELDS if field in message}
        if "tool_calls" in message:
            copy["tool_calls"] = [replaced_call(call) for call in message["tool_calls"]]
        messages.append(copy | {"content": replaced(message["content"])})
    return conversation._replace(messages=messages)


def _dropped(what: str, way_out: str) -> DroppedError:
    return DroppedError(f"the chat template drops {what}. {way_out}.")


def _fields_of(message: Message) -> Hashable:
    if len(message) == 2:
        return None
    return tuple(key for key, value in message.items() if value), tuple(map(tuple, message.get("tool_calls", ())))


def _arguments(function: Mapping[str, object]) -> object:
    return from_json(from_json(function.get("arguments") or {}))


def _strings(value: object) -> Iterator[str]:
    """The keys and the texts at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in itertools.chain(value, value.values()) if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _tool_parts(tool: Mapping[str, object]) -> list[str]:
    """Its name, its description, and the names of its parameters."""
    function = function_of(tool)
    parts = [function[key] for key in ("name", "description") if isinstance(function.get(key), str)]
    match function.get("parameters") or function.get("input_schema"):
        case {"properties": dict(properties)}:
            parts += properties
    return parts


def _document_parts(document: Message) -> list[str]:
    """Its text, under whichever name. Titles and ids only label it."""
    text = document.get("text")
    return [text if isinstance(text, str) else max(_strings(list(document.values())), key=len, default="")]
