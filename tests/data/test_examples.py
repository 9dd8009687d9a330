import csv
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spola.data import byte_tokenizer, load_corpus, load_samples
from spola.data.corpus import packing
from tests.data.chats import TEMPLATE, chat, chat_tokenizer, write_records
from tests.data.test_corpus import word_tokenizer


def shown(samples):
    """Each sample's examples, with the labelled letters in capitals, a labelled end as $ and another as #."""
    batch, rows = samples.batch(range(len(samples))), []
    for tokens, labels, positions in zip(*(t.tolist() for t in vars(batch).values()), strict=True):
        rows.append([])
        for token, label, position in zip(tokens, labels, positions, strict=True):
            assert label in (token, -100)
            if position == 0:
                rows[-1].append("")
            if position >= 0:
                assert position == len(rows[-1][-1])
                rows[-1][-1] += chr(token or ord("#")) if label < 0 else chr(token or ord("$")).upper()
            else:
                assert label == -100
    return rows


def one(tmp_path, record, template=TEMPLATE, **options):
    path = write_records(tmp_path / "a.jsonl", [record])
    return [row[0] for row in shown(load_samples(path, chat_tokenizer(template), 64, pack=False, **options))]


def test_only_the_answers_and_their_end_marks_are_labelled(tmp_path):
    messages = [{"role": "system", "content": "be"}, *chat("hi", "yo", "yo", "hi", "unanswered")]
    assert one(tmp_path, {"messages": messages, "text": "unused"}) == ["<s>be#\n<u>hi#\n<a>YO$\n<u>yo#\n<a>HI$"]
    assert one(tmp_path, {"turns": chat("a", "b")}, column="turns") == ["<u>a#\n<a>B$"]
    assert one(tmp_path, {"prompt": "a b", "completion": " c"}) == ["a b C$"]
    assert one(tmp_path, {"prompt": chat("a", "b", "c"), "completion": "d"}) == ["<u>a#\n<a>b#\n<u>c#\n<a>D$"]
    assert one(tmp_path, {"input_ids": [97, 98, 99, 100], "labels": [97, -100, 99, -100]}) == ["abCd"]
    messages = chat("a", "b", [{"type": "text", "text": "c"}], "d")
    messages[1]["weight"] = 0
    assert one(tmp_path, {"messages": messages}) == ["<u>a#\n<a>b#\n<u>c#\n<a>D$"]


def test_labels_follow_characters_of_several_bytes_and_start_tokens(tmp_path):
    batch = load_samples(write_records(tmp_path / "a.jsonl", [{"messages": chat("你好", "é")}]), chat_tokenizer(), 32)
    labels = batch.batch([0]).labels
    assert bytes(labels[labels >= 0].tolist()).decode() == "é\0"
    path = write_records(tmp_path / "b.jsonl", [{"prompt": "one the ", "completion": "two"}])
    batch = load_samples(path, word_tokenizer(), 5).batch([0])
    assert (batch.tokens.tolist(), batch.labels.tolist()) == ([[1, 3, 4, 70_000, 2]], [[-100, -100, -100, 70_000, 2]])


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_its_real_prompt(tmp_path):
    forgetful = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('.')[-1]")
    assert one(tmp_path, {"messages": chat("a", "think.b", "c", "think.d")}, forgetful) == [
        "<u>a#\n<a>THINK.B$",
        "<u>a#\n<a>b#\n<u>c#\n<a>THINK.D$",
    ]


def test_a_template_gets_the_tools_and_the_same_date_on_any_day(tmp_path):
    template = "{{ strftime_now('%d.%m.%Y') }} {{ tools[0].name }}" + TEMPLATE
    record = {"messages": chat("a", "b"), "tools": [{"name": "saw"}]}
    assert one(tmp_path, record, template) == ["01.01.2025 saw<u>a#\n<a>B$"]


def test_every_format_gives_the_same_examples(tmp_path):
    chats = [chat("a,\n", '"b"'), [{"role": "system", "content": "s", "name": "n"}, *chat("c", "d")]]
    clean = write_records(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    (tmp_path / "windows.jsonl").write_text("\ufeff" + clean.read_text().replace("\\n", "\\r\\n"), newline="\r\n")
    pq.write_table(pa.table({"prompt": ["x", "y"], "messages": chats}), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["id", "Messages"], *enumerate(map(json.dumps, chats))])
    found = {load_samples(path, chat_tokenizer(), 32).fingerprint for path in tmp_path.iterdir()}
    assert len(found) == 1
    assert load_samples(clean, chat_tokenizer("!" + TEMPLATE), 32).fingerprint not in found
    (tmp_path / "b.csv").write_text("Prompt;Completion\na;b\n")
    assert shown(load_samples(tmp_path / "b.csv", byte_tokenizer(), 8)) == [["aB$"]]


def test_packing_keeps_each_example_once_and_whole_and_counts_what_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_EXAMPLES_AT_ONCE", 64)
    chance = random.Random(0)
    records = [
        {"prompt": f"{n}{'p' * chance.randrange(20)}", "completion": "c" * chance.randrange(9)} for n in range(300)
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    whole = [r["prompt"] + r["completion"].upper() + "$" for r in records if len(r["prompt"]) < 20]
    packed, single = (load_samples(path, byte_tokenizer(), 20, pack=pack) for pack in (True, False))
    assert shown(single) == [[text[:20]] for text in whole]
    assert sorted(text for row in shown(packed) for text in row) == sorted(text[:20] for text in whole)
    for samples in (packed, single):
        assert (samples.num_examples, samples.left_out) == (len(whole), 300 - len(whole))
        assert samples.truncated == sum(len(text) > 20 for text in whole) > 0
    assert packed.num_tokens == sum(len(text[:20]) for text in whole) > 0.9 * 20 * len(packed)


def test_the_packing_is_the_one_that_checkpoints_depend_on():
    """Never change this: every run that resumed would silently repeat and skip examples."""
    assert packing.pack_lengths([3, 9, 5, 1, 4, 5, 2, 6], 10) == [[0, 6], [1, 3], [2, 5], [4, 7]]


GOOD = {"messages": chat("a", "b")}
BAD = {
    "message 2 has the role 'gpt', but the roles are": {"messages": [*chat("a"), {"role": "gpt", "content": "b"}]},
    r"message 1 has no 'role', only \['who', 'value'\]": {"messages": [{"who": "human", "value": "a"}]},
    "message 2 has no 'content'": {"messages": chat("a", None)},
    "the content of message 2 holds 7": {"messages": chat("a", 7)},
    "message 1 is 'a', not an object": {"messages": ["a"]},
    "'messages' holds 'hi', but must be a list": {"messages": "hi"},
    "no message is an assistant's answer": {"messages": chat("a")},
    r"there is no column 'messages', only \['mesages'\]": {"mesages": chat("a", "b")},
    "the chat template fails on this: no tools": {"messages": [{"role": "tool", "content": "a"}, *chat("a", "b")]},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_record_names_its_file_and_line(tmp_path, message):
    strict = "{% if messages[0].role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}" + TEMPLATE
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 2: {message}"):
        load_samples(write_records(tmp_path / "a.jsonl", [GOOD, BAD[message]]), chat_tokenizer(strict), 32)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([GOOD], "line 1 is a conversation, but the model has no chat template"),
        ([{"prompt": "a"}], "line 1: there is no column 'text', 'messages', 'prompt' with 'completion'"),
        ([{"prompt": "a", "completion": "b"}, {"prompt": "a"}], "line 2: there is no column 'completion'"),
        ([{"prompt": "a" * 9, "completion": "b"}], "has an answer within its first 8 tokens. Raise seq_len"),
        ([{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}], "line 1: 'labels' does not match 'input_ids'"),
        ([{"input_ids": [1, -2]}], "line 1: 'input_ids' holds -2"),
    ],
)
def test_unusable_data_says_why(tmp_path, records, message):
    with pytest.raises(ValueError, match=message):
        load_samples(write_records(tmp_path / "a.jsonl", records), byte_tokenizer(), 8)


def test_documents_and_examples_do_not_share_a_corpus(tmp_path):
    write_records(tmp_path / "a.jsonl", [GOOD])
    (tmp_path / "b.txt").write_text("text")
    with pytest.raises(ValueError, match=r"a\.jsonl, line 1 is an example .*b\.txt is a document.* with weights"):
        load_samples(tmp_path, chat_tokenizer(), 8)


def test_token_ids_are_taken_as_they_are_from_any_format(tmp_path):
    ids = np.arange(60_000, 60_012)
    write_records(tmp_path / "a.jsonl", [{"input_ids": part.tolist()} for part in (ids[:5], ids[5:])])
    pq.write_table(pa.table({"input_ids": [ids]}), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", ids.reshape(2, 6).astype(">i4"))
    ids.astype("<u2").tofile(tmp_path / "a.bin")
    corpora = [load_samples(path, byte_tokenizer(), 4, token_type="uint16") for path in tmp_path.iterdir()]
    assert all(corpus[[0, 1, 2]].flatten().tolist() == ids.tolist() for corpus in corpora)
    assert len({(corpus.fingerprint, corpus.largest_id) for corpus in corpora}) == 1


def test_a_bad_token_file_is_named(tmp_path):
    (tmp_path / "odd.bin").write_bytes(bytes(6))
    np.save(tmp_path / "float.npy", np.ones(4))
    np.save(tmp_path / "object.npy", np.array([[1], [2, 3]], object))
    np.save(tmp_path / "minus.npy", np.array([1, -1]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "minus.npy").read_bytes()[:-8])
    cases = {"odd.bin": "not uint32", "float.npy": "float64", "object.npy": "object", "minus.npy": "id -1"}
    for name, message in (cases | {"cut.npy": "cut short"}).items():
        with pytest.raises(ValueError, match=f"{name} .*{message}"):
            load_corpus(tmp_path / name, byte_tokenizer(), 1, token_type="uint32")
    with pytest.raises(ValueError, match="Give token_type"):
        load_corpus(tmp_path / "odd.bin", byte_tokenizer(), 1)
