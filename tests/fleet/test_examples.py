import contextlib
import io
import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch.distributed as dist
import tyro
from torch.distributed.run import parse_args

from spola.cli.commands.train import Options
from spola.parallel.recipe import Degrees
from spola.train.recipe import recipe_of
from tests.ranks import Ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def printed_losses():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / "fleet_loop.py"))
    return [float(line.split()[-1]) for line in output.getvalue().splitlines()]


def test_the_loop_prints_the_same_falling_losses_alone_and_on_two_ranks():
    assert not dist.is_initialized()
    alone = printed_losses()
    assert alone[-1] < alone[0]
    with Ranks(2, "spola") as ranks:
        assert ranks.run(printed_losses) == [pytest.approx(alone, abs=2e-4)] * 2


def test_the_batch_script_gives_srun_a_command_that_fits_its_nodes(tmp_path):
    """Slurm's two programs are stand-ins."""
    for name, body in {"scontrol": r"printf 'a\nb\nc\n'", "srun": r'''printf '%s\n' "$@"'''}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "[a-c]", "SLURM_JOB_ID": "7"}
    script = ["bash", EXAMPLES / "train.sbatch", "--data", "my corpus"]
    words = subprocess.run(script, env=variables, check=True, capture_output=True, text=True).stdout.splitlines()

    job = parse_args(words[words.index("torchrun") + 1 :])
    assert (job.nnodes, job.rdzv_endpoint, job.module, job.training_script) == ("3", "a:29400", True, "spola")
    options = tyro.cli(Options, args=job.training_script_args[1:])
    assert options.data == ("my corpus",)
    assert recipe_of(options).degrees(3 * int(job.nproc_per_node)) == Degrees(sharding=24, expert=8)
