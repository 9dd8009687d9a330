"""The manual's examples and guides, as they run where there are GPUs."""

import os

import pytest

from tests.docs.runner import run_example
from tests.docs.test_guides import follow
from tests.fleet.jobs import free_ports
from tests.gpu.stand_in.collectives import assert_one_order
from tests.ranks import Ranks
from tools.examples import ROOT, Example, all_examples

LOOP = Example("examples/fleet_loop.py", "", (ROOT / "examples/fleet_loop.py").read_text())


@pytest.mark.parametrize("example", [*all_examples(), LOOP], ids=str)
def test_example_runs_on_two_ranks(example, tmp_path):
    server_ports = free_ports(1) if "run_server(" in example.code else ()
    makes_its_group = "init_process_group(" in example.code or server_ports
    with Ranks(2, None if makes_its_group else "cpu:gloo,cuda:nccl") as ranks:
        ranks.run(run_example, example.code, tmp_path, server_ports)
        if not makes_its_group:
            ranks.run(assert_one_order)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("guide", ["chats.md", "own-layer.md", "trl.md"])
def test_guide_runs(guide, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import tests.gpu.stand_in")
    assert follow(guide, tmp_path, CUDA_VISIBLE_DEVICES="0,1,2", PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT)]))
