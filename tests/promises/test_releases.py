"""What each release gave its users still holds. Its folder here was written by `record`, with that release."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import spola.train.run  # noqa: F401  (imported once, before any fork)
from spola import fleet
from spola.cli import main
from tests.fleet.jobs import launched
from tests.promises import interface, record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


def read(name):
    return json.loads(Path(name).read_text())


def breaks(then, now):
    """How a call that fitted the parameters `then` may not fit those `now`."""
    positional = [[p for p in side if p[1].startswith("POSITIONAL")] for side in (then, now)]
    moved = [old[0] for old, new in zip(*positional, strict=False) if old[0] != new[0]]
    current = {name: (kind, default) for name, kind, default in now}
    changed = [
        name
        for name, kind, default in then
        if name not in current
        or current[name][0] not in (kind, "POSITIONAL_OR_KEYWORD")
        or default not in (None, current[name][1])
    ]
    known = {name for name, _, _ in then}
    required = [name for name, kind, default in now if name not in known and default is None and "VAR" not in kind]
    return moved + changed + required


def test_the_comparison_sees_each_way_to_break_a_call():
    then = interface.parameters(lambda a, b=1, *, c=2: None)
    assert not breaks(then, interface.parameters(lambda a=0, b=1, c=2, *, d=3: None))
    for now in (
        lambda a, b=1: None,
        lambda a, b=5, *, c=2: None,
        lambda a, d=0, b=1, *, c=2: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=1, *, c=2, d: None,
    ):
        assert breaks(then, interface.parameters(now))


def test_every_released_name_takes_the_calls_that_it_took(release):
    then, now = read("names.json"), interface.names()
    assert len(then) > 200
    assert not then.keys() - now.keys()
    assert not {name: broken for name in then if then[name] and (broken := breaks(then[name], now[name]))}


def test_every_released_flag_is_there_with_its_choices_and_default(release):
    then, now = read("commands.json"), interface.commands()
    assert "--no-recompute" in then["train"]["flags"]
    for name, command in then.items():
        flags = dict(flag.partition(" ")[::2] for flag in now[name]["flags"])
        for flag, choices in (flag.partition(" ")[::2] for flag in command["flags"]):
            kept = set(flags[flag].strip("{}").split(",")) | {"", "None"}  # Any optional value may be None.
            assert set(choices.strip("{}").split(",")) <= kept, (name, flag)
        defaults = {option: default for option, default in command["defaults"].items() if default is not None}
        assert defaults.items() <= now[name]["defaults"].items(), name
        assert None not in dict(now[name]["defaults"].items() - command["defaults"].items()).values(), name


def assert_finished_as_released(name):
    ours, theirs = (
        [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        for run in (name, f"{name}-finished")
    )
    assert [line["samples"] for line in ours] == [line["samples"] for line in theirs]
    for key in ("loss", "balance_loss", "grad_norm", "lr"):
        assert [line[key] for line in ours] == pytest.approx([line[key] for line in theirs], rel=1e-4), key
    files = [path.relative_to(f"{name}-finished") for path in Path(f"{name}-finished").rglob("*.safetensors")]
    assert len(files) == (2 if name == "lora" else 1)
    for file in files:
        torch.testing.assert_close(load_file(name / file), load_file(f"{name}-finished" / file), rtol=0, atol=2e-5)
    return ours


@pytest.mark.parametrize("name", record.RUNS)
def test_a_stored_run_goes_on_to_the_model_of_its_release(release, name):
    main([*record.RUNS[name].split(), "--ranks", "3"])
    assert assert_finished_as_released(name)[record.STOP]["resumed_from"] == record.STOP


@pytest.mark.parametrize("name", record.RUNS)
def test_a_seed_gives_the_released_weights_and_order_of_samples(release, name):
    shutil.rmtree(name)
    main([*record.RUNS[name].split(), "--ranks", "1"])
    assert not any("resumed_from" in line for line in assert_finished_as_released(name))


def test_a_stored_lora_checkpoint_exports_its_adapter_and_the_same_merge(release):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    main(["export", "lora", "--out", "merged", "--base", "base"])
    main(["export", "lora", "--out", "adapter", "--base", "base", "--adapter"])
    base, merged = map(AutoModelForCausalLM.from_pretrained, ("base", "merged"))
    assert not torch.equal(base.model.layers[0].mlp.experts.down_proj, merged.model.layers[0].mlp.experts.down_proj)
    assert read("adapter/adapter_config.json")["lora_alpha"] == 3
    adapted = PeftModel.from_pretrained(base, "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), adapted.state_dict())


def test_a_stored_table_goes_on_with_its_optimizer_state(release):
    with launched({}):
        torch.testing.assert_close(record.step_table("tables"), load_file("tables-finished.safetensors"))


def test_a_stored_strategy_says_the_same(release):
    loaded = fleet.DistributedStrategy()
    loaded.load_from_prototxt("strategy.prototxt")
    assert loaded == record.strategy()
