"""Where a run's data and model come from, and what it says about them."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from spola.checkpoint.manifest import read_manifest, write_manifest
from spola.storage import Folder
from tests.data.chats import chat, write_records
from tests.parallel.models import tiny_config
from tests.train.runs import Runs


@pytest.mark.parametrize("out", [None, "."])
def test_the_working_directory_is_data_without_the_runs_own_files(inputs, tmp_path, monkeypatch, capfd, out):
    shutil.copy(inputs / "text.txt", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPOLA_CACHE", "cache")
    runs = Runs(inputs, out, data=".", steps=2, ranks=1)
    runs.train(stop_after=1).train().train()
    assert "already finished" in capfd.readouterr().out


def test_a_share_is_held_out_and_bad_records_are_skipped_only_when_asked(inputs, tmp_path, capfd):
    records = [{"messages": chat(str(n), "b" * (n % 12))} for n in range(60)]
    data = write_records(tmp_path / "a.jsonl", [*records, {"messages": chat("a")}])
    flags = {"data": data, "chat_template": inputs / "template.jinja", "seq_len": 20, "steps": 1, "eval_share": 0.2}
    runs = Runs(inputs, tmp_path / "out", **flags)
    with pytest.raises(SystemExit, match=r"(?s)line 61: no message.*--skip-bad-records"):
        runs.train()
    runs.train(skip_bad_records=True)
    said = capfd.readouterr().err
    assert "--data: 1 bad record is left out:\n" in said
    assert "99% of the examples fit in --seq-len 22" in said
    assert "--eval-share: " in said
    assert runs.column("eval_loss")[0] > 0


def test_a_run_whose_tokens_a_correction_changed_is_told_so(runs, capfd):
    runs.train(stop_after=1, ranks=1)
    manifest = read_manifest(folder := Folder(runs.out / "checkpoints/step-00000001"))
    del manifest["state"]["reading_version"]
    manifest["state"]["identity"]["data"] = "as it was misread"
    write_manifest(folder, manifest)
    with pytest.raises(SystemExit, match=r"(?s)An earlier Spola began the run.*add --new-data"):
        runs.train(ranks=1)
    runs.train(new_data=True, stop_after=2, ranks=1)
    assert "at the start of the new data" in capfd.readouterr().err


def test_a_hub_model_is_pinned_and_needs_no_network(inputs, tmp_path, monkeypatch):
    """The Hub's cache holds two commits, and `main` moves from one to the other."""
    repository, commits = tmp_path / "hub/models--owner--tiny", ["a" * 40, "b" * 40]
    for seed, commit in enumerate(commits):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(tiny_config()).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commits[0])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    runs = Runs(inputs, tmp_path / "out", model="owner/tiny", from_scratch=None, lora=2, steps=2, ranks=1)
    runs.train(stop_after=1)
    (repository / "refs/main").write_text(commits[1])
    with pytest.raises(SystemExit, match=f"To go on, give --model owner/tiny@{commits[0]} "):
        runs.train()
    runs.train(model=f"owner/tiny@{commits[0]}")
    adapter = json.loads(runs.read("adapter/adapter_config.json"))
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("owner/tiny", commits[0])
    first = AutoModelForCausalLM.from_pretrained(repository / "snapshots" / commits[0])
    assert torch.equal(runs.weights()["lm_head.weight"], first.lm_head.weight)
