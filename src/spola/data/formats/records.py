"""What a record of a data file stands for: text, token ids, or an example with an answer."""

import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spola.data.batch import IGNORED
from spola.data.formats.messages import REASONING_FIELDS, Message, alpaca_messages, read_message, wrapped
from spola.data.formats.values import as_list, as_object, as_text, from_json, spells_messages


class RecordError(ValueError):
    """One record cannot be read or rendered. The records after it still can."""


class RecordWarning(UserWarning):
    """The records are read, but perhaps not as their author meant."""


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
    """`answers` are the places in `messages` of those to learn. `template_args` are variables for the template."""

    where: str
    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None = None
    documents: list[Any] | None = None
    template_args: dict[str, Any] | None = None


class Completion(NamedTuple):
    where: str
    prompt: str
    completion: str


class Labelled(NamedTuple):
    where: str
    ids: NDArray[Any]
    labelled: NDArray[np.bool_]


Item = Text | Tokens | Conversation | Completion | Labelled
Found = Item | RecordError | RecordWarning

_MASKS = ("completion_mask", "assistant_masks")
_SHAREGPT = ("conversations", "conversation")
_ALPACA = ("instruction", "output")
# In order of precedence: chat sets often carry a `prompt` or a `text` as well, and tokenised sets their `text`.
_FORMS = (
    ("messages",),
    ("prompt", "completion"),
    ("text",),
    *(("input_ids", name) for name in ("labels", *_MASKS)),
    ("input_ids",),
    *((name,) for name in _SHAREGPT),
    _ALPACA,
)
_PREFERENCES = ("chosen", "rejected", "preferred_output", "non_preferred_output")
_VERDICTS = ("label", "kto_tag")
_CONTEXT = ("system", "tools", "functions", "documents")
_BESIDE_CHATS = (*_CONTEXT, "chat_template_kwargs", *_VERDICTS, *REASONING_FIELDS)
_BESIDE_IDS = ("attention_mask", "labels", *_MASKS)


def choose_columns(names: Collection[str], column: str | None) -> tuple[str, ...]:
    """Which of a record's fields are its content: `column`, or those of the first known form. None may fit."""
    forms = [*((column, mask) for mask in _MASKS if column == "input_ids"), (column,)] if column else _FORMS
    return next((form for form in forms if all(name in names for name in form)), ())


def columns_to_read(names: Collection[str], column: str | None) -> tuple[str, ...]:
    """Those of a table's columns that `read_records` needs in each record. None, if the table has no known form."""
    form = choose_columns(names, column)
    preferences = () if column else _PREFERENCES
    if form == ("text",):  # Another form is only warned of.
        beside = () if column else (*_hidden_by_text(names), *preferences)
    elif form[:1] == ("input_ids",):
        beside = _BESIDE_IDS
    elif form:
        beside = (*_BESIDE_CHATS, *preferences, *(("input", "history") if form == _ALPACA else ()))
    else:
        beside = preferences
    return tuple(dict.fromkeys(name for name in (*form, *beside) if name in names))


def wanted(column: str | None) -> str:
    """What `choose_columns` looks for, as an error says it."""
    if column:
        return f"column {column!r}"
    return (
        "column 'text', 'messages', 'prompt' with 'completion', 'conversations', 'instruction' with 'output', "
        "or 'input_ids'"
    )


def no_column(where: str, column: str | None, names: Iterable[str]) -> RecordError:
    return RecordError(f"{where}: there is no {wanted(column)}, only {list(names)}. Choose or rename the column.")


def read_records(records: Iterable[tuple[int, object]], place: str, column: str | None) -> Iterator[Found]:
    """The items of one file's numbered records. The first decides the columns, so a later one cannot lack them.

    A bad record gives a RecordError in its item's place, and one that comes in a record's place is passed on.
    """
    columns: tuple[str, ...] = ()
    for number, record in records:
        where = f"{place} {number}"
        if isinstance(record, RecordError | RecordWarning):
            yield record
            continue
        if not isinstance(record, Mapping):
            example = f'{{"{column or "text"}": ...}}'
            yield RecordError(f"{where}: {reprlib.repr(record)} is not an object such as {example}.")
            continue
        if not columns and (columns := choose_columns(record, column)):
            yield from _unused_columns(where, record, columns, column)
        item: Item | RecordError | None
        try:
            if column is None and columns[:1] not in (("text",), ("input_ids",)):
                _refuse_preferences(record)
            if not columns:
                item = no_column(where, column, record)
            elif missing := [name for name in columns if name not in record]:
                item = no_column(where, missing[0], record)
            else:
                item = _item(where, record, columns, is_chosen=column is not None)
        except ValueError as error:
            item = RecordError(f"{where}: {error}")
        if item is not None:
            yield item


def _hidden_by_text(names: Collection[str]) -> tuple[str, ...]:
    """The columns of a form of examples that `text` takes precedence over."""
    form = choose_columns([name for name in names if name != "text"], None)
    return () if form == ("input_ids",) else form


def _unused_columns(
    where: str, record: Mapping[str, Any], columns: tuple[str, ...], column: str | None
) -> Iterator[RecordWarning]:
    if column is None and columns == ("text",):
        if hidden := _hidden_by_text(record) or [name for name in _PREFERENCES if name in record]:
            yield RecordWarning(
                f"{where}: the column 'text' is read as documents, so every token is learnt and "
                f"{' with '.join(map(repr, hidden))} is not used. To learn only answers, remove 'text'; "
                "if documents are meant, choose that column."
            )
    elif columns == ("input_ids",) and "labels" in record and record["labels"] != record["input_ids"]:
        yield RecordWarning(
            f"{where}: the column 'input_ids' was chosen, so 'labels' is not used. Choose none to use it."
        )
    elif column is None and columns[0] != "input_ids":
        for name in REASONING_FIELDS:
            if record.get(name):
                yield RecordWarning(
                    f"{where}: the column {name!r} is not used. To learn it, put it in the answer, or in a field of "
                    "that name in the assistant's message."
                )
        if str(record.get("label")) in ("0", "1"):
            yield RecordWarning(f"{where}: 'label' is not used. If 0 marks an answer to avoid, remove those records.")


def _refuse_preferences(record: Mapping[str, Any]) -> None:
    found = [name for name in _PREFERENCES if record.get(name) not in (None, "", True, False)]
    # Some sets repeat the chosen conversation as `messages`, for just this use.
    if found and not (record.get("messages") and record["messages"] == record.get("chosen")):
        raise ValueError(
            f"this is preference data ({', '.join(map(repr, found))}), which supervised training cannot learn from. "
            "Write the chosen answers alone as 'messages', or as 'prompt' and 'completion'."
        )


def _refuse_bad_answer(record: Mapping[str, Any]) -> None:
    for name in _VERDICTS:
        if name in record and str(record[name]).strip().lower() == "false":
            raise ValueError(
                f"this is preference data, and {name!r} is false, which marks an answer to avoid. "
                "Keep only the records where it is true."
            )


def _item(where: str, record: Mapping[str, Any], columns: tuple[str, ...], *, is_chosen: bool) -> Item | None:
    name, value = columns[0], record[columns[0]]
    if columns == ("prompt", "completion"):
        return _completion(where, record)
    if columns == _ALPACA:
        return read_conversation(where, alpaca_messages(record), record)
    if name == "input_ids":
        has_labels = not is_chosen and len(columns) == 1 and record.get("labels") not in (None, "")
        return _tokenised(where, record, (name, "labels") if has_labels else columns)
    if isinstance(value, list) and value and type(value[0]) is int:
        return Tokens(where, [_ids(name, value)])
    is_chat = isinstance(value, list) and value and isinstance(value[0], Mapping)
    if is_chat or name == "messages" or (name != "text" and (not is_chosen or spells_messages(value))):
        return read_conversation(where, as_list(repr(name), value), record)
    text = as_text(repr(name), value)
    return Text(where, [text]) if text.strip() else None


def _completion(where: str, record: Mapping[str, Any]) -> Completion | Conversation:
    prompt, completion = record["prompt"], record["completion"]
    if isinstance(prompt, list) or isinstance(completion, list):
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_list("'prompt'", prompt)
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        return read_conversation(where, [*prompt, *as_list("'completion'", completion)], record, len(prompt))
    _refuse_bad_answer(record)
    item = Completion(where, as_text("'prompt'", prompt), as_text("'completion'", completion))
    for name in _CONTEXT:
        if from_json(record.get(name)) and not (isinstance(record[name], str) and record[name] in prompt):
            raise ValueError(
                f"a 'prompt' that is plain text goes through no chat template, so {name!r} would be dropped. "
                f"Write the prompt as a list of messages, or remove {name!r}."
            )
    return item


def _ids(name: str, value: object) -> NDArray[np.int64]:
    ids = as_list(repr(name), value)
    for token in ids:
        if type(token) is not int or not 0 <= token < 2**31:
            raise ValueError(f"{name!r} holds {reprlib.repr(token)}, but a token id is an integer from 0 up.")
    return np.array(ids, np.int64)


def _mask(name: str, value: object, length: int) -> NDArray[np.bool_]:
    mask = as_list(repr(name), value)
    if len(mask) != length or any(flag not in (0, 1) for flag in mask):
        raise ValueError(f"{name!r} holds {reprlib.repr(mask)}, but must hold a 0 or a 1 for each of {length} tokens.")
    return np.array(mask, bool)


def _tokenised(where: str, record: Mapping[str, Any], columns: tuple[str, ...]) -> Tokens | Labelled:
    """Ids without their padding. A token is learnt if the labels and every mask agree that it is."""
    ids = _ids("input_ids", record["input_ids"])
    present = {name for name in _BESIDE_IDS if record.get(name) not in (None, "")}
    real = _mask("attention_mask", record["attention_mask"], len(ids)) if "attention_mask" in present else ids >= 0
    if len(columns) == 1 and not present.intersection(_MASKS):
        return Tokens(where, [ids[real]])
    labelled = np.ones(len(ids), bool)
    for name in (present - {"attention_mask"}).union(columns[1:]):
        labelled &= _labels(ids, record[name]) if name == "labels" else _mask(name, record[name], len(ids))
    return Labelled(where, ids[real], labelled[real])


def _labels(ids: NDArray[np.int64], value: object) -> NDArray[np.bool_]:
    labels = as_list("'labels'", value)
    if len(labels) != len(ids) or any(label not in (i, IGNORED) for i, label in zip(ids.tolist(), labels, strict=True)):
        raise ValueError(
            "'labels' does not match 'input_ids'. For each token it must hold the token's own id, not "
            f"shifted, or {IGNORED} to leave it out of the loss."
        )
    return np.not_equal(labels, IGNORED)


def read_conversation(where: str, written: list[Any], record: Mapping[str, Any], first_answer: int = 0) -> Conversation:
    _refuse_bad_answer(record)
    messages = [read_message(f"message {number}", message) for number, message in enumerate(written, 1)]
    # An opening message of the assistant answers nothing, and a weight of 0 marks one not to learn.
    candidates = list(enumerate(messages))[max(1, first_answer) :]
    answers = [place for place, message in candidates if message["role"] == "assistant" and message.get("weight") != 0]
    if not answers:
        raise ValueError("no message is an assistant's answer, so there is nothing to learn. Leave it out.")
    if record.get("system"):
        system = read_message("'system'", {"role": "system", "content": record["system"]})
        if (messages[0]["role"], messages[0]["content"]) != ("system", system["content"]):
            messages, answers = [system, *messages], [place + 1 for place in answers]
    tools, functions, documents = (as_list(repr(name), record.get(name) or []) for name in _CONTEXT[1:])
    tools = [as_object("an entry of 'tools'", tool) for tool in tools]
    if "role" not in written[0] or written[0]["role"] is None:  # ShareGPT lists bare functions.
        tools = [wrapped(tool) for tool in tools]
    tools += [wrapped(as_object("an entry of 'functions'", function)) for function in functions]
    documents = [{"text": d} if isinstance(d, str) else as_object("an entry of 'documents'", d) for d in documents]
    template_args = as_object("'chat_template_kwargs'", record.get("chat_template_kwargs") or {})
    return Conversation(where, messages, answers, tools or None, documents or None, template_args or None)
