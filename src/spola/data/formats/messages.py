"""Brings the messages of OpenAI's, ShareGPT's and Alpaca's forms into the one that chat templates take."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from spola.data.formats.values import as_list, as_object, as_text, from_json

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")

_OF_A_CALL = {"id", "call_id", "index", "type", "function", "name"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # As OpenAI, Llama, LangChain and Anthropic call them.
_OF_A_TEXT_PART = {"type", "text", "annotations", "cache_control"}
_SHAREGPT_ROLES = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "human": "user",
}


def read_message(what: str, message: object) -> Message:
    """A message with a known `role`, text as its `content`, and no empty `tool_calls`. Other fields are kept."""
    if not isinstance(message, Mapping):
        raise ValueError(f'{what} is {reprlib.repr(message)}, not an object with "role" and "content".')
    fields = {key: value for key, value in message.items() if value is not None}
    if "role" not in fields and "from" in fields:
        fields = _from_sharegpt(what, fields)
    if len(fields) > 2 or "content" not in fields:
        _read_optional_fields(what, fields)
    for name in ("role", "content"):
        if name not in fields:
            raise ValueError(f"{what} has no {name!r}, only {list(fields)}. It needs 'role' and 'content'.")
    if fields["role"] == "function":  # OpenAI's earlier name for a tool.
        fields["role"] = "tool"
    if fields["role"] not in ROLES:
        raise ValueError(f"{what} has the role {fields['role']!r}, but the roles are {', '.join(ROLES)}.")
    content = fields["content"]
    if fields["role"] == "tool" and not isinstance(content, str) and not _is_in_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content = _join_parts(what, content, fields)
    fields["content"] = as_text(f"the content of {what}", content)
    return fields


def alpaca_messages(record: Mapping[str, Any]) -> list[Message]:
    """The pairs of `history`, then `instruction` and `input` on a line each, and `output` as the answer."""
    messages: list[Message] = []
    for pair in as_list("'history'", record.get("history") or []):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"'history' holds {reprlib.repr(pair)}, but must hold pairs of a question and its answer.")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    parts = [as_text(repr(name), record[name]) for name in ("instruction", "input") if record.get(name) is not None]
    answer = as_text("'output'", record["output"])
    return [
        *messages,
        {"role": "user", "content": "\n".join(filter(None, parts))},
        {"role": "assistant", "content": answer},
    ]


def reasoning_of(message: Message) -> str:
    """A message's reasoning, under whichever name."""
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), "")


def wrapped(function: Mapping[str, Any]) -> Message:
    """A tool, or a call of one, in OpenAI's form, whether or not it came so."""
    if "function" in function:
        return dict(function)
    outer = {"id": function["id"]} if "id" in function else {}
    inner = {key: value for key, value in function.items() if key not in ("id", "type")}
    return outer | {"type": "function", "function": inner}


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a call, or of a tool, that has the `name`."""
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def _from_sharegpt(what: str, fields: Message) -> Message:
    speaker = fields.pop("from")
    if (role := _SHAREGPT_ROLES.get(str(speaker).lower())) is None:
        raise ValueError(f"{what} is from {speaker!r}, but the speakers are {', '.join(_SHAREGPT_ROLES)}.")
    if str(speaker).lower() in ("function_call", "tool_call"):
        calls = from_json(fields.pop("value", None))
        calls = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"] = [wrapped(call) if isinstance(call, Mapping) else call for call in calls]
    elif "value" in fields:
        fields["content"] = fields.pop("value")
    return {"role": role, **fields}


def _read_optional_fields(what: str, fields: Message) -> None:
    calls = as_list(f"'tool_calls' of {what}", fields.get("tool_calls") or [])
    if call := fields.pop("function_call", None):
        calls = [*calls, wrapped(as_object(f"'function_call' of {what}", call))]
    if calls:
        fields["tool_calls"] = [_call(f"tool call {number} of {what}", call) for number, call in enumerate(calls, 1)]
        fields.setdefault("content", "")
    else:
        fields.pop("tool_calls", None)  # Some templates take the mere field for a call.
    if fields.get("refusal") and not fields.get("content"):
        fields["content"] = fields.pop("refusal")
    for name in REASONING_FIELDS:
        if name in fields:
            as_text(f"{name!r} of {what}", fields[name])
    if details := fields.get("reasoning_details"):  # OpenRouter's form. Encrypted entries have no text to learn.
        entries = [entry for entry in as_list(f"'reasoning_details' of {what}", details) if isinstance(entry, Mapping)]
        if not reasoning_of(fields):
            fields["reasoning_content"] = "".join(str(e.get("text") or e.get("summary") or "") for e in entries)


def _call(what: str, call: object) -> Message:
    call = from_json(call)
    if not isinstance(call, Mapping) or not isinstance(function_of(call).get("name"), str):
        example = '{"type": "function", "function": {"name": ..., "arguments": ...}}'
        raise ValueError(f"{what} is {reprlib.repr(call)}, but must name a function, as {example} does.")
    call, function = dict(call), dict(function_of(call))
    is_wrapped = isinstance(call.get("function"), Mapping)
    if function.get("arguments") is None:
        others = [(part, key) for part in (function, call) for key in part if key not in _OF_A_CALL and part[key]]
        if spelt := [(part, key) for part, key in others if key in _ARGUMENTS]:
            function["arguments"] = spelt[0][0].pop(spelt[0][1])
        elif others:
            raise ValueError(f"{what} has no 'arguments', but it has {others[0][1]!r}. Rename or remove that.")
    return call | {"function": function} if is_wrapped else function


def _is_text_part(part: object) -> bool:
    is_text = isinstance(part, Mapping) and isinstance(part.get("text"), str)
    return is_text and isinstance(part, Mapping) and part.get("type") not in REASONING_FIELDS


def _is_in_parts(content: object) -> bool:
    """Whether a tool's result is a list of parts, such as text and images, and not data that happens to be a list."""
    if not isinstance(content, list) or not content or not all(isinstance(part, Mapping) for part in content):
        return False
    kinds = {str(part.get("type")).removeprefix("input_").removesuffix("_url") for part in content}
    is_text = all(_is_text_part(part) and part.keys() <= _OF_A_TEXT_PART for part in content)
    return is_text or not kinds.isdisjoint(("image", "audio", "video"))


def _join_parts(what: str, parts: list[Any], fields: Message) -> str:
    """The text among the parts of a content. Those that are reasoning go to `fields`."""
    texts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(part, str) or _is_text_part(part):
            texts.append(part if isinstance(part, str) else part["text"])
        elif kind in REASONING_FIELDS:
            thought = part.get(kind) or part.get("text") or ""
            thought = _join_parts(what, thought, fields) if isinstance(thought, list) else thought
            before = fields.get("reasoning_content", "")
            fields["reasoning_content"] = before + as_text(f"the reasoning of {what}", thought)
        else:
            found = f"a part of the type {kind!r}" if kind else reprlib.repr(part)
            raise ValueError(f"the content of {what} holds {found}, but only text can be learnt. Remove that part.")
    return "".join(texts)
