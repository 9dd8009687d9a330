"""Renders prompts and examples, and refuses a conversation of which the template would lose a part."""

import contextlib
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from spola.arguments import argument
from spola.data.chat.answers import find_answer
from spola.data.chat.conversions import equivalents
from spola.data.chat.coverage import DroppedError, check_message, check_tools_and_documents, shape_of, with_unique_words
from spola.data.chat.prefixes import AbridgingError, Prefixes
from spola.data.chat.template import RenderError, Template
from spola.data.formats.messages import Message
from spola.data.formats.records import Conversation, RecordError
from spola.data.formats.values import as_list, as_object, as_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MOST_MESSAGES = 10_000
MOST_CHARACTERS = 1 << 29  # In all the examples of one conversation.
_MOST_HELD = 1 << 22  # Characters of them that are kept from the pass that checks. More are rendered a second time.
_MOST_SHAPES_HELD = 1 << 16  # Counted in messages.

_TRAINING_DAY = datetime(2025, 1, 1)  # Today's date would give a resumed run, or another host, other tokens.

Result = TypeVar("Result")


class Example(NamedTuple):
    """A text that ends with an answer, and the characters at which each answer to learn starts and ends."""

    text: str
    spans: list[tuple[int, int]]


class ChatTemplate:
    """A tokenizer's chat template. `arguments` are variables for it, and `today` is the date that it may print."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        arguments: Mapping[str, Any] | None = None,
        today: datetime = _TRAINING_DAY,
    ) -> None:
        self._tokenizer, self._arguments = tokenizer, dict(arguments or {})
        self._variables = {**tokenizer.special_tokens_map, "strftime_now": today.strftime}
        self._marks = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        self._template = lru_cache(64)(self._compile)
        self._checked_shapes: set[Hashable] = set()
        self._shapes_held = 0
        self.warnings: dict[str, None] = {}  # In order, and each once.
        _refuse_reserved(self._arguments)

    def prompt(self, asked: Conversation) -> str:
        """The text after which the model answers. It is the one that `examples` puts before that answer."""
        messages = [*asked.messages, {"role": "assistant", "content": ""}]
        return self._first_that_renders(asked._replace(messages=messages, answers=[len(asked.messages)]), _prompt)

    def examples(self, conversation: Conversation) -> Iterable[Example]:
        """Texts in which each answer follows exactly its prompt, and ends in a stop token. Raises RecordError at once.

        That is one text, unless the template rewrites earlier turns, as those that drop old reasoning do. Then an
        answer whose prompt does not begin with the text so far starts another.
        """
        if len(conversation.messages) > MOST_MESSAGES:
            raise RecordError(
                f"{conversation.where}: the conversation has {len(conversation.messages):,} messages, but may have "
                f"{MOST_MESSAGES:,}. Split it."
            )
        conversation = conversation._replace(messages=conversation.messages[: conversation.answers[-1] + 1])
        return self._first_that_renders(conversation, self._checked_examples)

    def _first_that_renders(
        self, conversation: Conversation, render: Callable[[Template, Conversation, int], Result]
    ) -> Result:
        if not self._tokenizer.chat_template:
            raise ValueError(
                f"{conversation.where} is a conversation, but the model has no chat template. Take its instruct "
                f"version or that one's {argument('tokenizer')}, give a "
                f"{argument('chat_template')}, or use 'prompt' and 'completion'."
            )
        try:
            conversation, arguments = _with_arguments(conversation, self._arguments)
        except ValueError as error:
            raise RecordError(f"{conversation.where}: {error}") from None
        template = self._template(self._tokenizer.get_chat_template(tools=conversation.tools), arguments)
        conversation = _without_end_marks(conversation, template.end_mark or self._variables.get("eos_token"))
        failure = None
        for equivalent in equivalents(conversation):
            try:
                # Errors number the messages as they are written.
                return render(template, equivalent, 1 + len(conversation.messages) - len(equivalent.messages))
            except RenderError as error:
                failure = error  # The last is the one that no conversion mends.
        raise RecordError(f"{conversation.where}: {failure}") from failure

    def _compile(self, source: str, arguments: str) -> Template:
        given = json.loads(arguments)
        for name in given:
            if name not in source:
                self.warnings[f"The chat template has no variable {name!r}, so that argument has no effect."] = None
        return Template(source, self._variables | given, self._marks)

    def _checked_examples(self, template: Template, conversation: Conversation, first: int) -> Iterable[Example]:
        examples = _abridged_if_exact(partial(_examples, template, conversation, first))
        if (shape := (template, shape_of(conversation))) not in self._checked_shapes:
            try:
                _abridged_if_exact(partial(_examples, template, with_unique_words(conversation), first))
            except DroppedError:
                raise
            except RenderError:
                pass  # The template asks something of the words themselves, and the real ones have passed.
            self._shapes_held += len(conversation.messages)
            if self._shapes_held > _MOST_SHAPES_HELD:
                self._checked_shapes, self._shapes_held = set(), 0
            self._checked_shapes.add(shape)
        if not template.end_mark:
            self.warnings[_no_end_mark(self._variables.get("eos_token"))] = None
        return examples


def _no_end_mark(end_token: object) -> str:
    start = "No token of the tokenizer ends an answer in the chat template's text"
    if end_token:
        return (
            f"{start}, so {end_token!r} is put after each. If the template has marks, take a tokenizer that knows them."
        )
    return f"{start}, and the tokenizer has no end token, so the model will not learn to stop."


def _refuse_reserved(arguments: Mapping[str, Any]) -> None:
    for name in ("messages", "add_generation_prompt"):
        if name in arguments:
            raise ValueError(f"The chat template's arguments set {name!r}, which Spola sets itself. Remove it.")


def _with_arguments(conversation: Conversation, defaults: Mapping[str, Any]) -> tuple[Conversation, str]:
    """The conversation with any tools and documents among the template's arguments, and the other arguments as JSON."""
    arguments = {**defaults, **(conversation.template_args or {})}
    if not arguments:
        return conversation, "{}"
    _refuse_reserved(arguments)
    lists = {}
    for name in ("tools", "documents"):
        entries = as_list(f"the template's argument {name!r}", arguments.pop(name, None) or [])
        lists[name] = getattr(conversation, name) or [as_object(f"an entry of {name!r}", e) for e in entries] or None
    return conversation._replace(tools=lists["tools"], documents=lists["documents"]), json.dumps(arguments, default=str)


def _without_end_marks(conversation: Conversation, mark: Any) -> Conversation:
    """An answer that was saved with its end mark does not get a second."""

    def without(message: Message) -> Message:
        if message["role"] == "assistant" and (content := message["content"].rstrip()).endswith(mark):
            return message | {"content": content.removesuffix(mark)}
        return message

    return conversation._replace(messages=list(map(without, conversation.messages))) if mark else conversation


def _prompt(template: Template, conversation: Conversation, first: int) -> str:
    for version in (with_unique_words(conversation), conversation):
        messages = version.messages[:-1]
        prompt = template.render([template.adapt(m) for m in messages], True, version.tools, version.documents)
        for number, message in enumerate(messages, first):
            check_message(message, prompt, f"message {number}", is_learnt=False)
    check_tools_and_documents(template, conversation, prompt)
    return prompt


def _abridged_if_exact(render: Callable[[bool], Iterator[Example]]) -> Iterable[Example]:
    with contextlib.suppress(AbridgingError):
        return _run_through(partial(render, True))
    return _run_through(partial(render, False))


def _run_through(render: Callable[[], Iterator[Example]]) -> Iterable[Example]:
    """The examples, after any error that they hold has been raised."""
    held, characters = [], 0
    for example in render():
        characters += len(example.text)
        if characters <= _MOST_HELD:
            held.append(example)
        elif characters > MOST_CHARACTERS:
            raise RenderError(
                f"the conversation's examples have more than {MOST_CHARACTERS:,} characters, the most for one record. "
                "Split it."
            )
    return held if characters <= _MOST_HELD else render()


def _examples(template: Template, conversation: Conversation, first: int, abridges: bool) -> Iterator[Example]:
    """`first` is the number that errors give the first message."""
    messages, prefixes = conversation.messages, Prefixes(template, conversation, abridges)
    instructions = [place for place, message in enumerate(messages) if message["role"] in ("system", "developer")]
    text, checked = "", 0
    spans: list[tuple[int, int]] = []
    for place in conversation.answers:
        message, name = messages[place], f"message {first + place}"
        try:
            prompt, answer = find_answer(template, prefixes, message, place, name)
            if spans and not prompt.startswith(text):
                yield Example(text, spans)
                spans = []
            # What the text so far holds is checked. A text of its own must again hold the instructions.
            for earlier in (*(at for at in instructions if at < checked and not spans), *range(checked, place)):
                check_message(messages[earlier], prompt, f"message {first + earlier}", is_learnt=False)
            check_message(message, answer, name, is_learnt=True)
            if checked == 0 and (conversation.tools or conversation.documents):
                check_tools_and_documents(template, conversation, prompt)
        except RenderError:
            prefixes.verify()  # The fault may be that of leaving messages out.
            raise
        _require_text(answer)
        text, checked = prompt + template.ended(answer, "tool_calls" in message), place + 1
        spans.append((len(prompt), len(text)))
    prefixes.verify()
    _require_text(text)
    yield Example(text, spans)


def _require_text(text: str) -> None:
    """JSON can spell half of a surrogate pair, in a tool or an argument too, and no tokenizer takes one."""
    try:
        as_text("the conversation", text)
    except ValueError as error:
        raise RenderError(f"{error} Remove it.") from None
