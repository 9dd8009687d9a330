"""What holds for every command: limits, Ctrl-C, and text that stays text."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from multiprocessing import get_context
from pathlib import Path

import pytest

from spola.cli import main
from spola.interrupts import interruptible

ESCAPE = "\x1b]0;title\x07"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --global-batch 1000000000", "--global-batch is 1000000000, but the limit is 1,048,576"),
        ("check --seq-len 10000000", "--seq-len is 10000000, but the limit is 4,194,304"),
        ("train --global-batch 1000000 --seq-len 1000000", "1,000,000,000,000 tokens a step, but the limit"),
        ("train --ranks 100000", "--ranks is 100000, but a host runs at least one rank and at most 1,024"),
        ("train --ranks 1000000 --dry-run", "--ranks is 1000000, but the limit is 131,072"),
        ("generate --model m --prompt p --ranks 100000", "--ranks is 100000"),
        (f"train --steps {10**400}", "--steps is 1.*, but the limit is"),
        (f"train --preview {10**30}", "--preview is 1.* at most"),
        ("train --model m --lora 1000000000", "--lora is 1000000000, but the limit is 65,536"),
        ("train --timeout 1e300", "--timeout is 1e.300, but the limit is"),
        ("plan --mesh 4 --source S0/100000000 --shape 1000000000 8", "400,000,000 blocks on 4 ranks, but the limit"),
        ("plan --mesh 4 --source S0/60000 --target S1/60000 --shape 999999 999999", "14,400,000,000 blocks"),
    ],
    ids=lambda value: value[:40],
)
def test_input_past_a_limit_is_refused(words, message):
    with pytest.raises(SystemExit, match=message):
        main(words.split())


def test_a_limit_is_checked_before_anything_large_is_loaded():
    result = subprocess.run(
        [sys.executable, "-m", "spola", "train", "--seq-len", "10000000"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (1, "--seq-len is 10000000, but the limit is 4,194,304.\n")


@pytest.mark.parametrize(
    "words",
    [
        ["train", "--config", "keys.toml"],
        ["train", "--config", f"absent{ESCAPE}.toml"],
        ["train", "--preview", "1", "--data", f"absent{ESCAPE}.txt"],
        ["train", "--ranks", "1", "--data", f"bad{ESCAPE}.jsonl"],
        ["train", "--strategy", f"absent{ESCAPE}"],
        ["train", "--steps", ESCAPE],
        ["train", f"--{ESCAPE}"],
        ["generate", "--model", f"./{ESCAPE}", "--prompt", "a"],
        ["export", ESCAPE, "--out", "model"],
        ["report", ESCAPE],
        ["plan", "--mesh", ESCAPE],
        [f"--{ESCAPE}"],
        [ESCAPE],
    ],
    ids=ascii,
)
def test_terminal_escapes_in_names_and_keys_are_spelt_out(words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.toml").write_text('"\\u001b]0;title\\u0007" = 1')
    (tmp_path / f"bad{ESCAPE}.jsonl").write_text("{")
    with pytest.raises(SystemExit) as refusal:
        main(words)
    said = str(refusal.value) + "".join(capfd.readouterr())
    assert refusal.value.code
    assert "\x1b]" not in said
    assert "\x07" not in said


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def swallowed_by_a_library(_):
    try:
        press_ctrl_c()
    except BaseException:
        time.sleep(100)


def turned_into_another_error(_):
    try:
        press_ctrl_c()
    except BaseException as error:
        raise ImportError("numpy failed to import") from error


def dropped_in_a_finaliser(_):
    type("Doomed", (), {"__del__": lambda _: press_ctrl_c()})()


def during_an_import(folder):
    (folder / "slow.py").write_text("import signal\ntry: signal.raise_signal(signal.SIGINT)\nfinally: print('went on')")
    sys.path.append(str(folder))
    __import__("slow")


def run_interruptibly(function, folder):
    def body():
        sys.unraisablehook = sys.__unraisablehook__
        with interruptible():
            function(folder)

    process = get_context("fork").Process(target=body)
    process.start()
    process.join(30)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize(
    "function", [swallowed_by_a_library, turned_into_another_error, dropped_in_a_finaliser, during_an_import]
)
def test_ctrl_c_ends_the_process_quietly_whatever_becomes_of_the_exception(function, tmp_path, capfd):
    assert run_interruptibly(function, tmp_path) == 130
    assert capfd.readouterr() == ("", "")


def test_ctrl_c_lets_the_process_clean_up_even_if_it_arrives_twice(tmp_path):
    def work(folder):
        try:
            press_ctrl_c()
        finally:
            press_ctrl_c()
            (folder / "cleaned").touch()

    assert run_interruptibly(work, tmp_path) == 130
    assert (tmp_path / "cleaned").exists()


def test_ctrl_c_while_the_command_loads_torch_prints_nothing(tmp_path):
    command = [sys.executable, "-m", "spola", "train", "--out", str(tmp_path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        while "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)


@pytest.mark.parametrize("command", ["train", "generate", "check", "export", "bench generate"])
def test_help_explains_each_option_under_its_topic_with_its_true_default(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    text = capsys.readouterr().out
    assert "None" not in text
    assert not re.search(r"(?m)^  --\S+( \S+)*\n(?! {3})", text), "an option has no help"
    if command == "train":
        topics = dict(re.findall(r"(?ms)^(\w[\w ]+):\n(.*?)\n(?:\n|\Z)", text))
        assert "--global-batch N Samples in a step, over all ranks. Default: 16." in " ".join(
            topics["Length and batch"].split()
        )
        assert re.findall(r"(?m)^  (--[\w-]+)", topics["Options"]) == ["--config", "--preview"]


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("train --learning-rate 1e-4", "--lr"),
        ("train --batch-size=4", "--global-batch"),
        ("train --output_dir x", "--out"),
        ("train --epohcs 2", "--epochs"),
        ("generate --model m --batch-size 4", "--batch"),
    ],
)
def test_other_trainers_flags_get_a_hint(words, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert f"Did you mean {meant}?" in capsys.readouterr().err
