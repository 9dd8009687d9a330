"""The layout's flags, `--dry-run` and `spola check`."""

import json
import os
import signal
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

import spola.train.check  # noqa: F401  (imported once, before any fork)
from spola.backend.group import Group
from spola.checkpoint.manifest import read_manifest
from spola.cli import main
from spola.cli.parsing import parse
from spola.cli.run_options import settings_of
from spola.compat.dtensor import values
from spola.data import Batch
from spola.parallel.recipe import Recipe
from spola.parallel.step import gradients
from spola.storage import Folder
from spola.train.dry_run import forecast
from spola.train.recipe import recipe_of
from spola.train.settings import Settings
from tests.parallel.models import drawn, tiny_config
from tests.train.runs import Runs
from tests.train.trainers import make_trainer

STRATEGY = """
recompute: true
gradient_merge: true
nccl_comm_num: 2
gradient_merge_configs { k_steps: 2 }
hybrid_configs { dp_degree: 1 sharding_degree: 2 mp_degree: 2 ep_degree: 2 }
"""


@pytest.mark.long
def test_a_run_goes_on_across_all_layouts_with_the_steps_of_one_rank(inputs, tmp_path, capfd):
    (tmp_path / "strategy").write_text(STRATEGY)
    alone = Runs(inputs, tmp_path / "alone", model=inputs / "plain", from_scratch=None, steps=4, weight_decay=0.1)
    moved = alone.train(ranks=1).elsewhere(tmp_path / "moved")
    moved.train(stop_after=1, ranks=4, strategy=tmp_path / "strategy")
    assert capfd.readouterr().err.count("no effect") == 1
    moved.train(stop_after=2, ranks=3, sharding=3, expert_parallel=1, micro_batch=1)
    moved.train(stop_after=3, ranks=2, tensor_parallel=2, recompute=True)
    moved.train(ranks=2, sharding=2, sample="a")
    assert moved.column("samples") == alone.column("samples")
    for name in ("loss", "balance_loss", "grad_norm"):
        assert moved.column(name) == pytest.approx(alone.column(name), rel=1e-4), name
    torch.testing.assert_close(moved.weights(), alone.weights(), rtol=0, atol=2e-4)


def test_flags_win_over_the_config_file_and_that_over_the_strategy(tmp_path):
    def recipe(*flags):
        return settings_of(parse(["train", "--strategy", str(tmp_path / "strategy"), *flags])[1])[1]

    more = "amp: true amp_configs { use_pure_bf16: true } recompute_configs { checkpoints: 'mlp' }"
    (tmp_path / "strategy").write_text(STRATEGY + more)
    (tmp_path / "config").write_text("dtype = 'float32'\nrecompute = false")
    stated, config = Recipe(1, 2, 2, 2, 1, ("mlp",), "bfloat16", merge_steps=2), f"--config={tmp_path / 'config'}"
    assert recipe() == stated
    assert recipe("--tensor-parallel", "1") == replace(stated, data=None, tensor=1)
    assert recipe("--dtype", "float32") == replace(stated, amp=None)
    assert recipe("--no-recompute") == replace(stated, recompute=None)
    assert recipe("--recompute") == replace(stated, recompute=())
    assert recipe(config) == replace(stated, amp=None, recompute=None)
    assert recipe(config, "--dtype", "float16", "--recompute") == replace(stated, amp="float16", recompute=())
    assert recipe_of(Settings(sharding=2)) == Recipe(sharding=2, sharding_stage=3)


def test_a_strategy_is_read_once_so_it_may_come_through_a_pipe(runs):
    reader, writer = os.pipe()
    os.write(writer, b"amp: true amp_configs { use_pure_bf16: true }")
    os.close(writer)
    runs.train(strategy=f"/dev/fd/{reader}", steps=1, ranks=1)
    os.close(reader)
    assert read_manifest(Folder(runs.out / "checkpoints/step-00000001"))["state"]["settings"]["dtype"] == "bfloat16"


@pytest.mark.ranks(2, backend="spola")
def test_a_step_has_three_small_all_reduces_of_which_one_carries_a_signal():
    trainer, batch = make_trainer(), Batch.of(torch.arange(8).view(2, 4))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        assert trainer.step(batch, 0.1, {signal.SIGTERM} if dist.get_rank() else ()).signal == signal.SIGTERM
    assert [call.args[0].numel() < 100 for call in all_reduce.call_args_list] == [True, False, True, True]
    assert trainer.step(batch, 0.1).signal == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ranks": 3, "sharding": 2}, "sharding size is 2, but it must divide the 3 ranks: use 1, 3"),
        ({"ranks": 4, "tensor_parallel": 4}, r"must divide the 2 heads of .*: use 1, 2"),
        ({"strategy": "nowhere.prototxt"}, r"--strategy: .*nowhere\.prototxt"),
        ({"sharding_stage": 2}, "no effect without --sharding"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_before_the_data_is_looked_at(runs, flags, message):
    with pytest.raises(SystemExit, match=message):
        runs.train(data="/nowhere/text.txt", **flags)
    assert not runs.out.exists()


def test_in_float16_a_batch_that_overflows_runs_again_with_a_lower_scale():
    batch = Batch.of(torch.arange(24).view(2, 12))
    full, half = (make_trainer(dtype=t) for t in ("float32", "float16"))
    half.optimizer.param_groups[0]["loss_scale"] = 2.0**22
    exact, rounded = full.step(batch, 1e-3), half.step(batch, 1e-3)
    assert rounded.grad_norm == pytest.approx(exact.grad_norm, rel=0.02)
    assert 1 < half.optimizer.param_groups[0]["loss_scale"] < 2**22


def test_a_step_without_a_process_group_decays_the_same_parameters_and_takes_an_empty_batch():
    trainer = make_trainer(tiny_config("gpt_oss"), weight_decay=0.5)
    experts = trainer.model.model.layers[0].mlp.experts
    bias, weight = experts.down_proj_bias.detach().fill_(0.1).clone(), experts.down_proj.detach().clone()
    assert trainer.step(Batch.of(torch.zeros(0, 4, dtype=torch.int64)), 0.1).grad_norm == 0
    torch.testing.assert_close((experts.down_proj_bias, experts.down_proj), (bias, weight * 0.95))


def check(runs, capfd, **flags):
    main(["check", "--json", *runs.words(**flags)[1:]])
    return {record["name"]: record for record in json.loads(capfd.readouterr().out)["records"]}


@pytest.mark.long
def test_check_passes_a_sound_layout_and_lists_every_gradient(runs, inputs, capfd):
    records = check(runs, capfd, ranks=4, sharding=2, tensor_parallel=2, expert_parallel=2, recompute=True)
    names = [name for name, _ in drawn(tiny_config(), whole=True).named_parameters()]
    assert list(records) == ["loss", "balance loss", "gradient norm", *names]
    assert all(record["one_process"] > 0 and record["relative_difference"] < 1e-4 for record in records.values())
    assert not runs.out.exists()
    adapters = check(runs, capfd, model=inputs / "plain", from_scratch=None, lora=2, ranks=2, tensor_parallel=2)
    assert adapters["model.layers.0.mlp.experts.down_proj_lora_B"]["one_process"] > 0


def test_check_fails_when_the_experts_replicas_are_not_summed(runs, capfd, monkeypatch):
    sound = gradients._copies
    monkeypatch.setattr(gradients, "_copies", lambda cut, mesh: None if cut.expert else sound(cut, mesh))
    with pytest.raises(
        SystemExit, match=r"The layout changes the step: .* The worst is model\.layers\.\d\.mlp\.experts"
    ):
        check(runs, capfd, ranks=2, expert_parallel=1)
    verdicts = {record["name"]: record["verdict"] for record in json.loads(capfd.readouterr().out)["records"]}
    assert all(
        (verdict == "DIFFERS") == ("experts" in name or name == "gradient norm") for name, verdict in verdicts.items()
    )


@pytest.mark.ranks(4, backend="spola")
def test_a_dry_run_foretells_what_each_rank_holds(inputs):
    for flags in ({"sharding": 2, "tensor_parallel": 2, "expert_parallel": 2}, {"sharding": 4, "lora": 2}):
        trainer = make_trainer(model=str(inputs / "plain"), **flags)
        trainer.step(Batch.of(torch.arange(8).view(2, 4)), 0.1)
        (load,) = (
            load for ranks, load in forecast(trainer.settings, trainer.recipe, 4).loads if dist.get_rank() in ranks
        )
        parameters = list(trainer.model.parameters())
        moments = [state[name] for state in trainer.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        assert load.parameters == sum(values(parameter).numel() for parameter in parameters)
        assert load.memory["gradients"] == sum(values(p.grad).nbytes for p in parameters if p.requires_grad)
        assert load.memory["optimizer"] == sum(values(moment).nbytes for moment in moments)


@pytest.mark.ranks(2, backend="spola")
def test_a_dry_run_foretells_the_bytes_that_a_step_sends(inputs):
    sent = []

    def counted(name, share):
        def call(group, first, *others):
            sent.append(share * (first[0] if isinstance(first, list) else first).nbytes)
            return real(group, first, *others)

        real = getattr(Group, name)
        return call

    # Of its result, what one of two ranks sends.
    shares = {"allreduce": 1, "all_gather_single": 0.5, "all_gather_single_coalesced": 0.5, "reduce_scatter_single": 1}
    base = {"model": str(inputs / "plain"), "expert_parallel": 1, "global_batch": 8, "micro_batch": 2, "seq_len": 64}
    for flags in ({}, {"sharding": 2, "sharding_stage": 2}, {"tensor_parallel": 2, "recompute": True}):
        trainer = make_trainer(**base, **flags)
        mesh = trainer.mesh
        sent.clear()
        with mock.patch.multiple(Group, **{name: counted(name, share) for name, share in shares.items()}):
            trainer.step(Batch.of(torch.arange(512).view(8, 64).chunk(mesh.data_size)[mesh.data_rank] % 256), 0.1)
        (load,) = (
            load for ranks, load in forecast(trainer.settings, trainer.recipe, 2).loads if dist.get_rank() in ranks
        )
        foretold, total = sum(load.sent.values()), sum(sent)
        assert foretold == pytest.approx(total, rel=0.03), (flags, foretold, total)


def test_a_dry_run_sizes_deepseek_v3_on_2048_ranks_from_its_config_alone(tmp_path, capfd):
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    flags = "--ranks 2048 --expert-parallel 64 --sharding 128 --dtype bfloat16 --global-batch 2048 --seq-len 4096"
    main(["train", "--dry-run", "--model", str(tmp_path), *flags.split()])
    printed = capfd.readouterr().out
    assert "2,048 ranks = data 16 x sharding 128 x tensor 1" in printed
    assert "Parameters: 671,026,404,352" in printed
    assert f"{58 * 4 * 4096 * 8 * 7168 * 2 * 63 / 64 / 2**30:.4g} GiB" in printed  # Each slot travels four times.
