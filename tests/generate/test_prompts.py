"""Many prompts at once, the chat, and the call from Python."""

import bz2
import gzip
import io
import json
import lzma
import os
import pty
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from spola.cli import main
from spola.data import byte_tokenizer
from spola.generate import generate
from spola.generate.prompts import Prompter
from spola.generate.settings import Settings
from spola.generate.source import find_source
from tests.data.chats import write_records
from tests.generate.test_models import plain

TEXTS = ["A shuttle", "x", "goes to and fro", "Weft", "warp", "A loom"]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def copy_of(saved, name, folder, **generation):
    shutil.copytree(saved / name, folder)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (tokenizer := byte_tokenizer()).chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def alone(model, text, seed=0, **options):
    torch.manual_seed(seed)
    tokens = model.generate(torch.tensor([list(text.encode())]), **options)[0, len(text.encode()) :]
    return byte_tokenizer().decode(tokens, skip_special_tokens=True), len(tokens)


@pytest.mark.parametrize(("name", "ranks"), [("granitemoe", 1), ("mixtral", 2), ("gpt_oss", 2), ("jamba", 1)])
def test_each_prompt_gets_the_text_that_transformers_gives_it_alone(saved, tmp_path, capfd, name, ranks):
    folder = copy_of(saved, name, tmp_path / "model", eos_token_id=list(range(1, 256, 9)), repetition_penalty=1.5)
    records = [{"prompt": text, "id": text, "seed": len(text)} for text in TEXTS]
    write_records(tmp_path / "in.jsonl", [*records, {"messages": [{"role": "user", "content": "Hi"}]}])
    words = ["--max-new-tokens", "10", "--temperature", "0.7", "--batch", "3", "--ranks", str(ranks)]
    main(["generate", "--model", str(folder), "--prompts", str(tmp_path / "in.jsonl"), *words])
    lines, model = [json.loads(line) for line in capfd.readouterr().out.splitlines()], plain(folder)
    options = {"max_new_tokens": 10, "do_sample": True, "temperature": 0.7, "top_k": 0}
    expected = [
        *(alone(model, text, len(text), **options) for text in TEXTS),
        alone(model, "<user>Hi<assistant>", **options),
    ]
    assert [(line["text"], line["tokens"]) for line in lines] == expected
    assert [line.get("id") for line in lines] == [*TEXTS, None]
    assert all(line["finish_reason"] == "stop" for line in lines if line["tokens"] < 10)
    assert len({line["tokens"] for line in lines}) > 1, "they end at different times"


def test_a_bad_line_is_named_before_any_weight_is_read(saved, tmp_path):
    folder = copy_of(saved, "granitemoe", tmp_path / "model")
    (folder / "model.safetensors").unlink()
    answered = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    cases = {
        "line 2: this is not valid JSON.*Give a line such as": "Hello",
        "line 2 has 'max_tokens'": '{"prompt": "a", "max_tokens": 3}',
        "line 2: .* either 'prompt' or 'messages'": '{"text": "a"}',
        "line 2: the last message is the assistant's": json.dumps({"messages": answered}),
        "line 2: 'seed' is -1": '{"prompt": "a", "seed": -1}',
        "line 2 is empty": '{"prompt": ""}',
        "line 2 has 3000 tokens": json.dumps({"prompt": "a" * 3000}),
    }
    for message, line in cases.items():
        (tmp_path / "in.jsonl").write_text(f'{{"prompt": "a"}}\n{line}\n', "utf-8-sig", newline="\r\n")
        with pytest.raises(SystemExit, match=message):
            main(["generate", "--model", str(folder), "--prompts", str(tmp_path / "in.jsonl")])
    with pytest.raises(SystemExit, match="needs a terminal"):
        main(["generate", "--model", str(folder)])


def test_a_compressed_file_sharegpts_turns_and_a_seed_from_pandas_read_as_the_plain_ones(saved, tmp_path):
    folder = str(copy_of(saved, "granitemoe", tmp_path / "model"))
    prompter = Prompter(find_source(folder), Settings(folder))
    line = {"conversations": [{"from": "human", "value": "Hi"}], "seed": 3.0}
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(json.dumps(line).encode()))
    plain_line = {"messages": [{"role": "user", "content": "Hi"}], "seed": 3}
    assert prompter.read_file(str(tmp_path / "in.jsonl.gz")) == [prompter.read("", plain_line)]


@pytest.mark.parametrize("codec", [gzip, bz2, lzma], ids=lambda codec: codec.__name__)
def test_any_damage_to_a_compressed_file_is_an_error_with_its_name(saved, tmp_path, codec):
    folder = str(copy_of(saved, "granitemoe", tmp_path / "model"))
    prompter = Prompter(find_source(folder), Settings(folder))
    path = tmp_path / f"in.jsonl.{ {gzip: 'gz', bz2: 'bz2', lzma: 'xz'}[codec] }"
    path.write_bytes(whole := codec.compress(b'{"prompt": "a"}\n' * 3))
    assert prompter.read_file(str(path)) == [prompter.read("", {"prompt": "a"})] * 3
    for damaged in (b"", whole[:-5], whole[:10] + b"\xff" * 8 + whole[18:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{path.name} cannot be"):
            prompter.read_file(str(path))


def test_prompts_come_through_a_named_pipe_or_pythons_own_standard_input(saved, tmp_path, monkeypatch):
    folder = str(copy_of(saved, "granitemoe", tmp_path / "model"))
    prompter, line = Prompter(find_source(folder), Settings(folder)), b'{"prompt": "a"}\n'
    expected = [prompter.read("", {"prompt": "a"})]
    os.mkfifo(pipe := tmp_path / "in.jsonl.gz")
    with ThreadPoolExecutor() as writer:
        writer.submit(pipe.write_bytes, gzip.compress(line))
        assert prompter.read_file(str(pipe)) == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line)))
    assert prompter.read_file("-") == expected


def test_an_archive_or_a_missing_file_of_prompts_is_called_that(saved, tmp_path):
    folder = str(copy_of(saved, "granitemoe", tmp_path / "model"))
    prompter = Prompter(find_source(folder), Settings(folder))
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("in.jsonl", '{"prompt": "a"}\n')
    with pytest.raises(ValueError, match=r"in\.zip is an archive\. Unpack it\.$"):
        prompter.read_file(str(tmp_path / "in.zip"))
    with pytest.raises(ValueError, match=r"gone\.jsonl cannot be read: No such file or directory$"):
        prompter.read_file(str(tmp_path / "gone.jsonl"))


def test_python_gets_the_texts_and_errors_in_its_own_words(saved, tmp_path):
    model = plain(folder := copy_of(saved, "mixtral", tmp_path / "model"))
    expected = [alone(model, text, max_new_tokens=5)[0] for text in ("x", "<user>Hi<assistant>")]
    assert generate(folder, prompts=["x", [{"role": "user", "content": "Hi"}]], max_new_tokens=5, ranks=2) == expected
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(generate, folder, "Hi", chat=True, max_new_tokens=5).result() == expected[1]
    with pytest.raises(ValueError, match=r"^top_k and top_p shape sampling, but temperature is 0"):
        generate(folder, "x", top_k=3)
    with pytest.raises(ValueError, match="Did you mean max_new_tokens"):
        generate(folder, "x", max_tokens=3)


def on_terminal(terminal, out, words):
    os.dup2(terminal, 0)
    with open(0, closefd=False) as sys.stdin, out.open("w") as sys.stdout, open(terminal, "w") as sys.stderr:  # noqa: PTH123
        main(words)


@pytest.mark.parametrize(("name", "ranks"), [("granitemoe", 2), ("olmoe", 1)])
def test_without_a_prompt_a_terminal_gets_a_chat_that_remembers(saved, tmp_path, name, ranks):
    model = plain(folder := copy_of(saved, name, tmp_path / "model", suppress_tokens=[*range(33), *range(127, 256)]))
    ours, theirs = pty.openpty()
    words = ["generate", "--model", str(folder), "--max-new-tokens", "6", "--ranks", str(ranks), "--system", "S"]
    (process := get_context("fork").Process(target=on_terminal, args=(theirs, tmp_path / "out", words))).start()
    os.close(theirs)
    for typed in ("Hi\n", "And?\n", "/clear\n", "Hi\n", "\x04"):
        shown = b""
        while not shown.endswith(b"\n> "):
            shown += os.read(ours, 4096)
        os.write(ours, typed.encode())
    process.join()
    os.close(ours)
    assert process.exitcode == 0
    first, _ = alone(model, opening := "<system>S<user>Hi<assistant>", max_new_tokens=6)
    second, _ = alone(model, f"{opening}{first}<user>And?<assistant>", max_new_tokens=6)
    assert (tmp_path / "out").read_text().splitlines() == [first, second, first]
