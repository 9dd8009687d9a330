"""What a record of a data file stands for: text, token ids, or an example with an answer."""

import json
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spola.data.batch import IGNORED

ROLES = ("system", "developer", "user", "assistant", "tool")


class RecordError(ValueError):
    """One record cannot be read or rendered. The records after it still can."""


class Text(NamedTuple):
    """A document, in parts that must be used up before the next item is asked for. `where` names its file and line."""

    where: str
    parts: Iterable[str]


class Tokens(NamedTuple):
    """Ids that are taken as they are. `dtype` can hold them."""

    where: str
    parts: Iterable[NDArray[Any]]
    dtype: str = "<u4"


class Conversation(NamedTuple):
    """`answers` are the places in `messages` of those to learn."""

    where: str
    messages: list[dict[str, Any]]
    answers: list[int]
    tools: list[Any] | None


class Completion(NamedTuple):
    where: str
    prompt: str
    completion: str


class Labelled(NamedTuple):
    where: str
    ids: NDArray[Any]
    labelled: NDArray[np.bool_]


Item = Text | Tokens | Conversation | Completion | Labelled

# In order of precedence: chat sets often carry a `prompt` or a `text` as well, and tokenised sets their `text`.
_FORMS = (("messages",), ("prompt", "completion"), ("text",), ("input_ids", "labels"), ("input_ids",))


def choose_columns(names: Collection[str], column: str | None) -> tuple[str, ...]:
    """Which of a record's fields are its content: `column`, or those of the first known form. None may fit."""
    return next((form for form in ([(column,)] if column else _FORMS) if all(name in names for name in form)), ())


def wanted(column: str | None) -> str:
    """What `choose_columns` looks for, as an error says it."""
    return f"column {column!r}" if column else "column 'text', 'messages', 'prompt' with 'completion', or 'input_ids'"


def no_column(where: str, column: str | None, names: Iterable[str]) -> ValueError:
    return ValueError(f"{where}: there is no {wanted(column)}, only {list(names)}. Choose or rename the column.")


def read_records(records: Iterable[tuple[int, object]], place: str, column: str | None) -> Iterator[Item]:
    """The items of one file's numbered records. The first decides the columns, so a later one cannot lack them."""
    columns: tuple[str, ...] = ()
    for number, record in records:
        where = f"{place} {number}"
        if not isinstance(record, Mapping):
            raise ValueError(f'{where}: {reprlib.repr(record)} is not an object such as {{"{column or "text"}": ...}}.')
        if not (columns := columns or choose_columns(record, column)):
            raise no_column(where, column, record)
        for name in columns:
            if name not in record:
                raise no_column(where, name, record)
        if (item := _item(where, record, columns)) is not None:
            yield item


def _item(where: str, record: Mapping[str, Any], columns: tuple[str, ...]) -> Item | None:
    name, value = columns[0], record[columns[0]]
    if columns == ("prompt", "completion"):
        completion = record["completion"]
        if not isinstance(value, list):
            return Completion(where, _text(where, "'prompt'", value), _text(where, "'completion'", completion))
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        return _conversation(where, [*value, *_list(where, "completion", completion)], record, len(value))
    if columns == ("input_ids", "labels"):
        return _labelled(where, _ids(where, name, value), _list(where, "labels", record["labels"]))
    if name == "input_ids" or (isinstance(value, list) and value and type(value[0]) is int):
        return Tokens(where, [_ids(where, name, value)])
    if name == "messages" or (isinstance(value, list) and value and isinstance(value[0], Mapping)):
        return _conversation(where, _list(where, name, value), record, 0)
    text = _text(where, repr(name), value)
    return Text(where, [text]) if text.strip() else None


def _text(where: str, what: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{where}: {what} holds {reprlib.repr(value)}, but must be a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where}: {what} holds half of a surrogate pair, which is no text.") from None
    return value.replace("\r\n", "\n")


def _list(where: str, name: str, value: object) -> list[Any]:
    """A list, also one spelt as JSON, which is how a table's cell holds it."""
    try:
        parsed = json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, list):
        raise ValueError(f"{where}: {name!r} holds {reprlib.repr(value)}, but must be a list, or one written as JSON.")
    return parsed


def _ids(where: str, name: str, value: object) -> NDArray[np.int64]:
    ids = _list(where, name, value)
    for token in ids:
        if type(token) is not int or not 0 <= token < 2**31:
            raise ValueError(f"{where}: {name!r} holds {reprlib.repr(token)}, but a token id is an integer from 0 up.")
    return np.array(ids, np.int64)


def _labelled(where: str, ids: NDArray[np.int64], labels: list[Any]) -> Labelled:
    if len(labels) != len(ids) or any(label not in (i, IGNORED) for i, label in zip(ids.tolist(), labels, strict=True)):
        raise ValueError(
            f"{where}: 'labels' does not match 'input_ids'. For each token it must hold the token's own id, not "
            f"shifted, or {IGNORED} to leave it out of the loss."
        )
    return Labelled(where, ids, np.array(labels) != IGNORED)


def _conversation(where: str, messages: list[Any], record: Mapping[str, Any], first_answer: int) -> Conversation:
    messages = [_message(where, f"message {number}", message) for number, message in enumerate(messages, 1)]
    # An opening message of the assistant answers nothing, and a weight of 0 marks one not to learn.
    candidates = list(enumerate(messages))[max(1, first_answer) :]
    answers = [place for place, message in candidates if message["role"] == "assistant" and message.get("weight") != 0]
    if not answers:
        raise ValueError(f"{where}: no message is an assistant's answer, so there is nothing to learn. Leave it out.")
    tools = _list(where, "tools", record["tools"]) if record.get("tools") else None
    return Conversation(where, messages, answers, tools)


def _message(where: str, what: str, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise ValueError(f'{where}: {what} is {reprlib.repr(message)}, not an object with "role" and "content".')
    fields = {key: value for key, value in message.items() if value is not None}  # Parquet fills in absent keys.
    if fields.get("tool_calls"):
        fields.setdefault("content", "")
    for name in ("role", "content"):
        if name not in fields:
            raise ValueError(f"{where}: {what} has no {name!r}, only {list(fields)}. It needs 'role' and 'content'.")
    if fields["role"] not in ROLES:
        raise ValueError(f"{where}: {what} has the role {fields['role']!r}, but the roles are {', '.join(ROLES)}.")
    content = fields["content"]
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    return fields | {"content": _text(where, f"the content of {what}", content)}
