"""These tests need CUDA: a GPU, for `make test-gpu`, or the stand-in, for `make test-stand-in`."""

import sys

import pytest
import torch

from tests.ranks import CONTEXT, PRELOADED
from tests.train.conftest import inputs, runs  # noqa: F401  (fixtures)

ON_STAND_IN = "tests.gpu.stand_in" in sys.modules
ON_GPUS = "cpu:gloo,cuda:gloo"

if ON_STAND_IN:
    CONTEXT.set_forkserver_preload(["tests.gpu.stand_in", *PRELOADED, "spola.train.run"])
collect_ignore_glob = (
    [] if ON_STAND_IN else ["test_costs.py", "test_examples.py"] if torch.cuda.device_count() else ["*"]
)


def need_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
