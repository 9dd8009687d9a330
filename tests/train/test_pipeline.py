"""`--pipeline`."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from spola.models.absent import Absent
from spola.models.pretrained.language_model import meta_model
from spola.parallel.plan.stages import even_bounds, plan_stages
from spola.train.dry_run import forecast
from tests.parallel.models import ARCHITECTURES, tiny_config
from tests.train.runs import Runs
from tests.train.test_finetuning import everything
from tests.train.test_layouts import check
from tests.train.test_step import assert_step_is_plain
from tests.train.trainers import make_trainer


@pytest.mark.ranks(2, 3, backend="spola")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_stages_take_the_step_of_plain_transformers(architecture):
    config = tiny_config(architecture, num_hidden_layers=4)
    assert_step_is_plain(config, samples=7, micro_batches=[None, 3], pipeline=dist.get_world_size())


@pytest.mark.ranks("ab", backend="spola")
@pytest.mark.ranks(2)
def test_stages_on_two_hosts_or_on_gloo_take_the_same_step():
    assert_step_is_plain(tiny_config("granitemoe"), samples=7, micro_batches=[2, 7], pipeline=2, recompute=True)


@pytest.mark.ranks(4, "aabb", backend="spola")
@pytest.mark.parametrize(
    "layout",
    [{}, {"expert_parallel": 1}, {"sharding": 2, "recompute": True}, {"sharding": 2, "sharding_stage": 1},
     {"tensor_parallel": 2}],
    ids=str,
)  # fmt: skip
def test_each_layout_works_within_a_stage(layout):
    for architecture in ("granitemoe", "deepseek_v3"):
        assert_step_is_plain(tiny_config(architecture, num_hidden_layers=3), 7, [None, 3], pipeline=2, **layout)
    assert_step_is_plain(tiny_config(), 1, [None], pipeline=2, **layout)


def test_no_other_cut_has_a_cheaper_dearest_stage():
    def dearest(bounds):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise(bounds))

    draw = random.Random(0)
    for _ in range(200):
        costs = [draw.choice([1, 2, 3, 20]) for _ in range(draw.randint(1, 8))]
        bounds = even_bounds(costs, count := draw.randint(1, len(costs)))
        assert (bounds[0], bounds[-1], len(set(bounds))) == (0, len(costs), count + 1)
        cuts = itertools.combinations(range(1, len(costs)), count - 1)
        assert dearest(bounds) == min(dearest((0, *cut, len(costs))) for cut in cuts)


def test_a_large_head_leaves_the_last_stage_fewer_blocks():
    models = [meta_model(tiny_config(num_hidden_layers=8, vocab_size=size)) for size in (4, 810)]
    assert [plan_stages(model, 2).bounds for model in models] == [(0, 4, 8), (0, 6, 8)]


def test_a_weight_of_the_head_counts_less_than_one_of_a_block():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(6)))
    head = torch.nn.Linear(4, 14, bias=False)  # The weights of 3.5 blocks, by which the first stage would get five.
    model.get_output_embeddings = lambda: head
    assert plan_stages(model, 2).bounds == (0, 4, 6)


@pytest.mark.ranks(2, backend="spola")
def test_a_rank_holds_only_its_stage_as_the_dry_run_foretells(inputs):
    trainer, rank = make_trainer(model=str(inputs / "plain"), pipeline=2), dist.get_rank()
    parameters = dict(trainer.model.named_parameters())
    own = {name: parameter for name, parameter in parameters.items() if not isinstance(parameter, Absent)}
    starts = (f"model.layers.{rank}.", "lm_head" if rank else "model.embed_tokens", "model.norm")
    assert own.keys() == {name for name in parameters if name.startswith(starts)}
    assert all(parameters[name].untyped_storage().nbytes() <= 64 for name in parameters.keys() - own)
    (load,) = (load for ranks, load in forecast(trainer.settings, trainer.recipe, 2).loads if rank in ranks)
    assert load.parameters == sum(parameter.numel() for parameter in own.values())


@pytest.mark.long
@pytest.mark.parametrize("kind", ["bias", "lora", "int8"])
def test_a_run_goes_on_across_numbers_of_stages_with_the_steps_of_one_rank(inputs, tmp_path, kind):
    tiny_config("deepseek_v3", num_hidden_layers=3, tie_word_embeddings=True).save_pretrained(tmp_path / "biased")
    lora = {"model": inputs / "plain", "from_scratch": None, "lora": 2}
    flags = {
        "bias": {"model": tmp_path / "biased", "bias_rate": 0.05},
        "lora": lora,
        "int8": lora | {"quantize": "int8"},
    }
    alone = everything(inputs, tmp_path / "alone", **flags[kind]).train(ranks=1)
    moved = alone.elsewhere(tmp_path / "moved").train(stop_after=1, ranks=2, pipeline=2)
    moved.train(stop_after=2, ranks=1)
    moved.train(stop_after=3, **{"ranks": 3, "pipeline": 3} if kind == "bias" else {"ranks": 4, "pipeline": 2})
    moved.train(ranks=2, pipeline=2, recompute=True, sample="a")
    assert moved.column("samples") == alone.column("samples")
    for name in ("loss", "balance_loss", "z_loss", "grad_norm", "eval_loss", "tokens"):
        np.testing.assert_allclose(*(np.array(run.column(name), float) for run in (moved, alone)), 1e-4, err_msg=name)
    torch.testing.assert_close(moved.weights(), alone.weights(), rtol=0, atol=2e-4)


def test_stages_resume_bit_for_bit_with_dropout(inputs, tmp_path):
    unbroken = Runs(inputs, tmp_path / "unbroken", steps=3, ranks=2, pipeline=2).train()
    unbroken.elsewhere(tmp_path / "broken").train(stop_after=1).train().assert_same_as(unbroken)


def test_check_compares_the_gradients_of_all_stages(runs, capfd):
    records = check(runs, capfd, ranks=2, pipeline=2)
    assert {"model.embed_tokens.weight", "lm_head.weight"} <= records.keys()
    assert all(record["one_process"] > 0 and record["relative_difference"] < 1e-4 for record in records.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ranks": 3, "pipeline": 2}, "must divide the 3 ranks: use 1, 3"),
        ({"ranks": 3, "pipeline": 3}, "has 2 blocks .* Use at most 2"),
        ({"ranks": 2, "pipeline": 2, "expert_parallel": 2}, "must divide the 1 rank of each of 2 stages"),
    ],
)
def test_stages_that_do_not_fit_are_refused_before_the_data_is_looked_at(runs, flags, message):
    with pytest.raises(SystemExit, match=message):
        runs.train(data="/nowhere/text.txt", **flags)
