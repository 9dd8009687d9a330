"""The text of a conversation up to each of its answers, in a time that grows with its length alone.

A template can only be run on a whole list of messages, so a run for each answer takes quadratic time. In a long
conversation it is given the opening messages and the latest few, and the text of those between is carried over from the
answer before. Each text is so built on the last, and the last is compared with the template's own.
"""

from spola.data.chat.template import RenderError, Template
from spola.data.formats.messages import Message
from spola.data.formats.records import Conversation
from spola.data.text.affixes import common_suffix

_SHORT = 20  # Messages. Up to here, leaving some out saves less than the comparison costs.
_STRIDE = 6  # Messages that are left out at a time.
_LONG_TURN = 10  # Messages since the user's last, from which on a run of tool calls is itself abridged.


class AbridgingError(Exception):
    """The template's text depends on messages that were left out, as when it numbers the turns."""


class Prefixes:
    """Call `around` for each answer in order, then `verify`. After an AbridgingError, start again without abridging."""

    def __init__(self, template: Template, conversation: Conversation, abridges: bool) -> None:
        self._template, self._conversation = template, conversation
        self._messages = [template.adapt(message) for message in conversation.messages]
        self._head = self._cut = conversation.answers[0]  # The messages from the head up to the cut are left out.
        self._abridges = abridges and len(self._messages) > _SHORT
        self._abridged_start = self._true_start = ""
        self._cuts_turn = False
        self._latest = (0, "", "")

    def around(self, place: int) -> tuple[str, str]:
        """The prompt for the answer at `place`, and the text of the conversation if it ended with that answer."""
        since = self._messages[self._latest[0] : place + 1]
        # Templates rewrite a turn when it ends, and a system message may change how all others are printed.
        ends_turn = self._cuts_turn and not all(map(_is_tool_use, since))
        if ends_turn or any(message["role"] in ("system", "developer") for message in since):
            self.verify()
            self._cut, self._cuts_turn = self._head, False
        prompt, whole = self._text(place, True), self._text(place + 1, False)
        self._latest = (place, prompt, whole)
        if self._abridges:
            self._leave_out_more(place, prompt)
        return prompt, whole

    def after_previous(self, place: int) -> tuple[str, str] | None:
        """What follows the words of the message before `place`, in each of the texts that `around` gave."""
        previous, marker = self._conversation.messages[place - 1], "EndOfThePreviousMessage"
        marked = self._template.adapt(previous | {"content": previous["content"] + marker})
        messages = [*self._abridged(place)[:-1], marked]
        prompt, whole = self._render(messages, True), self._render([*messages, self._messages[place]], False)
        if marker not in prompt or marker not in whole:
            return None
        return prompt.rpartition(marker)[2], whole.rpartition(marker)[2]

    def verify(self) -> None:
        place, prompt, whole = self._latest
        if self._cut > self._head:
            true = self._render(self._messages[:place], True), self._render(self._messages[: place + 1], False)
            if true != (prompt, whole):
                raise AbridgingError

    def _text(self, end: int, prompts: bool) -> str:
        if self._cut == self._head:
            return self._render(self._messages[:end], prompts)
        text = self._render_abridged(end, prompts)
        if not text.startswith(self._abridged_start):
            raise AbridgingError
        return self._true_start + text[len(self._abridged_start) :]

    def _leave_out_more(self, place: int, prompt: str) -> None:
        """Keeps an answer and all after it: the one before the user's last message, unless that is long ago."""
        question = self._last("user", place, max(place - _LONG_TURN, 0))
        cut = self._last("assistant", place if question is None else question, self._cut + _STRIDE)
        if cut is not None:
            self._cut, self._cuts_turn = cut, question is None
            text = self._render_abridged(place, True)
            shared = common_suffix(prompt, text)
            self._true_start, self._abridged_start = prompt[: len(prompt) - shared], text[: len(text) - shared]

    def _last(self, role: str, before: int, start: int) -> int | None:
        return next((place for place in reversed(range(start, before)) if self._messages[place]["role"] == role), None)

    def _abridged(self, end: int) -> list[Message]:
        return self._messages[: self._head] + self._messages[self._cut : end]

    def _render_abridged(self, end: int, prompts: bool) -> str:
        try:
            return self._render(self._abridged(end), prompts)
        except RenderError:
            raise AbridgingError from None

    def _render(self, messages: list[Message], prompts: bool) -> str:
        return self._template.render(messages, prompts, self._conversation.tools, self._conversation.documents)


def _is_tool_use(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message
