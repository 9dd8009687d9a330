import pytest

from spola.bench import experts, options
from spola.models import expert_layer

SMALL = options.Experts(tokens=24, hidden=16, experts=4, expert_hidden=8, top_k=2, rounds=1)


def test_both_implementations_are_timed_on_equal_results():
    ours, theirs = experts.measure(SMALL, "cpu")
    assert ours["speedup"] == pytest.approx(theirs["time_ms"] / ours["time_ms"])


def test_other_results_fail_the_benchmark(monkeypatch):
    run = expert_layer.run_experts
    monkeypatch.setattr(expert_layer, "run_experts", lambda *args: 1.1 * run(*args))
    with pytest.raises(RuntimeError, match="differs from transformers' by"):
        experts.measure(SMALL, "cpu")
