from dataclasses import replace

import pytest

from spola.bench import train
from spola.bench.train import Workload, measure, measure_layout
from spola.train.settings import Settings

SMALL = Workload(hidden=16, layers=1, experts=4, expert_hidden=8, top_k=2, global_batch=4, seq_len=8)


def test_every_contender_is_timed_and_the_losses_agree():
    ours, peer, alone, limit = measure(SMALL, ranks=2, rounds=1, steps=1)
    assert [peer["last_loss"], alone["last_loss"]] == pytest.approx([ours["last_loss"]] * 2, abs=1e-3)
    assert peer["spola_speedup"] == pytest.approx(ours["tokens_per_s"] / peer["tokens_per_s"])
    assert limit["step_ms"] > 0


def test_a_contender_with_another_loss_fails_the_benchmark(monkeypatch):
    monkeypatch.setattr(train, "_spola", lambda *_: lambda: 1.0)
    with pytest.raises(RuntimeError, match=r"At step 1, spola's loss is 1\.0"):
        measure(SMALL, ranks=2, rounds=1, steps=1)


@pytest.mark.ranks(2, backend="spola")
def test_sharding_and_recompute_cut_a_ranks_memory():
    load = replace(SMALL, hidden=32, layers=6, seq_len=32, vocabulary=32)
    plain, sharded, recomputed = (
        measure_layout(load, Settings(expert_parallel=1, **flags), steps=1)
        for flags in ({}, {"sharding": 2}, {"recompute": True})
    )
    assert sharded["parameters_and_optimizer_mib"] < 0.6 * plain["parameters_and_optimizer_mib"]
    assert recomputed["activations_mib"] < 0.5 * plain["activations_mib"]
