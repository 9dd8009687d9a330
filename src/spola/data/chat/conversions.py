"""Other ways to write a conversation that mean the same, for a template that fails on it as it is written."""

import itertools
from collections.abc import Iterator

from spola.data.formats.messages import Message, function_of, wrapped
from spola.data.formats.records import Conversation


def equivalents(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation itself, then ever more converted. Messages are only ever merged at its start."""
    yield conversation
    conversions = [_developer_as_system, _one_system_message, _full_calls, _short_ids, _full_tools, _system_as_user]
    useful = [convert for convert in conversions if convert(conversation) != conversation]
    for count in range(1, len(useful) + 1):
        for chosen in itertools.combinations(useful, count):
            converted = conversation
            for convert in chosen:
                converted = convert(converted)
            yield converted


def _developer_as_system(conversation: Conversation) -> Conversation:
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in conversation.messages]
    return conversation._replace(messages=messages)


def _one_system_message(conversation: Conversation) -> Conversation:
    count = _instructions(conversation)
    return _merged(conversation, count, conversation.messages[0]) if count > 1 else conversation


def _system_as_user(conversation: Conversation) -> Conversation:
    """Puts the instructions before the user's first words, as templates with no system role do themselves."""
    count = _instructions(conversation)
    first = conversation.messages[count]
    return _merged(conversation, count + 1, first) if count and first["role"] == "user" else conversation


def _instructions(conversation: Conversation) -> int:
    """The number of system and developer messages at the start."""
    return next(place for place, m in enumerate(conversation.messages) if m["role"] not in ("system", "developer"))


def _merged(conversation: Conversation, count: int, into: Message) -> Conversation:
    content = "\n\n".join(message["content"] for message in conversation.messages[:count] if message["content"])
    messages = [into | {"content": content}, *conversation.messages[count:]]
    return conversation._replace(messages=messages, answers=[place - count + 1 for place in conversation.answers])


def _full_calls(conversation: Conversation, renumbers: bool = False) -> Conversation:
    """Each call in OpenAI's form and with an id, and each result with the id and the name of its call."""
    messages = []
    ids = (f"call{number:05}" for number in itertools.count(1))
    unanswered: list[tuple[object, Message]] = []  # Each call, after the id that it came with.
    for message in conversation.messages:
        if "tool_calls" in message:
            calls = [{"type": "function"} | wrapped(call) for call in message["tool_calls"]]
            calls = [call | {"id": next(ids)} if renumbers or not call.get("id") else call for call in calls]
            unanswered = [(old.get("id"), new) for old, new in zip(message["tool_calls"], calls, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            matches = (at for at, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id"))
            _, call = unanswered.pop(next(matches, 0))
            message = {"name": function_of(call)["name"]} | message | {"tool_call_id": call["id"]}
        messages.append(message)
    return conversation._replace(messages=messages)


def _short_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates take only ids of nine letters and digits."""
    return _full_calls(conversation, renumbers=True)


def _full_tools(conversation: Conversation) -> Conversation:
    """Each tool in OpenAI's form, with the entries that OpenAI lets one leave out."""
    tools = []
    for tool in conversation.tools or ():
        if "name" in function_of(tool):
            tool = {"type": "function"} | wrapped(tool)
            function = dict(function_of(tool))
            function.setdefault("description", "")
            function.setdefault("parameters", function.pop("input_schema", {"type": "object", "properties": {}}))
            tool["function"] = function
        tools.append(tool)
    return conversation._replace(tools=tools or None)
