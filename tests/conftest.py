"""The `ranks` mark: the body of a marked test runs on every rank of a group of real processes.

    @pytest.mark.ranks(2, 3)                          # on two ranks and on three, over Gloo
    @pytest.mark.ranks("aab", backend="spola")        # on three ranks, of which the last stands for another host

Marks stack. The test's parameters and fixtures, such as `tmp_path`, are passed to the ranks. A test on four ranks or
more is marked `long`.
"""

import inspect
import os
import signal
import tempfile

import pytest

from spola.launch.local import end_openmp_threads
from tests.ranks import Ranks
from tests.s3 import endpoint  # noqa: F401  (a fixture)

# Triton reads this when it is first imported, which torch may do at any time.
os.environ["TRITON_INTERPRET"] = "0" if os.environ.get("SPOLA_TEST_GPU") else "1"

_GROUPS = pytest.StashKey[dict]()  # In the order of their last use.
_MOST_KEPT_RANKS = 24  # Each holds on to 100 MB or more.


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts out ignoring it.
    cache = tempfile.TemporaryDirectory(prefix="spola-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["SPOLA_CACHE"] = cache.name


def pytest_sessionstart(session):
    session.stash[_GROUPS] = {}


def pytest_sessionfinish(session):
    for ranks in session.stash[_GROUPS].values():
        ranks.close()


@pytest.fixture(autouse=True)
def _group(request):
    return getattr(request, "param", None)


def pytest_generate_tests(metafunc):
    groups = [
        (layout, mark.kwargs.get("backend", "gloo"))
        for mark in metafunc.definition.iter_markers("ranks")
        for layout in mark.args
    ]
    if groups:
        metafunc.parametrize("_group", [_as_parameter(*group) for group in groups], indirect=True)


def _as_parameter(layout, backend):
    size = layout if isinstance(layout, int) else len(layout)
    return pytest.param((layout, backend), id=f"{backend}-{layout}", marks=[pytest.mark.long] * (size >= 4))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    group = pyfuncitem.funcargs["_group"]
    if group is None:
        return None
    layout, backend = group
    groups = pyfuncitem.session.stash[_GROUPS]
    size, hosts = (layout, None) if isinstance(layout, int) else (len(layout), layout)
    groups[group] = groups.pop(group, None) or Ranks(size, backend, hosts)
    while len(groups) > 1 and sum(len(ranks.processes) for ranks in groups.values()) > _MOST_KEPT_RANKS:
        groups.pop(next(iter(groups))).close()
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    try:
        groups[group].run(pyfuncitem.obj, **arguments)
    except BaseException:
        groups.pop(group).close()  # Its ranks may be out of step.
        raise
    return True


@pytest.fixture(autouse=True)
def _no_openmp_threads():
    """Many tests fork, and whether earlier ones in this process have started such threads is left to chance."""
    end_openmp_threads()
