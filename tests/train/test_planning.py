"""`spola train --dry-run --hosts`."""

import re

import pytest
from transformers import AutoConfig

from spola.cli import main
from spola.launch.cores import host_memory
from spola.parallel.recipe import Recipe
from spola.train.dry_run import Outline
from spola.train.layouts import Cluster, rank_layouts
from spola.train.recipe import recipe_of
from spola.train.settings import Settings


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Of 5 billion parameters."""
    AutoConfig.for_model("qwen3_moe", num_hidden_layers=8).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return str(folder)


def ranked(model, gigabits, gib, **flags):
    settings = Settings(model=model, device="cuda", dtype="bfloat16", global_batch=64, seq_len=2048, **flags)
    cluster = Cluster(2, 2, gib * 2**30, gigabits * 1e9 / 8, 300e12, True)
    return rank_layouts(settings, recipe_of(settings, Recipe()), cluster, Outline.of(settings))


def test_a_slow_link_asks_for_stages_and_a_fast_one_does_not(model):
    assert ranked(model, 1, 640)[0].recipe.pipeline == 2
    assert ranked(model, 100_000, 640)[0].recipe.pipeline == 1


def test_only_layouts_that_fit_and_keep_the_given_flags_are_listed(model):
    roomy, tight = ranked(model, 100, 640), ranked(model, 100, 64)
    assert 0 < len(tight) < len(roomy)
    assert all(2 * one.forecast.peak < 64 * 2**30 for one in tight)
    assert any("--micro-batch 1" in one.flags for one in tight)
    fixed = ranked(model, 1, 640, pipeline=1, expert_parallel=2)
    assert {(one.recipe.pipeline, one.recipe.expert) for one in fixed} == {(1, 2)}


def test_the_command_lists_flags_that_it_takes(model, capfd):
    words = ["train", "--dry-run", "--model", model, "--ranks", "4", "--device", "cpu"]
    main([*words, "--hosts", "2", "--host-memory", "200", "--link", "1"])
    flags = re.search(r"(?m)^ +(--pipeline 2.*?)  ", capfd.readouterr().out)[1]
    main([*words, *flags.split()])
    assert "4 ranks = pipeline 2 x" in capfd.readouterr().out
    for more, message in {
        "--hosts 2 --host-memory 1": "No layout fits 1 GiB",
        "--hosts 3": "is a multiple of it",
        "--hosts 0": "--hosts is 0",
        "--hosts 2 --link nan": "--link is nan",
        "--link 1": "no effect without --hosts",
    }.items():
        with pytest.raises(SystemExit, match=message):
            main([*words, *more.split()])


def test_a_cgroups_limit_is_the_hosts_memory(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/memory.max": "4096",
        "sys/fs/cgroup/a/b/memory.max": "max",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == 4096
