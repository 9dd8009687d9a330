"""Which of the exchange's tests run on the Triton kernels, which on several hosts, and which on a GPU."""

from pathlib import Path

import pytest

from tests.exchange.devices import ON_GPU
from tests.exchange.oracle import ON_HOSTS
from tests.ranks import CONTEXT

HOSTS = {2: "ab", 3: "aab", 4: "abab"}

if ON_GPU:
    CONTEXT.set_forkserver_preload(["pytest", "torch"])  # transformers may start CUDA, which does not survive a fork.


def is_wanted(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    layout, backend = params.get("_group") or (None, "gloo")
    if ON_GPU:
        return item.path.name in ("test_gpu.py", "test_kernels.py") or ("way" in params and backend == "gloo")
    if params.get("way") == ON_HOSTS:
        return layout in HOSTS and backend == "gloo"
    if "triton" in params.get("way", ()) and (backend != "gloo" or layout not in (None, 1, 2)):
        # The interpreter is slow, so it takes more ranks only for a test that needs them.
        return backend == "gloo" and not any(2 in m.args for m in item.iter_markers("ranks") if not m.kwargs)
    return item.path.name != "test_gpu.py"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.path.parent != Path(__file__).parent or is_wanted(item)]
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "triton" in params.get("way", ()) and (params.get("_group") or (1,))[0] != 1:
            item.add_marker(pytest.mark.long)
        if params.get("way") == ON_HOSTS and params["_group"][0] in HOSTS:
            params["_group"] = HOSTS[params["_group"][0]], "gloo"
    for item in items if ON_GPU else []:
        if hasattr(item, "callspec") and item.callspec.params.get("_group") == (1, "gloo"):
            item.callspec.params["_group"] = (1, "nccl")
