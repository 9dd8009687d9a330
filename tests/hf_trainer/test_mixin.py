"""Trainers with the mixin on several ranks, against the same trainer without it in one process."""

import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from datasets import Dataset, load_from_disk
from peft import PeftModel
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import spola
from spola.cli import main
from tests.hf_trainer.trainers import SAMPLES, launched, make, outcome, rows, run, weights
from tests.parallel.models import tiny_config

long = pytest.mark.long


def assert_same_run(ours, theirs, folders, tolerance=2e-5):
    assert ours[1] == theirs[1]
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-3, atol=1e-5)
    assert all(norm > 1e-3 for _, norm, _ in theirs[0])
    torch.testing.assert_close(*map(weights, folders), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("sft", True),
        ("dpo", False),
        *(pytest.param(*case, marks=long) for case in [("plain", False), ("sft", False), ("dpo", True)]),
        *(pytest.param("grpo", lora, marks=long) for lora in (False, True)),
    ],
)
def test_two_ranks_take_the_steps_of_the_plain_trainer_and_save_its_model(on, saved, tmp_path, kind, lora):
    # TRL's balance loss pools a micro-batch, and GRPO cuts its own by length.
    options = {"lora": lora} | ({"router_aux_loss_coef": 0.0} if kind == "grpo" else {})
    ours = on(2).run(run, kind, saved, tmp_path / "ours", merge=2, **options)[0]
    theirs = run(kind, saved, tmp_path / "theirs", mixin=False, merge=4, **options)
    if kind == "grpo":  # Each step draws its prompts once for each micro-batch.
        ours, theirs = ((figures, list(map(set, drawn))) for figures, drawn in (ours, theirs))
    assert_same_run(ours, theirs, [tmp_path / "ours", tmp_path / "theirs"])
    final = tmp_path / "ours/final"
    if lora:
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(saved), final, strict_adapter_check="error")
    else:
        assert not any(AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)[1].values())


@pytest.mark.parametrize(
    ("kind", "lora", "stop"),
    [("sft", True, 2), pytest.param("plain", False, 4, marks=long), pytest.param("dpo", False, 5, marks=long)],
)
def test_a_run_goes_on_from_two_ranks_to_one_as_if_unbroken(on, saved, tmp_path, kind, lora, stop):
    options = {
        "lora": lora,
        "optim": "adamw_torch",
        "learning_rate": 1e-3,
        "max_steps": 7,
        "batch": 3,
        "warmup_steps": 3,
    }
    theirs = run(kind, saved, tmp_path / "theirs", mixin=False, merge=2, **options)
    first = on(2).run(run, kind, saved, tmp_path / "ours", stop=stop, **options)[0]
    (tmp_path / "ours/checkpoint-99").mkdir()  # A save that was cut short.
    (tmp_path / "ours/checkpoint-99/trainer_state.json").touch()
    second = run(kind, saved, tmp_path / "ours", True, merge=2, **options)
    assert_same_run((second[0], first[1] + second[1]), theirs, [tmp_path / "ours", tmp_path / "theirs"], 2e-4)
    checkpoint = tmp_path / f"ours/checkpoint-{stop}"
    assert {path.suffix for path in checkpoint.iterdir()} == {".json", ".safetensors"}, "nothing is pickled"
    size = sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
    assert lora == (size < 1.5 * (saved / "model.safetensors").stat().st_size), "frozen weights stay out"
    main(["export", str(checkpoint), "--out", str(tmp_path / "exported")])
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path / "exported", output_loading_info=True)[1].values())


@pytest.mark.parametrize("strategy", ["random", pytest.param("group_by_length", marks=long)])
def test_with_other_global_batches_each_sample_still_comes_once_an_epoch(on, saved, tmp_path, strategy):
    options = {"max_steps": -1, "num_train_epochs": 2, "train_sampling_strategy": strategy}
    sittings = [
        on(2).run(run, "plain", saved, tmp_path, batch=2, stop=2, **options)[0],
        run("plain", saved, tmp_path, True, batch=5, stop=3, **options),
        run("plain", saved, tmp_path, True, batch=3, merge=2, stop=6, **options),
        on(2).run(run, "plain", saved, tmp_path, True, batch=1, **options)[0],
    ]
    drawn = [sample for _, steps in sittings for step in steps for sample in step]
    assert sorted(drawn[:SAMPLES]) == sorted(drawn[SAMPLES:]) == list(range(SAMPLES))
    assert run("plain", saved, tmp_path / "after", tmp_path / "checkpoint-6", **options | {"max_steps": 6})[1] == []


@long
def test_a_sampler_that_draws_from_torchs_generator_gives_all_ranks_and_sittings_one_order(on, saved, tmp_path):
    options = {"max_steps": -1, "num_train_epochs": 3, "train_sampling_strategy": "group_by_length"}
    unbroken = on(2).run(run, "plain", saved, tmp_path / "unbroken", **options)[0][1]
    first = run("plain", saved, tmp_path, merge=2, stop=2, **options)[1]
    steps = first + on(2).run(run, "plain", saved, tmp_path, True, **options)[0][1]
    assert steps == unbroken
    assert steps[:6] != steps[6:12]
    assert sorted(sample for step in steps[6:12] for sample in step) == list(range(SAMPLES))


def misuse(saved, out):
    with launched():
        with pytest.raises(ValueError, match=r"Use trainer\.save_model"):
            make("plain", saved, out).model.save_pretrained(out)
        with pytest.raises(ValueError, match="adafactor"):
            make("plain", saved, out, optim="adafactor")


@long
def test_what_needs_whole_weights_is_refused_on_several_ranks(on, saved, tmp_path):
    on(2).run(misuse, saved, tmp_path)


@long
def test_grpo_goes_on_at_the_next_prompts_in_a_later_epoch(on, saved, tmp_path):
    options = {"max_steps": 6, "batch": 6, "router_aux_loss_coef": 0.0}
    theirs = run("grpo", saved, tmp_path / "theirs", mixin=False, merge=2, **options)
    first = on(2).run(run, "grpo", saved, tmp_path / "ours", stop=5, **options)[0]
    second = run("grpo", saved, tmp_path / "ours", True, merge=2, **options)
    ours, theirs = (second[0], list(map(set, first[1] + second[1]))), (theirs[0], list(map(set, theirs[1])))
    assert_same_run(ours, theirs, [tmp_path / "ours", tmp_path / "theirs"])


def with_dropout(saved, out, **options):
    return run("plain", AutoModelForCausalLM.from_pretrained(saved, attention_dropout=0.3), out, **options)


@long
def test_on_the_same_ranks_dropout_goes_on_bit_for_bit(on, saved, tmp_path):
    unbroken = on(2).run(with_dropout, saved, tmp_path / "unbroken")[0]
    on(2).run(with_dropout, saved, tmp_path / "ours", stop=1)
    assert on(2).run(with_dropout, saved, tmp_path / "ours", resume=True)[0][0] == unbroken[0]
    torch.testing.assert_close(weights(tmp_path / "ours"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def cut_by_transformers(saved, out, **options):
    layout = DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation="spola")
    return run("plain", AutoModelForCausalLM.from_pretrained(saved, distributed_config=layout), out, **options)


@long
def test_a_model_from_transformers_own_loader_saves_and_goes_on(on, tmp_path):
    AutoModelForCausalLM.from_config(tiny_config("mixtral")).save_pretrained(saved := tmp_path / "model")
    options = {"optim": "adamw_torch", "learning_rate": 1e-3}
    theirs = run("plain", saved, tmp_path / "theirs", mixin=False, merge=2, **options)
    first = on(2).run(cut_by_transformers, saved, tmp_path / "ours", stop=1, save_strategy="steps", **options)[0]
    second = on(2).run(cut_by_transformers, saved, tmp_path / "ours", resume=True, **options)[0]
    assert_same_run((second[0], first[1] + second[1]), theirs, [tmp_path / "ours", tmp_path / "theirs"], 2e-4)


def own_optimizer_and_best_model(saved, out, mixin):
    with launched(None if mixin else 1):
        model = AutoModelForCausalLM.from_pretrained(saved)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
        settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
        settings |= {"metric_for_best_model": "loss", "greater_is_better": True}  # So that it is not the last.
        data = make("plain", saved, out, mixin=False).train_dataset
        extra = {"optimizers": (optimizer, None), "eval_dataset": data}
        trainer = make("plain", model, out, mixin=mixin, merge=2 - mixin, extra=extra, use_cpu=not mixin, **settings)
        if mixin:
            experts = model.model.layers[0].mlp.experts.down_proj
            assert isinstance(experts, DTensor)
            assert dist.get_backend(experts.device_mesh.get_group()) == "spola"
        return outcome(trainer, out / "final"), trainer.state.best_global_step


@long
def test_an_optimizer_of_ones_own_and_the_best_model_at_the_end(on, saved, tmp_path):
    ours, best = on(2).run(own_optimizer_and_best_model, saved, tmp_path / "ours", True)[0]
    theirs, their_best = own_optimizer_and_best_model(saved, tmp_path / "theirs", False)
    assert best == their_best < 3
    # The plain Trainer leaves the experts as they were at the end, since its files name them otherwise than its model.
    shutil.copy(tmp_path / f"theirs/checkpoint-{best}/model.safetensors", tmp_path / "theirs/final")
    assert_same_run(ours, theirs, [tmp_path / "ours", tmp_path / "theirs"])


@long
@pytest.mark.parametrize(
    "settings", [{"precompute_ref_log_probs": True}, {"sync_ref_model": True, "ref_model_sync_steps": 1}]
)
def test_dpo_takes_its_options_for_the_reference_on_three_ranks(on, saved, tmp_path, settings):
    ours = on(3).run(on_disk, saved, tmp_path / "ours", **settings)[0]
    assert_same_run(
        ours,
        on_disk(saved, tmp_path / "theirs", mixin=False, merge=3, **settings),
        [tmp_path / "ours", tmp_path / "theirs"],
    )


def on_disk(saved, out, **options):
    """TRL keeps the reference's scores beside the data, where all ranks must find them."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        Dataset.from_list(list(rows("dpo"))).save_to_disk(out / "data")
    if dist.is_initialized():
        dist.barrier()
    return run("dpo", saved, out, extra={"train_dataset": load_from_disk(out / "data")}, **options)


def test_what_cannot_work_is_refused(saved, tmp_path):
    with pytest.raises(TypeError, match="must come first"):
        type("Late", (transformers.Trainer, spola.TrainerMixin), {})
    with pytest.raises(ValueError, match="does not take auto_find_batch_size"):
        run("plain", saved, tmp_path, auto_find_batch_size=True)
    with pytest.raises(ValueError, match="has no finished checkpoint"):
        run("plain", saved, tmp_path, True)
    run("plain", saved, tmp_path / "theirs", mixin=False, stop=1)
    with pytest.raises(ValueError, match=r"has no manifest\.json"):
        run("plain", saved, tmp_path / "theirs", True)
    run("plain", saved, tmp_path, stop=1)
    fewer = Dataset.from_list(list(rows("plain"))[:20])
    with pytest.raises(ValueError, match="24 samples, but the data set now has 20"):
        run("plain", saved, tmp_path, True, extra={"train_dataset": fewer})


def test_an_iterable_data_set_goes_on_only_with_the_same_batches(saved, tmp_path):
    extra = {"train_dataset": Dataset.from_list(list(rows("plain"))).to_iterable_dataset()}
    run("plain", saved, tmp_path, stop=1, extra=extra)
    with pytest.raises(ValueError, match=r"accumulation of \[1, 2, 1\], and now has \[1, 3, 1\]"):
        run("plain", saved, tmp_path, True, batch=3, extra=extra)
    assert run("plain", saved, tmp_path, True, extra=extra)[1] == [[2, 3], [4, 5]]
