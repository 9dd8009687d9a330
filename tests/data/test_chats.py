"""Chats in each form that they come in, on real templates."""

import json
import random
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spola.data import load_samples
from spola.data.chat.template import Template
from spola.data.text import long_texts
from tests.data.chats import TEMPLATE, chat, chat_tokenizer, marked, real_tokenizer, write_records


def tool(name, key):
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": schema}}


def calling(*arguments, name="tides", key="harbour"):
    calls = [{"id": "call00001", "type": "function", "function": {"name": name, "arguments": a}} for a in arguments]
    messages = [*chat("When is high tide?"), {"role": "assistant", "content": None, "tool_calls": calls}]
    return {"messages": messages, "tools": [tool(name, key)]}


@pytest.fixture
def texts(tmp_path):
    def read(template, *records, **options):
        tokenizer = chat_tokenizer(template) if "{" in template else real_tokenizer(template)
        path = write_records(tmp_path / "a.jsonl", records)
        return marked(load_samples(path, tokenizer, 3000, pack=False, **options), tokenizer)

    return read


@pytest.mark.parametrize("template", ["gptoss", "qwen3", "qwen3_5_think", "glm4moe", "deepseekv3", "llama3_1"])
def test_arguments_train_alike_as_text_and_as_objects(texts, template):
    records = [calling(arguments) for arguments in ({"harbour": "North"}, '{"harbour": "North"}')]
    if template == "deepseekv3":  # It prints no tools.
        records = [{"messages": record["messages"]} for record in records]
    as_object, as_text = texts(template, *records)
    assert as_object == as_text
    assert "North" in as_text.partition("«")[2]
    assert '\\"' not in as_text
    if template == "gptoss":
        assert as_text.endswith(
            '« to=functions.tides<|channel|>commentary json<|message|>{"harbour": "North"}<|call|>»'
        )


@pytest.mark.parametrize(
    ("template", "record", "part"),
    [
        (TEMPLATE, calling({"harbour": "North"}), "tool call 1 of message 2"),
        ("gptoss", calling({"harbour": "North"}, {"harbour": "South"}), "tool call 2 of message 2"),
        (TEMPLATE, {"messages": chat("a", "b"), "tools": [tool("saw", "wood")]}, "entry 1 of 'tools'"),
        (TEMPLATE, {"messages": chat("a", "b"), "documents": [{"text": "Tides."}]}, "entry 1 of 'documents'"),
        (TEMPLATE, {"messages": [*chat("a"), {"role": "assistant", "content": "a", "thinking": "a"}]}, "the reasoning"),
    ],
)
def test_a_part_that_the_template_drops_is_named(texts, template, record, part):
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 2: the chat template drops {part}.* take a template"):
        texts(template, {"messages": chat("a", "b")}, record)


def test_the_next_roles_mark_is_learnt_where_it_ends_a_turn(texts):
    plain, call = texts("glm4moe", {"messages": chat("Hello.", "Hi.", "When?", "At six.")}, calling({"harbour": "N"}))
    assert plain.endswith(
        "<|assistant|>«\n<think></think>\nHi.<|user|>»\nWhen?<|assistant|>«\n<think></think>\nAt six.<|user|>»"
    )
    assert call.endswith("</tool_call><|observation|>»")


def test_a_records_template_arguments_win_over_the_runs(texts):
    records = [
        {"messages": chat("a", "b")} | more for more in ({}, {"chat_template_kwargs": {"reasoning_effort": "high"}})
    ]
    runs, own = texts("gptoss", *records, template_args={"reasoning_effort": "low"})
    assert "Reasoning: low" in runs
    assert "Reasoning: high" in own


def test_parquet_gives_the_tokens_of_the_same_json(tmp_path):
    records = [
        calling({"harbour": "North", "count": 2}),
        calling({"day": "Monday", "count": 0.5}, name="moon", key="day"),
    ]
    records[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"count": 0.5, "day": "Monday"}
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    write_records(tmp_path / "a.jsonl", records)
    tokenizer = real_tokenizer("qwen3")
    first, second = (marked(load_samples(path, tokenizer, 999, pack=False), tokenizer) for path in tmp_path.iterdir())
    assert first == second
    assert "null" not in "".join(first)


def test_sharegpt_and_alpaca_are_the_same_chats(texts):
    system = [{"role": "system", "content": "Be brief."}]
    alpaca = {"system": "Be brief.", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}
    assert texts("qwen3", alpaca) == texts("qwen3", {"messages": system + chat("a", "b", "c\nd", "e")})
    record = calling({"harbour": "North"})
    del record["messages"][1]["tool_calls"][0]["id"]
    record["messages"] = [*system, *record["messages"], {"role": "tool", "content": "6"}, chat("", "At six.")[1]]
    call = json.dumps({"name": "tides", "arguments": {"harbour": "North"}})
    turns = {
        "system": "Be brief.",
        "human": "When is high tide?",
        "function_call": call,
        "observation": "6",
        "gpt": "At six.",
    }
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}
    assert texts("qwen3", sharegpt | {"tools": json.dumps([record["tools"][0]["function"]])}) == texts("qwen3", record)


def test_a_text_column_keeps_its_meaning_with_a_warning(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"instruction": "a", "output": "b", "text": "whole"}])
    corpus = load_samples(path, chat_tokenizer(), 5)
    assert bytes(corpus[0].tolist()) == b"whole"
    assert "'instruction' with 'output' is not used" in corpus.notes.warnings[0]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"chosen": chat("a", "b"), "rejected": chat("a", "c")},
        {"prompt": "a", "completion": "b", "label": False},
        {"messages": chat("a", "b"), "label": False},
    ],
)
def test_preference_data_is_refused_by_name(texts, record):
    with pytest.raises(ValueError, match="line 1: this is preference data"):
        texts(TEMPLATE, record)


def test_masks_beside_ids_are_honoured(texts):
    ids = {"input_ids": list(b"..abcd"), "attention_mask": [0, 0, 1, 1, 1, 1]}
    assert texts(TEMPLATE, ids | {"completion_mask": [0, 0, 0, 0, 1, 1]}) == ["ab«cd»"]
    assert texts(TEMPLATE, ids | {"assistant_masks": [0, 0, 0, 1, 0, 1]}) == ["a«b»c«d»"]
    assert texts(TEMPLATE, ids | {"labels": list(b"..abcd")}) == ["a«bcd»"]


def trained_tokenizer(kind):
    """A real BPE, whose tokens merge across the places where prompts end."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import TokenizersBackend

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = (
        pre_tokenizers.Metaspace(split=False) if kind == "metaspace" else pre_tokenizers.ByteLevel(False)
    )
    backend.decoder = decoders.Metaspace() if kind == "metaspace" else decoders.ByteLevel()
    lines = [*json.__doc__.splitlines(keepends=True), "user: assistant: the\n\n" * 9]
    backend.train_from_iterator(
        lines, trainers.BpeTrainer(vocab_size=400, special_tokens=["</s>"], show_progress=False)
    )
    return TokenizersBackend(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_an_answer_follows_exactly_the_tokens_of_its_prompt(tmp_path, kind):
    tokenizer, messages = trained_tokenizer(kind), chat("the json", "the object", "dumps", "the string")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    samples = load_samples(write_records(tmp_path / "a.jsonl", [{"messages": messages}]), tokenizer, 99, pack=False)
    batch, prompts = samples.batch(range(len(samples))), []
    for tokens, labelled in zip(batch.tokens.tolist(), (batch.labels >= 0).tolist(), strict=True):
        prompts += [tokens[:at] for at in range(1, 99) if labelled[at] and not labelled[at - 1]]
    assert prompts == [
        tokenizer.apply_chat_template(messages[:end], add_generation_prompt=True).input_ids for end in (1, 3)
    ]
    learnt = re.findall("«(.*?)»", "".join(marked(samples, tokenizer)).replace(" ", ""))
    assert learnt == ["theobject</s>", "thestring</s>"]


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_a_long_text_has_the_tokens_that_it_would_have_in_one_piece(monkeypatch, kind):
    monkeypatch.setattr(long_texts, "CHUNK", 8000)
    backend, words = trained_tokenizer(kind).backend_tokenizer, [*json.__doc__.split(" "), " " * 5000, "o" * 9001]
    text = " ".join(random.Random(0).choices(words, k=6000))
    assert long_texts.encode_long(backend, text)[0].tolist() == backend.encode(text).ids


def test_a_huge_prompt_goes_to_the_tokenizer_in_windows(tmp_path):
    records = [{"messages": chat("word " * 200_000, "b")}, {"messages": chat("a", "b")}]
    path, tokenizer = write_records(tmp_path / "a.jsonl", records), chat_tokenizer()
    tracemalloc.start()
    samples = load_samples(path, tokenizer, 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (samples.num_examples, samples.left_out) == (1, 1)
    assert peak < 60 * path.stat().st_size


def test_the_messages_that_are_rendered_grow_no_faster_than_the_turns(tmp_path, monkeypatch):
    counts, render = [], Template.render

    def counting(template, messages, *more, **options):
        counts[-1] += len(messages)
        return render(template, messages, *more, **options)

    monkeypatch.setattr(Template, "render", counting)
    for turns in (100, 400):
        counts.append(0)
        messages = chat(*map(str, range(turns)))
        messages.insert(50, {"role": "system", "content": "s"})
        path = write_records(tmp_path / "a.jsonl", [{"messages": messages}])
        [text] = marked(load_samples(path, tokenizer := chat_tokenizer(), 4000), tokenizer)
        assert text.replace("<s>s\0\n", "") == "\n".join(f"<u>{n}\0\n<a>«{n + 1}\0»" for n in range(0, turns, 2))
    assert counts[1] < 5 * counts[0]


def test_a_template_that_numbers_the_turns_is_not_abridged(texts):
    numbered = TEMPLATE.replace("m.role[0]", "loop.index").replace("<a>", "<{{ messages | length + 1 }}>")
    [text] = texts(numbered, {"messages": chat(*"ab" * 20)})
    assert text == "\n".join(f"<{n}>a\0\n<{n + 1}>«b\0»" for n in range(1, 41, 2))


def test_bad_records_are_listed_in_one_pass_or_skipped(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}, *[{"messages": chat("a")}] * 12])
    path.write_bytes(path.read_bytes() + b'{"messages": [\n\xff\n')
    with pytest.raises(ValueError, match=r"14 records are bad. The first 10:(\n.*line \d+: no message.*){10}$"):
        load_samples(path, chat_tokenizer(), 32)
    for _ in ("cold", "warm"):
        samples = load_samples(path, chat_tokenizer(), 32, skip_bad_records=True)
        assert (samples.num_examples, samples.notes.bad_records) == (1, 14)
    with pytest.raises(ValueError, match="14 records are bad"):
        load_samples(path, chat_tokenizer(), 32)


def test_a_records_content_alone_decides_whether_it_is_held_out(tmp_path):
    def sides(numbers, share):
        path = write_records(tmp_path / "a.jsonl", [{"messages": chat(str(n), "b")} for n in numbers])
        samples = load_samples(path, tokenizer := chat_tokenizer(), 32, pack=False, eval_share=share)
        return [
            {int(text[3:].partition("\0")[0]) for text in marked(s, tokenizer)} for s in (samples, samples.held_out)
        ]

    trained, held = sides(range(400), 0.1)
    assert (trained | held, trained & held) == (set(range(400)), set())
    assert sorted(held)[:5] == [0, 15, 22, 33, 60]  # Stored runs depend on the rule.
    assert sides(reversed(range(200, 600)), 0.1)[1] & set(range(400)) == held - set(range(200))
    assert 25 < len(held) < 55
    assert held < sides(range(400), 0.2)[1]


def test_the_length_that_fits_is_given_only_if_many_are_cut(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b" * n} for n in range(200)])
    assert [load_samples(path, chat_tokenizer(), n).fitting_length for n in (190, 191)] == [199, None]


def test_arguments_under_other_names_are_learnt_and_unknown_ones_refused(texts):
    def with_call(**call):
        return {"messages": [*chat("a"), {"role": "assistant", "tool_calls": [call]}]}

    arguments = {"city": "Oslo"}
    records = [with_call(name="f", **{key: arguments}) for key in ("arguments", "args", "input", "parameters")]
    [text] = set(texts("qwen3", *records, with_call(function={"name": "f"}, arguments=arguments)))
    assert '{"city": "Oslo"}' in text
    with pytest.raises(ValueError, match="has no 'arguments', but it has 'kwargs'"):
        texts("qwen3", with_call(name="f", kwargs=arguments))


@pytest.mark.parametrize("result", [[{"id": 7, "text": "hit"}], [], {"text": "hit"}])
def test_a_tools_result_that_is_data_stays_whole(texts, result):
    [text] = texts(TEMPLATE, {"messages": [{"role": "tool", "content": result}, chat("", "b")[1]]})
    assert text.startswith(f"<t>{json.dumps(result)}\0")


def test_a_tools_parameters_are_printed_under_either_name(texts):
    function = tool("tides", "harbour")["function"]
    function["input_schema"] = function.pop("parameters")
    assert "harbour" in texts("gptoss", {"messages": chat("a", "b"), "tools": [function]})[0]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"conversations": str([{"from": "human", "value": "a"}])}], "must be a list, or one written as JSON"),
        ([{"messages": [*chat("a"), chat("", "")[1] | {"function_calls": "tides()"}]}], "drops 'function_calls'"),
        ([{"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [-100, 2]}], "line 2 is an example with an answer"),
    ],
)
def test_what_would_be_mislearnt_is_refused(texts, records, message):
    with pytest.raises(ValueError, match=message):
        texts("qwen3", *records)


def test_empty_or_unrelated_columns_are_no_fault(texts):
    assert texts(TEMPLATE, {"prompt": "a", "completion": "b", "tools": "[]", "rejected": False}) == ["a«b\0»"]


@pytest.mark.parametrize("more", [{"reasoning": "Think."}, {"label": 0}])
def test_a_column_that_may_matter_is_warned_of(tmp_path, more):
    path = write_records(tmp_path / "a.jsonl", [{"instruction": "a", "output": "b"} | more])
    assert f"{next(iter(more))!r} is not used" in load_samples(path, chat_tokenizer(), 32).notes.warnings[0]


def test_an_answer_ends_in_one_stop_token_whatever_its_own_words_end_in(texts, tmp_path):
    assert texts("qwen2_5", {"messages": chat("a", "b<|im_end|>\n")})[0].endswith("«b<|im_end|>»")
    tokenizer = chat_tokenizer(TEMPLATE.replace("{{ eos_token }}\n", ""))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<yes>"]})
    samples = load_samples(write_records(tmp_path / "b.jsonl", [{"messages": chat("a", "<yes>")}]), tokenizer, 16)
    assert (marked(samples, tokenizer), samples.stop_ids) == (["<u>a<a>«<yes>\0»"], (0,))
