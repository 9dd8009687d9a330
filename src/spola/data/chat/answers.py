"""Finds what the model must write after a prompt, also where the template's text does not begin with that prompt."""

import re

from spola.data.chat.prefixes import Prefixes
from spola.data.chat.template import RenderError, Template
from spola.data.formats.messages import Message, reasoning_of
from spola.data.text.affixes import common_prefix

_OPENS_THOUGHT = re.compile(r"<think>\s*\Z")
_CLOSES_THOUGHT = re.compile(r"</think>\s*\Z")
_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>)?\s*</think>\s*")
_TAIL = 40  # Characters at a prompt's end, in which these are looked for.


def find_answer(template: Template, prefixes: Prefixes, message: Message, place: int, name: str) -> tuple[str, str]:
    """The prompt for `message`, which is at `place` and which errors call `name`, and the text that follows it."""
    prompt, whole = prefixes.around(place)
    reasoning = _reasoning(message)
    if whole.startswith(prompt):
        answer, unmatched = whole[len(prompt) :], ""
        if not reasoning:
            return prompt, answer
    else:
        answer, unmatched = _realign(prefixes, place, prompt, whole, name)
    tail = prompt[-_TAIL:]
    if _OPENS_THOUGHT.search(tail):
        answer = re.sub(r"\A\s*<think>\s*", "", answer) if unmatched else answer
        if "</think>" not in answer:
            answer = _closed(reasoning, answer, on_lines=tail.endswith("\n"))
    elif unmatched.strip() or _CLOSES_THOUGHT.search(tail):
        if reasoning:
            raise RenderError(
                f"the chat template's prompt leaves no room for the reasoning of {name}. Turn thinking on in the "
                """template's arguments or in 'chat_template_kwargs' (often {"enable_thinking": true}), or remove """
                "the reasoning."
            )
        answer = _EMPTY_THOUGHT.sub("", answer)
    elif reasoning and "</think>" not in answer and template.cuts_reasoning:
        answer = "<think>\n" + _closed(reasoning, answer, on_lines=True)
    return prompt, answer


def _reasoning(message: Message) -> str:
    inline, closes, _ = message["content"].partition("</think>")
    return (reasoning_of(message) or (inline.replace("<think>", "", 1) if closes else "")).strip()


def _closed(reasoning: str, answer: str, on_lines: bool) -> str:
    return f"{reasoning}\n</think>\n\n{answer.lstrip()}" if on_lines else f"{reasoning}</think>{answer}"


def _realign(prefixes: Prefixes, place: int, prompt: str, whole: str, name: str) -> tuple[str, str]:
    """The answer's part of `whole`, and the end of the prompt that `whole` lacks."""
    opening = _OPENS_THOUGHT.search(prompt, max(len(prompt) - _TAIL, 0))
    if opening and whole.startswith(prompt[: opening.start()]):
        return whole[opening.start() :], opening[0]
    # The template prints the earlier messages otherwise when an answer follows them, so the ends alone are compared.
    ends = prefixes.after_previous(place)
    if ends is not None:
        shared = common_prefix(*ends)
        tag = ends[0].rfind("<", 0, shared)
        if shared < len(ends[0]) and tag >= 0 and ">" not in ends[0][tag:shared]:
            shared = tag
        if whole.endswith(ends[1][shared:]):
            return ends[1][shared:], ends[0][shared:]
    raise RenderError(
        f"the chat template's text does not show where {name} begins. Put a message of the user's before it, or take "
        "another template."
    )
