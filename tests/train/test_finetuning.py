"""Chats, LoRA, evaluation, balance, mixtures and logs, as whole runs that stop, resume and change their layout."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from spola.checkpoint.reader import Reader
from spola.data import DistributedBatchSampler, load_samples
from spola.storage import Folder
from spola.train.logs import exchange_log
from tests.data.chats import chat_tokenizer
from tests.parallel.models import tiny_config
from tests.train.runs import BATCH, SAMPLES, Runs


def everything(inputs, out, **flags):
    usual = {
        "data": [inputs / "chats.jsonl", inputs / "text.txt"],
        "weights": [3, 1],
        "chat_template": inputs / "template.jinja",
        "eval_data": inputs / "held-out.jsonl",
        "eval_every": 2,
        "stats_every": 2,
        "seq_len": 32,
        "steps": 5,
        "balance": "global",
        "balance_coef": 0.5,
        "z_loss": 0.01,
        "skip_positions": "7:13",
    }
    return Runs(inputs, out, **usual | flags)


@pytest.fixture(scope="module", params=["lora", "bias"])
def alone(request, inputs, tmp_path_factory):
    """An unbroken run on one rank."""
    folder = tmp_path_factory.mktemp(request.param)
    tiny_config("deepseek_v3").save_pretrained(folder / "biased")
    lora = {"model": inputs / "plain", "from_scratch": None, "lora": 2}
    flags = lora if request.param == "lora" else {"model": folder / "biased", "bias_rate": 0.05}
    return everything(inputs, folder / "out", ranks=1, **flags).train()


@pytest.mark.long
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(alone, tmp_path):
    alone.elsewhere(tmp_path).train(stop_after=3).train().assert_same_as(alone)


@pytest.mark.long
def test_other_layouts_take_the_same_steps_and_evaluate_each_sample_once(alone, tmp_path):
    moved = alone.elsewhere(tmp_path)
    moved.train(ranks=4, expert_parallel=2, sharding=2, tensor_parallel=2, recompute=True, stop_after=2)
    moved.train(ranks=3, micro_batch=1)
    for name in ("samples", "consumed_samples", "tokens", "eval_tokens", "eval_samples"):
        assert moved.column(name) == alone.column(name)
    for name in ("loss", "balance_loss", "z_loss", "grad_norm", "eval_loss", "initial_eval_loss", "imbalance"):
        np.testing.assert_allclose(*(np.array(run.column(name), float) for run in (moved, alone)), 1e-4, err_msg=name)
    torch.testing.assert_close(moved.weights(), alone.weights(), atol=2e-4, rtol=0)
    assert moved.column("consumed_samples") == [5, 16, 21, 26, 31]
    assert moved.column("resumed_from") == [None, None, 2, None, None]

    lines, tokens = moved.metrics("exchange"), moved.column("tokens")
    assert [(line["step"], line["steps"], len(line["waited"])) for line in lines] == [(2, 2, 4), (4, 2, 3), (5, 1, 3)]
    assert [line["expert_rows"] for line in lines] == [line["expert_rows"] for line in alone.metrics("exchange")]
    assert {sum(rows) for rows in lines[1]["expert_rows"]} == {2 * (tokens[2] + tokens[3])}
    assert lines[0]["waited"][0][1] + lines[0]["waited"][1][0] > 0 == lines[0]["waited"][0][2]


def test_the_held_out_loss_is_that_of_the_exported_model_on_each_answer(alone, inputs):
    model = AutoModelForCausalLM.from_pretrained(alone.out / "model")
    singles = load_samples(inputs / "held-out.jsonl", chat_tokenizer(), 32, pack=False).batch(range(7))
    loss = model(input_ids=singles.tokens, labels=singles.labels).loss.item()
    assert [value is not None for value in alone.column("eval_loss")] == [False, True, False, True, True]
    assert alone.column("eval_loss")[-1] == pytest.approx(loss, rel=1e-5)
    assert alone.column("eval_tokens")[-1] == sum(number % 5 + 1 for number in range(20, 27))
    assert loss < alone.column("initial_eval_loss")[0]


def test_a_finished_run_gives_the_loss_of_the_held_out_data_that_it_is_given_now(alone, inputs, capfd):
    model = AutoModelForCausalLM.from_pretrained(alone.out / "model")
    singles = load_samples(inputs / "chats.jsonl", chat_tokenizer(), 32, pack=False).batch(range(17))
    before = alone.read("metrics.jsonl")
    alone.train(eval_data=inputs / "chats.jsonl")
    printed = float(capfd.readouterr().out.partition("The held-out loss is ")[2][:6])
    assert printed == pytest.approx(model(input_ids=singles.tokens, labels=singles.labels).loss.item(), abs=1e-4)
    assert alone.read("metrics.jsonl") == before


def test_other_data_goes_on_with_the_optimizer_and_repeats_no_sample(runs, inputs, tmp_path):
    np.save(tmp_path / "more.npy", np.arange(80))
    runs.flags |= {"ranks": 1, "steps": 4}
    mixed = {"data": [tmp_path / "more.npy", inputs / "text.txt"], "weights": [1, 1]}
    runs.train(stop_after=1)
    with pytest.raises(SystemExit, match="add --new-data"):
        runs.train(**mixed)
    runs.train(**mixed, new_data=True, stop_after=2).train(**mixed, new_data=True)
    assert runs.column("consumed_samples") == [5, 5, 10, 15]
    first, *later = runs.column("samples")
    text = first + [sample - 10 for batch in later for sample in batch if sample >= 10]
    assert text == DistributedBatchSampler(SAMPLES, BATCH + 8).global_ids(0)
    assert Reader(Folder(runs.out / "checkpoints/step-00000004")).read("optimizer/lm_head.weight/step") == 4


def test_skipped_samples_are_in_no_epoch(runs, unbroken):
    runs.train(skip_samples=["3:9", 14], ranks=1)
    kept = [[sample for sample in batch if sample < 3 or 9 <= sample < 14] for batch in unbroken.column("samples")]
    assert runs.column("samples") == kept
    assert runs.column("tokens") == [8 * len(batch) for batch in kept]


def test_token_ids_need_no_tokenizer_and_export_none(runs, tmp_path):
    tiny_config(vocab_size=1000).save_pretrained(tmp_path / "wide")
    np.arange(900, 1000, dtype="<u2").tofile(tmp_path / "ids.bin")
    runs.train(model=tmp_path / "wide", data=tmp_path / "ids.bin", token_type="uint16", steps=1, ranks=1)
    assert runs.column("loss")[0] == pytest.approx(math.log(1000), abs=1)
    assert not list(runs.out.glob("model/token*"))


def test_a_preview_marks_the_labelled_tokens_and_counts_the_truncated(inputs, tmp_path, capsys):
    run = everything(inputs, tmp_path / "out", data=inputs / "chats.jsonl", weights=None, skip_positions=None)
    run.train(preview=9)
    printed = capsys.readouterr().out
    assert "--- example 2 of 2" in printed
    assert "<u>13\\x00\n<a>⟦bbb\\x00⟧\n" in printed
    run.train(preview=2, seq_len=12, no_pack=True)
    printed = capsys.readouterr().out
    assert "--data: 17 examples in 17 samples, 96% full; 7 truncated at --seq-len 12." in printed
    assert printed.count("\nSample ") == 2
    assert not run.out.exists()


@pytest.mark.ranks(4, backend="spola")
def test_the_table_of_waits_stays_small_and_names_the_slowest_ranks():
    waited = torch.tensor([1.0, 2.0, 8.0, 4.0], dtype=torch.float64) * (dist.get_rank() + 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange_log, "_LARGEST_SIDE", 2)
        summary = exchange_log.summarise_waits(waited, [0, 1, 2, 3], torch.device("cpu"))
    assert (summary["rank_group"], summary["waited"]) == (2, [[2, 9], [5.25, 22]])
    assert summary["slowest"] == [[2, pytest.approx(56 / 3)], [3, 8], [1, pytest.approx(16 / 3)], [0, 3]]
