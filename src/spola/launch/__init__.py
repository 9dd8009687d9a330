"""Runs a function on every rank: on local ranks that it starts, or as one of the ranks that a launcher started."""

from collections.abc import Callable
from typing import Any, TypeVar

from spola.group.launchers import Place, torchrun_place
from spola.launch.devices import Devices as Devices, choose_devices as choose_devices
from spola.launch.local import run_on_local_ranks
from spola.launch.program import Program, run_as_one_rank

Result = TypeVar("Result")


def launch(
    function: Callable[..., Result],
    *args: Any,
    ranks: int,
    backend: str = "gloo",
    threads: int | None = None,
    timeout: float | None = None,
    memory_advice: str = "",
    place: Place | None = None,
) -> Result | None:
    """Calls `function(*args)` on `ranks` local ranks in a default process group, and gives rank 0's result.

    CPU ranks are forked, so whatever the caller has imported costs them nothing. GPU ranks (a backend with NCCL) start
    afresh, so `function` and `args` must pickle; "cuda" then means the rank's own GPU. Each rank gets `threads`
    threads, by default OMP_NUM_THREADS or an equal share of the cores, and CPU ranks are pinned to NUMA nodes.
    `timeout` is the group's, in seconds, and also how long a local rank may stay stopped. SIGINT and SIGTERM are passed
    on to the ranks, and a second one kills them.

    A failure on any rank ends them all and raises SystemExit with one message. If memory ran out, `memory_advice` ends
    that message.

    Under torchrun this process is one rank, `ranks` is ignored, and ranks other than 0 get None. So it is
    with a `place` that another launcher has given it.
    """
    program = Program(function, args, backend, threads, timeout, memory_advice)
    place = place or torchrun_place()
    result: Result | None = run_as_one_rank(program, place) if place else run_on_local_ranks(program, ranks)
    return result
