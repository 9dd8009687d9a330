"""The rule for chats, on generated conversations and every model's template that TRL ships.

Every part of a record is in a sample, rightly labelled, or the record is refused by its line. Each part is a word that
occurs nowhere else, so the test needs no knowledge of any template. `make test-templates` takes many more records.
"""

import itertools
import json
import os
import random
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from spola.data import load_samples
from tests.data.chats import REAL_TEMPLATES, chat, marked, real_tokenizer, write_records

IS_SWEEP = bool(os.environ.get("SPOLA_TEST_ALL_TEMPLATES"))
NAMES = [name for name in REAL_TEMPLATES if IS_SWEEP or not name.endswith("_training")]


class Record:
    """A random conversation. `learnt` are the assistant's words, and `context` all others."""

    def __init__(self, line, chance):
        self._line, self._numbers, self._chance = line, itertools.count(), chance
        self.learnt, self.context, self.fields = [], [], {}
        messages = []
        opening = chance.choice([None, None, "system", "developer", "field"])
        if opening == "field":
            self.fields["system"] = self._word(self.context)
        elif opening:
            messages.append({"role": opening, "content": self._word(self.context)})
        has_tools = chance.random() < 0.5
        if has_tools:
            schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
            function = {"name": "lookup", "description": self._word(self.context), "parameters": schema}
            self.fields["tools"] = [{"type": "function", "function": function}]
        if chance.random() < 0.1:
            self.fields["documents"] = [{"title": "A title", "text": self._word(self.context)}]
        for _ in range(chance.choice([1, 1, 2, 3, 14] if IS_SWEEP else [1, 1, 2])):
            if messages and chance.random() < 0.05:
                messages.append({"role": "system", "content": self._word(self.context)})
            messages.append({"role": "user", "content": self._word(self.context)})
            for _ in range(chance.choice([0, 1, 1, 2]) if has_tools else 0):
                messages += self._tool_use()
            messages.append(self._answer(self._word(self.learnt)))
        self.fields["messages"] = messages

    def _word(self, kind):
        kind.append(f"W{self._line}x{next(self._numbers)}z")
        return kind[-1]

    def _answer(self, content):
        message = {"role": "assistant", "content": content}
        form = self._chance.choice([None] * 8 + ["inline", "reasoning_content", "reasoning", "thinking"])
        if form == "inline":
            message["content"] = f"<think>\n{self._word(self.learnt)}\n</think>\n\n{content or ''}"
        elif form:
            message[form] = self._word(self.learnt)
        return message

    def _tool_use(self):
        message, results = self._answer(self._word(self.learnt) if self._chance.random() < 0.2 else None), []
        for _ in range(self._chance.choice([1, 1, 1, 2])):
            spell, name = self._chance.choice([dict, json.dumps]), f"call_{next(self._numbers)}"
            function = {"name": "lookup", "arguments": spell({"key": self._word(self.learnt)})}
            message.setdefault("tool_calls", []).append({"id": name, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": name, "content": self._word(self.context)})
        return [message, *results]


@pytest.mark.parametrize("name", NAMES)
def test_each_part_is_rightly_labelled_or_its_record_is_refused(tmp_path, monkeypatch, name):
    today = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
    tokenizer, chance = real_tokenizer(name), random.Random(name)
    plain = chat("Question one", "Answer one", "Question two", "Answer two")
    records = {line: Record(line, chance) for line in range(2, 102 if IS_SWEEP else 10)}
    path = write_records(tmp_path / "a.jsonl", [{"messages": plain}, *(record.fields for record in records.values())])
    samples = load_samples(path, tokenizer, 20_000 if IS_SWEEP else 6000, pack=False, skip_bad_records=True)
    assert samples.truncated == samples.left_out == 0
    listed = Path(samples.notes.bad_records_file).read_text() if samples.notes.bad_records else ""
    refused = {int(line): reason for line, reason in re.findall(r"(?m)^.*a\.jsonl, line (\d+): (.*)", listed)}
    assert all(re.search("chat template('s prompt leaves| drops| fails)", why) for why in refused.values()), refused
    assert 1 not in refused, refused[1]

    texts = marked(samples, tokenizer)
    answers = [answer for text in texts for answer in re.findall("«(.*?)»", text, re.DOTALL)]
    learnt, seen = (re.findall(r"W\d+x\d+z", " ".join(parts)) for parts in (answers, texts))
    kept = [record for line, record in records.items() if line not in refused]
    assert sorted(learnt) == sorted(word for record in kept for word in record.learnt)
    assert set(seen) == {word for record in kept for word in (*record.learnt, *record.context)}
    stops = tuple(tokenizer.convert_ids_to_tokens(samples.stop_ids))
    assert [answer for answer in answers if not answer.endswith(stops)] == []

    for place, words in ((1, "Answer one"), (3, "Answer two")):
        [before] = [found[1] for text in texts if (found := re.match(f"(.*)«[^«»]*{words}", text, re.DOTALL))]
        assert re.sub("[«»]", "", before) == own_prompt(tokenizer, plain[:place])


def own_prompt(tokenizer, messages):
    """What transformers prompts with."""
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in (messages, in_parts):
        try:
            prompt = tokenizer.apply_chat_template(form, add_generation_prompt=True, tokenize=False)
        except Exception:
            continue
        if messages[0]["content"] in prompt:
            return prompt
    return None
