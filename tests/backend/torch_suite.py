"""Runs the distributed test suite that torch's wheel ships on the spola backend, on three ranks.

    python -m tests.backend.torch_suite [PART OF A NAME ...]

The suite chooses its tests by the backend's name, so it is told "gloo" and given spola groups. A test that fails is run
again on Gloo itself. It counts against the backend if Gloo passes it, unless it is in NOT_ALLOWED.
"""

import contextlib
import functools
import os
import re
import sys
import tempfile
import unittest
from collections import Counter
from multiprocessing import get_context

import torch
import torch.distributed as dist

import spola.backend.group  # noqa: F401  (imported once, before any fork)

# Each test that torch itself keeps from any backend with another name than Gloo's, and the error that it gives.
NOT_ALLOWED = {
    "test_get_backend": "'spola' != 'gloo'",
    "test_monitored_barrier_gloo": "only implemented for GLOO",
    "test_monitored_barrier_gloo_subgroup": "only implemented for GLOO",
}


def load_suite(folder):
    os.environ.update(BACKEND="gloo", WORLD_SIZE="3", TEMP_DIR=folder, GLOO_SOCKET_IFNAME="lo")
    os.environ["INIT_METHOD"] = f"file://{folder}/store"
    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(get_context("fork").Process)

    for name in dir(Suite):  # The suite keeps these from Gloo, which lacks the calls.
        if getattr(test := getattr(Suite, name), "__unittest_skip_why__", "").startswith("Only MPI supports"):
            test.__unittest_skip__ = False
    return Suite


@contextlib.contextmanager
def printing_to(file):
    sys.stdout.flush()
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in kept:
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, copy in kept.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def run(suite, name, backend):
    """The outcome, and any error."""
    init, result = dist.init_process_group, unittest.TestResult()

    @functools.wraps(init)
    def init_on_backend(*_, **options):
        init(**options | {"backend": backend})

    dist.init_process_group = init_on_backend
    try:
        with tempfile.TemporaryFile() as said, printing_to(said):
            unittest.TestSuite([suite(name)]).run(result)
    finally:
        dist.init_process_group = init
    if errors := result.errors + result.failures:
        return "failed", errors[0][1]
    if result.skipped:
        return "need GPUs" if re.search(
            "CUDA|GPU|accelerator", result.skipped[0][1]
        ) else "are skipped by the suite", ""
    return "passed", ""


def main(parts):
    torch.set_num_threads(1)
    counts = Counter()
    with tempfile.TemporaryDirectory(prefix="spola-torch-suite-") as folder:
        suite = load_suite(folder)
        names = unittest.defaultTestLoader.getTestCaseNames(suite)
        for name in (name for name in names if not parts or any(part in name for part in parts)):
            outcome, error = run(suite, name, "spola")
            if name in NOT_ALLOWED:
                is_as_listed = outcome == "failed" and NOT_ALLOWED[name] in error
                outcome = "are not allowed by torch's own checks" if is_as_listed else "failed"
                error = error or "It passes, so take it off the list."
            elif outcome == "failed" and run(suite, name, "gloo")[0] == "failed":
                outcome = "fail on Gloo too"
            counts[outcome] += 1
            if error:
                print(f"{name}: {outcome}", error if outcome == "failed" else "", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
