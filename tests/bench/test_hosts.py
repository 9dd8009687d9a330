import shutil
import subprocess
from dataclasses import replace

import pytest

from spola.bench import hosts, options
from spola.launch import launch
from tests.bench.test_train import SMALL

GIVEN = options.Hosts(link=0.2, tokens=(64,), steps=1, rounds=1)


@pytest.fixture
def _rights():
    if not shutil.which("tc") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs `tc` and the right to make network namespaces")


@pytest.mark.long
@pytest.mark.usefixtures("_rights")
def test_the_exchange_crosses_a_real_link_with_the_bytes_that_it_must():
    ours, theirs = launch(hosts.measure_exchange, GIVEN, ranks=2)
    assert 1 < ours["link_MB"] / (ours["needed_ms"] * 0.2 / 8) < 1.15
    assert ours["rounds"] == 2 < theirs["rounds"]
    assert theirs["link_MB"] > ours["link_MB"]


@pytest.mark.long
@pytest.mark.usefixtures("_rights")
def test_every_layout_trains_over_the_link():
    records = {record["contender"]: record for record in hosts.measure_training(replace(SMALL, layers=2), GIVEN)}
    assert [records.pop(name)["link_MB"] for name in ("one host, experts", "one host, data")] == [0, 0]
    assert all(record["link_MB"] > 0 < record["rounds"] for record in records.values())
    assert records["spola, pipeline"]["link_MB"] < records["spola, data"]["link_MB"]


def test_without_the_tools_it_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="needs `ip`, from the package iproute2"):
        launch(hosts.measure_exchange, GIVEN, ranks=2)
