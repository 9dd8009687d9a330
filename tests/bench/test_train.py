from dataclasses import replace

import pytest

from spola.bench import train, training
from spola.bench.train import Workload, measure, measure_layout
from spola.train.settings import Settings

SMALL = Workload(hidden=16, layers=1, experts=4, expert_hidden=8, top_k=2, global_batch=4, seq_len=8)


@pytest.fixture(autouse=True)
def _short_limit(monkeypatch):
    monkeypatch.setattr(training, "_SIDES", {"cpu": (64,)})


@pytest.mark.long
def test_every_set_up_is_timed_beside_the_limit_and_speed_ups_are_over_the_peers_best():
    records = measure(replace(SMALL, real_text=True), ranks=2, rounds=1, steps=1, compiles=False)
    ours, peers, limits = ([r for r in records if r["contender"].startswith(n)] for n in ("spola", "transf", "limit"))
    assert {(peer["ranks"], peer["dtype"]) for peer in peers} >= {(1, "float32"), (2, "float32")}
    for own, limit in zip(ours, limits, strict=True):
        assert own["speedup"] == pytest.approx(own["tokens_per_s"] / max(peer["tokens_per_s"] for peer in peers))
        assert own["share_of_limit"] == pytest.approx(own["tokens_per_s"] / limit["tokens_per_s"])


@pytest.mark.long
def test_a_contender_with_another_loss_fails_the_benchmark(monkeypatch):
    monkeypatch.setattr(train, "spola_step", lambda *_: lambda: 1.0)
    monkeypatch.setattr(train, "peer_types", lambda _: ["float32"])
    with pytest.raises(RuntimeError, match=r"At step 1, spola's loss is 1\.0"):
        measure(SMALL, ranks=2, rounds=1, steps=1, compiles=False)


@pytest.mark.long
@pytest.mark.ranks(2, backend="spola")
def test_sharding_and_recompute_cut_a_ranks_memory():
    load = replace(SMALL, hidden=32, layers=6, seq_len=32, vocabulary=32)
    plain, sharded, recomputed = (
        measure_layout(load, Settings(expert_parallel=1, **flags), steps=1)
        for flags in ({}, {"sharding": 2}, {"recompute": True})
    )
    assert sharded["parameters_and_optimizer_mib"] < 0.6 * plain["parameters_and_optimizer_mib"]
    assert recomputed["activations_mib"] < 0.5 * plain["activations_mib"]
