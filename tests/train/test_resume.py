import shutil

import pytest
import torch

from spola.data import byte_tokenizer
from tests.parallel.models import tiny_config
from tests.s3 import s3
from tests.train.runs import STEPS, Runs


def test_resumed_runs_equal_the_unbroken_one_bit_for_bit_with_dropout(runs, unbroken):
    for step in (1, 3, 4, 7):  # An epoch ends with step 3, and the third one holds step 7.
        runs.train(stop_after=step)
        assert runs.column("step")[-1] == runs.saved_steps()[-1] == step
        assert not (runs.out / "model").exists()
    runs.train().assert_same_as(unbroken)


def test_dropout_is_on_and_differs_by_step(runs):
    runs.train(lr=0, global_batch=15, steps=2)
    assert abs(runs.column("loss")[0] - runs.column("loss")[1]) > 1e-3


def test_other_layouts_see_the_same_samples_and_take_the_same_steps(inputs, tmp_path):
    alone, moved = (Runs(inputs, tmp_path / name, model=inputs / "plain") for name in ("alone", "moved"))
    alone.train(ranks=1)
    moved.train(ranks=4, expert_parallel=2, stop_after=3).train(ranks=3, micro_batch=1, stop_after=5).train(ranks=4)
    assert moved.column("samples") == alone.column("samples")
    for name in ("loss", "balance_loss", "grad_norm"):
        assert moved.column(name) == pytest.approx(alone.column(name), rel=1e-4)
    torch.testing.assert_close(moved.weights(), alone.weights(), atol=1e-4, rtol=0)


@pytest.mark.long
def test_another_global_batch_goes_on_at_the_next_sample(runs, unbroken):
    runs.train(stop_after=2).train(global_batch=3)
    stream, expected = ([sample for batch in r.column("samples") for sample in batch] for r in (runs, unbroken))
    assert stream == expected[: 2 * 5 + 6 * 3]


@pytest.fixture
def finished(runs, unbroken):
    shutil.copytree(unbroken.out, runs.out)
    return runs


@pytest.mark.long
def test_a_finished_run_says_so_and_restores_a_lost_export(finished, unbroken, capfd):
    written = (finished.out / "model" / "config.json").stat().st_mtime_ns
    finished.train()
    assert f"already finished at step {STEPS}" in capfd.readouterr().out
    assert (finished.out / "model" / "config.json").stat().st_mtime_ns == written
    shutil.rmtree(finished.out / "model")
    finished.train().assert_same_as(unbroken)
    assert finished.read("metrics.jsonl") == unbroken.read("metrics.jsonl")


@pytest.mark.long
def test_a_longer_run_replaces_the_model(finished, unbroken):
    finished.train(steps=STEPS + 1)
    assert finished.column("step") == list(range(1, STEPS + 2))
    assert not torch.equal(finished.weights()["lm_head.weight"], unbroken.weights()["lm_head.weight"])


@pytest.mark.long
def test_milestones_outlive_retention_and_a_run_can_go_back_to_one(runs, unbroken):
    runs.flags |= {"save_every": 2, "keep": 2, "milestones": 3}
    runs.train(stop_after=3).train(lr=0.5)
    assert runs.saved_steps() == [3, 6, 8]
    with pytest.raises(SystemExit, match="5"):
        runs.train(resume_from=5)
    runs.train(resume_from=3, stop_after=4)
    assert runs.column("step") == [1, 2, 3, 4]
    runs.train().assert_same_as(unbroken)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(runs, unbroken, capfd):
    runs.train(save_every=2, stop_after=4)
    victim = max(runs.out.glob("checkpoints/*/*.safetensors"))
    victim.write_bytes(victim.read_bytes()[:-4] + b"ruin")
    with (runs.out / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')
    runs.train().assert_same_as(unbroken)
    said = capfd.readouterr().err
    assert victim.name in said
    assert "Resumed from step 2" in said


def test_a_run_with_no_sound_checkpoint_does_not_start_over(finished, unbroken):
    victim = max(finished.out.glob("checkpoints/*/*.safetensors"))
    victim.unlink()
    with pytest.raises(SystemExit, match=victim.name):
        finished.train()
    assert finished.read("metrics.jsonl") == unbroken.read("metrics.jsonl")


def test_changed_inputs_are_refused_with_both_values(finished, unbroken, inputs, tmp_path):
    (tmp_path / "other.txt").write_text((inputs / "text.txt").read_text()[::-1])
    tiny_config(attention_dropout=0.3, num_experts_per_tok=3).save_pretrained(tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["zzz"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    cases = {
        "--seed: was 0, is 1": {"seed": 1},
        "--seq-len: was 8, is 9": {"seq_len": 9},
        r"data: was (\w+), is (?!\1)": {"data": tmp_path / "other.txt"},
        r"tokenizer: was (\w+), is (?!\1)": {"tokenizer": tmp_path / "tokenizer"},
        "num_experts_per_tok: was 2, is 3": {"model": tmp_path / "model"},
        "first weights: was drawn from the seed, is": {"model": inputs / "plain", "from_scratch": None},
        "--optimizer: was adamw, is sgd": {"optimizer": "sgd"},
    }
    for message, flags in cases.items():
        with pytest.raises(SystemExit, match=message):
            finished.train(steps=STEPS + 1, **flags)
    assert finished.saved_steps() == [STEPS]
    finished.assert_same_as(unbroken)


def test_moved_inputs_are_not_changed_inputs(finished, inputs, tmp_path, capfd):
    moved = shutil.copytree(inputs, tmp_path / "moved")
    finished.train(model=moved / "dropout", data=moved / "text.txt")
    assert "already finished" in capfd.readouterr().out


@pytest.mark.long
def test_out_may_be_a_storage_url(inputs, unbroken, endpoint):
    runs = Runs(inputs, "s3://bucket/train", save_every=4)
    with s3(endpoint):
        runs.train(stop_after=5).train(resume_from=4).assert_same_as(unbroken)
