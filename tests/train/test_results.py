"""What a run leaves, starting from it, and the call from Python."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from spola.cli import main
from spola.data import byte_tokenizer
from spola.generate import generate
from spola.models.pretrained.naming import find_model
from spola.train import train
from tests.train.runs import Runs


@pytest.fixture
def tuning(inputs, tmp_path):
    return Runs(
        inputs, tmp_path / "first", model=inputs / "plain", from_scratch=None, steps=2, eval_data=inputs / "text.txt"
    )


def adapter_of(runs):
    return load_file(runs.out / "adapter/adapter_model.safetensors")


@pytest.mark.parametrize("lora", [None, 2])
def test_a_run_starts_from_a_finished_one(tuning, tmp_path, lora):
    first = tuning.train(lora=lora)
    second = first.elsewhere(tmp_path / "second").train(model=first.out)
    assert second.column("initial_eval_loss")[0] == pytest.approx(first.column("eval_loss")[-1], rel=1e-5)
    assert not (second.out / "adapter").exists()
    with pytest.raises(SystemExit, match="holds the result that the run starts from"):
        first.train(model=first.out)


@pytest.mark.long
def test_an_adapter_alone_is_written_and_goes_on_training(tuning, tmp_path):
    (tokenizer := byte_tokenizer()).add_tokens(["abc"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "text.txt").write_text("abc defabc g" * 20)
    tuning.flags |= {"data": tmp_path / "text.txt", "eval_data": tmp_path / "text.txt", "optimizer": "sgd", "lr": 0.3}
    tuning.flags |= {"decay": "none", "global_batch": 15, "no_merge": True}
    first = tuning.train(lora=3, lora_alpha=5, tokenizer=tmp_path / "tokenizer")
    assert not (first.out / "model").exists()
    assert any("trainable_tokens" in key for key in adapter_of(first))
    same = first.elsewhere(tmp_path / "same").train(model=first.out, lr=0, ranks=3)
    torch.testing.assert_close(adapter_of(same), adapter_of(first), rtol=0, atol=0)
    assert json.loads(same.read("adapter/adapter_config.json")) == json.loads(first.read("adapter/adapter_config.json"))
    more = first.elsewhere(tmp_path / "more").train(model=first.out / "adapter", tensor_parallel=2, stop_after=1)
    assert more.column("initial_eval_loss")[0] == pytest.approx(first.column("eval_loss")[-1], rel=1e-5)
    assert more.train(model=first.out / "adapter").column("eval_loss")[-1] < first.column("eval_loss")[-1]
    assert generate(more.out, "abc", max_new_tokens=2)
    with pytest.raises(SystemExit, match="first adapter: was"):
        more.train(model=shutil.copytree(more.out / "adapter", tmp_path / "other"))
    with pytest.raises(SystemExit, match="takes no other --lora"):
        same.train(model=first.out, lora=4)


def test_one_of_pefts_own_adapters_goes_on_with_its_ranks_and_scales(tuning, inputs, tmp_path):
    def adapted(**options):
        base = AutoModelForCausalLM.from_pretrained(inputs / "plain")
        return get_peft_model(
            base, LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "o_proj"], **options)
        )

    theirs = adapted(target_parameters=["experts.down_proj"], rank_pattern={"o_proj": 3}, use_rslora=True)
    theirs.save_pretrained(tmp_path / "theirs")
    tuning.train(adapter=tmp_path / "theirs", lr=0, sharding=2)
    ours, ids = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(inputs / "plain"), tuning.out / "adapter"),
        torch.arange(9)[None],
    )
    torch.testing.assert_close(ours(input_ids=ids).logits, theirs(input_ids=ids).logits)
    adapted(use_dora=True).save_pretrained(tmp_path / "dora")
    with pytest.raises(SystemExit, match="uses use_dora"):
        tuning.elsewhere(tmp_path / "out").train(model=tmp_path / "dora")


def test_a_merge_of_an_earlier_step_is_moved_out_of_the_way(tuning):
    merged = tuning.train(lora=2).weights()
    tuning.train(lora=2, steps=3, no_merge=True)
    assert not (tuning.out / "model").exists()
    torch.testing.assert_close(load_file(tuning.out / "model-earlier/model.safetensors"), merged)


@pytest.mark.long
def test_the_best_step_is_kept_through_a_resume_and_exported(tuning, inputs, tmp_path, capfd):
    (tmp_path / "held.txt").write_text("ahbgcfde hh aa gbdf c ecagxy")
    tuning.flags |= {"eval_data": tmp_path / "held.txt", "eval_every": 1, "steps": 12, "lr": 0.05, "keep": 1}
    tuning.flags |= {"global_batch": 15, "decay": "none"}  # So that it overfits.
    losses = tuning.train(keep_best=True, stop_after=11).train(keep_best=True, ranks=1).column("eval_loss")
    best = 1 + losses.index(min(losses))
    assert 1 < best < 11
    assert tuning.saved_steps() == [best, 12]
    assert f"Step {best} is kept, with a held-out loss of {min(losses):.4f}" in capfd.readouterr().out
    after = tuning.elsewhere(tmp_path / "after").train(model=tuning.out, steps=1)
    assert after.column("initial_eval_loss")[0] == pytest.approx(min(losses), rel=1e-5)
    main(["export", str(tuning.out), "--out", str(tmp_path / "exported")])
    torch.testing.assert_close(load_file(tmp_path / "exported/model.safetensors"), tuning.weights(), rtol=0, atol=0)
    written = (tuning.out / "model/model.safetensors").stat().st_mtime_ns
    tuning.train(keep_best=True)
    assert f"Step {best} is kept, with a held-out loss of {min(losses):.4f}" in capfd.readouterr().out
    assert (tuning.out / "model/model.safetensors").stat().st_mtime_ns == written


def test_keep_best_counts_what_came_before_it_and_says_when_training_only_harms(tuning, monkeypatch, capfd):
    def rising(trainer, _):
        return {"eval_loss": 1.0 + max((float(state["step"]) for state in trainer.optimizer.state.values()), default=0)}

    monkeypatch.setattr("spola.train.run.evaluate", rising)
    tuning.flags |= {"eval_every": 1, "ranks": 1}
    assert tuning.train(stop_after=1).train(keep_best=True).column("eval_loss") == [2, 3]
    printed = capfd.readouterr()
    assert "Step 1 is kept" in printed.out
    assert "No step has beaten" in printed.err
    tuning.train()
    assert "the last step is exported in place of the best" in capfd.readouterr().err


@pytest.mark.long
def test_a_run_that_has_gone_on_since_is_named_as_a_start_and_as_an_adapters_base(tuning, tmp_path, capfd):
    tuning.flags |= {"ranks": 1}
    adapted = tuning.train().elsewhere(tmp_path / "adapted").train(model=tuning.out, lora=2, no_merge=True)
    assert find_model(str(adapted.out)).adapter
    assert "other weights" not in capfd.readouterr().err
    find_model(str(tuning.train(steps=4, stop_after=3).out))
    assert "has gone on since" in capfd.readouterr().err
    tuning.train(steps=4)
    find_model(str(adapted.out))
    assert "was trained on other weights" in capfd.readouterr().err


def test_python_runs_what_the_command_does(inputs, unbroken, tmp_path):
    (tmp_path / "run.toml").write_text("seq_len = 8\nlr = 5.0")
    options = {name: value for name, value in unbroken.flags.items() if name != "seq_len"} | {"out": tmp_path / "out"}
    stopped = train(config=tmp_path / "run.toml", stop_after=3, **options)
    assert (stopped.step, stopped.model) == (3, None)
    assert train(config=tmp_path / "run.toml", **options).model == str(tmp_path / "out/model")
    unbroken.elsewhere(tmp_path / "out").assert_same_as(unbroken)
    cases = {
        "Did you mean lr": {"learning_rate": 1.0},
        "sets steps to 'ten', but it must be a whole number": {"steps": "ten"},
        r"^merge=False has no effect without lora": {"merge": False},
        "seq_len: was 8, is 4": {"seq_len": 4},
    }
    for message, changes in cases.items():
        with pytest.raises(ValueError, match=message):
            train(**options | changes)
