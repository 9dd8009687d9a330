import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import spola


def test_every_public_name_loads():
    assert all(getattr(spola, name).__name__ == name for name in spola.__all__)
    assert set(dir(spola)) == {*spola.__all__, "fleet"}


@pytest.mark.ranks(2, "aab")
def test_marked_tests_run_on_real_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    assert total == sum(range(dist.get_world_size() + 1)) > 1


HELP_THEN_TORCH = """
import contextlib, importlib.util, pkgutil, sys
from spola.cli import commands, main

for words in [[module.name] for module in pkgutil.iter_modules(commands.__path__)] + [["bench", "reshard"]]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
    assert not {"torch", "numpy", "transformers"} & set(sys.modules), f"{words} loads a heavy library too early"

assert importlib.util.find_spec("torch")  # Libraries look before they import.
import torch.distributed as dist

assert "spola" in dist.Backend.backend_list
assert [name for name in sys.modules if name.startswith(("spola.channel", "spola.backend."))] == []
"""


def test_no_help_waits_for_torch_and_a_later_torch_still_gets_the_backend():
    result = subprocess.run([sys.executable, "-c", HELP_THEN_TORCH], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "spola bench reshard" in result.stdout
    assert re.search(r"^ +reshard +Time spola.reshard", result.stdout, re.MULTILINE)


def test_the_command_loads_only_the_standard_library_before_it_can_answer_ctrl_c():
    code = "import sys; before = set(sys.modules); import spola.cli; print(*set(sys.modules) - before)"
    loaded = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert loaded - sys.stdlib_module_names == {"spola"}
