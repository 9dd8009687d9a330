"""What a run does about its --out: a rival, storage that cannot be used, and damaged files."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import uuid
from datetime import timedelta

import pytest
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

from spola.cli import main
from spola.storage import Folder
from spola.train.output import Output
from tests.checkpoint.models import flip
from tests.s3 import s3
from tests.test_launch import wait_until
from tests.train.kills import kinds, sweep
from tests.train.runs import STEPS, Runs


@pytest.fixture
def finished(unbroken, tmp_path):
    return unbroken.elsewhere(shutil.copytree(unbroken.out, tmp_path / "out"))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("storage", ["s3", "flock on each node", "no flock"])
@pytest.mark.long
def test_a_run_from_another_host_is_refused(runs, unbroken, before_step, monkeypatch, endpoint, storage):
    def flock(*_):
        if storage == "no flock":
            raise OSError(errno.ENOSYS, "no locks here")

    reached, gate = runs.out.with_name("reached"), runs.out.with_name("gate")
    runs = runs.elsewhere(f"s3://bucket/{uuid.uuid4()}") if storage == "s3" else runs
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("spola.storage.claim.EXPIRY_SECONDS", 6.0)
    before_step(3, lambda _: (reached.touch(), wait_until(gate.exists)))
    with s3(endpoint):
        process = runs.start()
        wait_until(reached.exists)
        monkeypatch.setenv("SPOLA_HOST_ID", "other")
        with pytest.raises(SystemExit, match="is in use by another run"):
            runs.train()
        gate.touch()
        process.join()
        runs.assert_same_as(unbroken)


@pytest.mark.long
def test_a_killed_run_on_another_host_is_waited_for_past_the_timeout(runs, before_step, monkeypatch, capfd):
    undo = before_step(1, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(SystemExit, match="SIGKILL"):
        runs.train()
    undo()
    claimed = Output.claimed

    def impatient(output):
        dist.group.WORLD.set_timeout(timedelta(seconds=2))
        stack = contextlib.ExitStack()
        stack.enter_context(claimed(output))
        dist.group.WORLD.set_timeout(timedelta(seconds=100))
        return stack

    monkeypatch.setattr(Output, "claimed", impatient)
    monkeypatch.setattr("spola.storage.claim.EXPIRY_SECONDS", 3.0)
    monkeypatch.setenv("SPOLA_HOST_ID", "other")
    runs.train(steps=1)
    assert "Waiting up to 3 s to see whether process" in capfd.readouterr().err
    assert not list(runs.out.glob("claim-*"))


def test_a_missing_bucket_stops_the_run_before_its_first_step(runs, before_step, endpoint):
    before_step(1, lambda _: 1 / 0)
    with (
        s3(endpoint),
        pytest.raises(SystemExit, match=r"--out s3://absent/run cannot be used: .*bucket does not exist"),
    ):
        runs.train(out="s3://absent/run")


@pytest.mark.parametrize(("rank", "call"), [(0, "pipe_file"), (1, "pipe_file"), (1, "rm")])
def test_so_does_a_rank_that_may_not_write(runs, before_step, monkeypatch, rank, call):
    allowed = getattr(LocalFileSystem, call)

    def refuse(fs, path, *args, **options):
        if os.environ.get("LOCAL_RANK") == str(rank) and path.startswith(str(runs.out)):
            raise PermissionError(errno.EACCES, "Access Denied")
        return allowed(fs, path, *args, **options)

    before_step(1, lambda _: 1 / 0)
    monkeypatch.setattr(LocalFileSystem, call, refuse)
    with pytest.raises(SystemExit, match="^" + "On rank 1: " * rank + "--out .* cannot be used: Access Denied"):
        runs.train()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model/model.safetensors", os.remove),
        ("model/model.safetensors", cut),
        ("model/model.safetensors", lambda path: path.write_bytes(bytes(path.stat().st_size))),
        ("model/config.json", cut),
        ("model/tokenizer.json", os.remove),
        ("model.step", lambda path: path.write_bytes(b"")),
    ],
)
def test_a_damaged_export_is_named_and_made_again(finished, unbroken, capfd, name, damage):
    damage(finished.out / name)
    finished.train()
    assert str(finished.out / name) in capfd.readouterr().err
    assert files(finished.out / "model") == files(unbroken.out / "model")
    assert finished.read("model.step") == b"%d\n" % STEPS


def test_so_is_a_damaged_adapter_but_an_edited_file_stays(inputs, tmp_path, capfd):
    runs = Runs(inputs, tmp_path, steps=1, **kinds(inputs)["LoRA"]).train()
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages }}")
    whole = files(tmp_path / "adapter")
    for name in ("adapter_model.safetensors", "chat_template.jinja"):
        cut(tmp_path / "adapter" / name)
        runs.train()
        assert f"adapter/{name}" in capfd.readouterr().err
        assert files(tmp_path / "adapter") == whole
    assert runs.read("model/chat_template.jinja") == b"{{ messages }}"


@pytest.mark.parametrize(
    ("name", "change", "message", "steps"),
    [
        ("metrics", lambda text: text[: text.index(b'{"step": 4') + 20], "sound only up to step 3", [1, 2, 3]),
        ("metrics", lambda text: b"", "should reach step 8", []),
        ("metrics", lambda text: text.replace(b'"step": 8', b'"stdp": 8'), "metrics.jsonl.after-7", range(1, 8)),
        ("metrics", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n").rstrip(), None, range(1, 9)),
        ("metrics", lambda text: text.replace(b'"step": 2', b'"step": 9'), "from step 2 on", [1, 9, *range(3, 9)]),
        ("exchange", lambda text: text[:-9], "should reach step 8", []),
    ],
)
@pytest.mark.long
def test_a_damaged_log_is_named_and_the_run_goes_on(finished, capfd, name, change, message, steps):
    path = finished.out / f"{name}.jsonl"
    path.write_bytes(change(path.read_bytes()))
    finished.train(steps=STEPS + 1)
    said = [line for line in capfd.readouterr().err.splitlines() if str(path) in line]
    assert [message in line for line in said] == ([True] if message else [])
    assert [line["step"] for line in finished.metrics(name)] == [*steps, STEPS + 1]


def test_a_changed_line_in_the_middle_is_named_and_kept(finished, capfd):
    path = finished.out / "metrics.jsonl"
    path.write_bytes(changed := path.read_bytes().replace(b'"step": 3', b'"stdp": 3'))
    finished.train()
    assert f"Line 3 of {path} is not a step's line" in capfd.readouterr().err
    assert path.read_bytes() == changed


@pytest.mark.parametrize("name", ["metrics.jsonl", "exchange.jsonl"])
@pytest.mark.long
def test_no_flipped_bit_in_a_log_gives_the_report_a_traceback(finished, monkeypatch, name):
    monkeypatch.setattr("spola.train.report.page.get_plotlyjs", str)
    monkeypatch.setattr("spola.train.report.page._section", lambda *_, **__: "")
    path, refusals = finished.out / name, 0
    for place in range(0, path.read_bytes().index(b"\n"), 5):
        flip(path, place)
        try:
            main(["report", str(finished.out)])
        except SystemExit as refusal:
            refusals += 1
            assert str(path) in str(refusal)  # noqa: PT017  (other changes are harmless)
        flip(path, place)
    assert refusals


def test_the_report_says_that_steps_are_missing(tmp_path, capfd):
    Folder(tmp_path).write("metrics.jsonl", b'{"step": 1, "loss": 3}\n{"step": 4, "loss": 2}\n')
    main(["report", str(tmp_path)])
    assert "metrics.jsonl has no line for 2 of the run's steps" in capfd.readouterr().err


@pytest.mark.long
def test_killed_runs_end_like_unbroken_ones(tmp_path, endpoint):
    hits, runs = sweep(tmp_path, endpoint, kills=4, only=["LoRA"])
    assert hits.total() == 4
    assert runs
