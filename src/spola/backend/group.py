"""The process group: torch's method names, in all their versions, on Spola's collectives and mailbox."""

# One signature here stands for the several overloads in torch's stubs.
# mypy: disable-error-code="override, assignment"

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from spola import _core
from spola.backend.collectives.call_queue import CallQueue, Job
from spola.backend.collectives.calls import Collectives, terms
from spola.backend.collectives.cluster import ClusterEngine
from spola.backend.collectives.engine import Engine
from spola.backend.collectives.staging import Staging
from spola.backend.p2p.mailbox import CLOSED, Mailbox
from spola.backend.work import CallbackThreads, Work
from spola.compat.compiler import never_compiled
from spola.compat.distributed import keep_forward_pass_work
from spola.compat.profiler import SWITCH
from spola.group.deadlock import CallRecord
from spola.group.errors import PeerError
from spola.group.hosts import connect
from spola.group.lifetime import AtExit, failure
from spola.group.team import Team, enrol
from spola.tracing import trace_range

_SETTLE = 5.0  # Seconds that closing gives the calls that nobody has waited for.
_Tensors = Sequence[Tensor]
_Timeout = timedelta | None
_REDUCE, _ROOTED, _PLAIN = dist.AllreduceOptions(), dist.BroadcastOptions(), dist.BarrierOptions()
_BLOCKING = SimpleNamespace(asyncOp=False)


def _one(tensors: Any) -> Any:
    """torch wraps what belongs to one device in a list."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"The spola backend takes one tensor a rank, but got a list of {len(tensors)}.")
    return tensors[0]


# torch's own groups also have short forms, such as `broadcast(tensor, root)`: no lists around, and no options.
def _parts(tensors: Any) -> Any:
    return tensors if not tensors or isinstance(tensors[0], Tensor) else _one(tensors)


def _op(opts: Any, op: Any) -> int:
    return hash(getattr(opts, "reduceOp", opts) if op is None else op)


def _root(opts: Any, root: int | None) -> Any:
    return getattr(opts, "rootRank", opts) if root is None else root


def _seconds(opts: Any) -> float | None:
    """A call's own timeout, if it has one. In a short form, the timeout stands in place of the options."""
    timeout = getattr(opts, "timeout", opts)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else 0
    return seconds if seconds > 0 else None


def _each(stage: Staging, prepare: Callable[..., Job], *lists: Sequence[Any]) -> Job:
    jobs = [prepare(stage, *arguments) for arguments in zip(*lists, strict=True)]

    def run_all() -> None:
        for job in jobs:
            job()

    return run_all


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise dist.DistBackendError("This process group has been destroyed.")


@never_compiled
class Group(dist.ProcessGroup):
    """No other backend stands behind it, so a call that is not here fails rather than takes another way."""

    def __init__(self, team: Team) -> None:
        super().__init__(team.rank, team.size)  # type: ignore[call-arg]  # The stubs lack this form.
        keep_forward_pass_work()
        hosts = connect(team)
        self.timeout, self._own_name, self._name, self._description = team.timeout(), team.names[team.rank], "", ""
        self._callbacks = CallbackThreads()
        self._store, self._mailbox = team.store, Mailbox(team, hosts, self._callbacks)
        self._engine = Engine(hosts.connection, team.timeout())
        self._fast_path: _core.FastPath | None = None
        running_call = hosts.connection.running_call
        if len(hosts.members) > 1:
            self._engine = cluster = ClusterEngine(team, hosts, self._mailbox)
            running_call = cluster.calls.running_call
        record = CallRecord(hosts.key, team.names, running_call, self._mailbox.close)
        self._queue = CallQueue(self._callbacks, record.awaited)
        record.backlog = self._queue.waiting
        if len(hosts.members) == 1:
            self._fast_path = _core.FastPath(
                hosts.connection, self.timeout, Tensor, self._queue.waiting, *SWITCH, terms
            )
        self._calls = Collectives(self._engine, team)
        self._done = Work("a blocking call", [], self._callbacks)
        self._done.finish()
        self._at_exit = AtExit(self.abort)
        enrol(self, team.names, team.store)

    def _start(self, name: str, opts: Any, results: _Tensors, prepare: Callable[..., Job], *args: object) -> Work:
        with trace_range(name):
            stage, timeout = Staging(), _seconds(opts)
            try:
                job = partial(self._run, stage, prepare(stage, *args), timeout)
            except ValueError as error:
                # The peers are making this call too, and hear of it there.
                clause = re.sub(r"^[A-Z][a-z]*\b", lambda word: word[0].lower(), str(error))  # A name keeps its case.
                complaint = f"On rank {self._own_name}, {clause.removesuffix('.')}."
                refusal = partial(self._run, Staging(), partial(self._engine.refuse, complaint), timeout)
                self._queue.submit(refusal, "a refusal", [])
                raise ValueError(complaint) from None
            if getattr(opts, "asyncOp", True):
                stage.hold()
                return self._queue.submit(job, name, results)
            self._queue.run(job)
            return self._done

    def _run(self, stage: Staging, move: Job, timeout: float | None) -> None:
        """Runs in its turn, so the engine is this call's alone."""
        self._engine.timeout = timeout or self.timeout
        try:
            try:
                stage.fill()
            except Exception as error:  # From a tensor subclass's own code.
                self._engine.refuse(f"On rank {self._own_name}, a tensor cannot be read: {error}")
            move()
            stage.deliver()
        finally:
            stage.release()

    def allreduce(self, tensors: Any, opts: Any = _REDUCE, timeout: _Timeout = None, *, op: Any = None) -> Work:
        if op is None and self._fast_path and self._fast_path.all_reduce(tensors, opts):
            return self._done
        tensor, op = _one(tensors), _op(opts, op)
        return self._start("all_reduce", timeout or opts, [tensor], self._calls.all_reduce, tensor, op)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any = _REDUCE) -> Work:
        ops = [hash(opts.reduceOp)] * len(tensors)
        return self._start("all_reduce", opts, tensors, _each, self._calls.all_reduce, tensors, ops)

    def reduce(
        self, tensors: Any, opts: Any = _ROOTED, op: Any = None, timeout: _Timeout = None, *, root: int | None = None
    ) -> Work:
        tensor, op = _one(tensors), _op(opts if hasattr(opts, "reduceOp") else _REDUCE, op)
        return self._start("reduce", timeout or opts, [tensor], self._calls.reduce, tensor, op, _root(opts, root))

    def broadcast(
        self, tensors: Any, opts: Any = _ROOTED, timeout: _Timeout = None, *, root: int | None = None
    ) -> Work:
        tensor = _one(tensors)
        return self._start("broadcast", timeout or opts, [tensor], self._calls.broadcast, tensor, _root(opts, root))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = _PLAIN, *, timeout: _Timeout = None) -> Work:
        parts = _parts(outputs)
        return self._start("all_gather", timeout or opts, parts, self._calls.all_gather, parts, _one(inputs))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = _PLAIN) -> Work:
        if self._fast_path and self._fast_path.all_gather(output, tensor, opts):
            return self._done
        return self._start("all_gather", opts, [output], self._calls.all_gather_single, output, tensor)

    def all_gather_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any = _PLAIN) -> Work:
        return self._start("all_gather", opts, outputs, _each, self._calls.all_gather_single, outputs, inputs)

    def allgather_coalesced(self, outputs: Sequence[_Tensors], inputs: _Tensors, opts: Any = _PLAIN) -> Work:
        """`outputs` has a list for each rank."""
        results, parts = [tensor for tensors in outputs for tensor in tensors], list(zip(*outputs, strict=True))
        return self._start("all_gather", opts, results, _each, self._calls.all_gather, parts, inputs)

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = _REDUCE, timeout: _Timeout = None, *, op: Any = None
    ) -> Work:
        output, op, prepare = _one(outputs), _op(opts, op), self._calls.reduce_scatter
        return self._start("reduce_scatter", timeout or opts, [output], prepare, output, _parts(inputs), op)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = _REDUCE) -> Work:
        if self._fast_path and self._fast_path.reduce_scatter(output, tensor, opts):
            return self._done
        op = hash(opts.reduceOp)
        return self._start("reduce_scatter", opts, [output], self._calls.reduce_scatter_single, output, tensor, op)

    def reduce_scatter_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any = _REDUCE) -> Work:
        prepare, ops = self._calls.reduce_scatter_single, [hash(opts.reduceOp)] * len(inputs)
        return self._start("reduce_scatter", opts, outputs, _each, prepare, outputs, inputs, ops)

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = _ROOTED, timeout: _Timeout = None, *, root: int | None = None
    ) -> Work:
        parts = _parts(outputs)
        return self._start("gather", timeout or opts, parts, self._calls.gather, parts, _one(inputs), _root(opts, root))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = _ROOTED) -> Work:
        return self._start("gather", opts, [output], self._calls.gather_single, output, tensor, opts.rootRank)

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = _ROOTED, timeout: _Timeout = None, *, root: int | None = None
    ) -> Work:
        output, prepare = _one(outputs), self._calls.scatter
        return self._start("scatter", timeout or opts, [output], prepare, output, _parts(inputs), _root(opts, root))

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = _PLAIN) -> Work:
        if self._fast_path and self._fast_path.all_to_all_views(outputs, inputs, opts):
            return self._done
        return self._start("all_to_all", opts, outputs, self._calls.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        received: list[int],
        sent: list[int],
        opts: Any = _PLAIN,
        *,
        timeout: _Timeout = None,
    ) -> Work:
        if self._fast_path and not (received or sent) and self._fast_path.all_to_all(output, tensor, opts):
            return self._done
        prepare = self._calls.all_to_all_single
        return self._start("all_to_all", timeout or opts, [output], prepare, output, tensor, list(received), list(sent))

    def all_to_all_for(self, purpose: str, output: Tensor, tensor: Tensor, *splits: list[int]) -> None:
        """A blocking `all_to_all_single` whose text ends in `purpose`, for the message if a peer makes another call."""
        self._start("all_to_all", _BLOCKING, [output], self._calls.all_to_all_single, output, tensor, *splits, purpose)

    def barrier(self, opts: Any = _PLAIN, *, timeout: _Timeout = None) -> Work:
        return self._start("barrier", timeout or opts, [], self._calls.barrier)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late. Gloo's words come first, for programs that look for them."""
        try:
            self.barrier(timeout=None if timeout is None else max(timeout, timedelta.resolution)).wait()
        except PeerError as error:
            if str(error).startswith(opening := f"Rank {self._own_name} timed out"):
                raise PeerError(f"{opening} in monitoredBarrier. {error}") from None
            raise

    # The names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: _Tensors, peer: int, tag: int = 0) -> Work:
        return self._mailbox.send(_one(tensors), peer, tag)

    def recv(self, tensors: _Tensors, peer: int, tag: int = 0) -> Work:
        return self._mailbox.receive(_one(tensors), peer, tag)

    def recv_anysource(self, tensors: _Tensors, tag: int = 0) -> Work:
        return self._mailbox.receive(_one(tensors), None, tag)

    def fault(self, peer: int) -> str:
        """Why nothing more will come from `peer`; empty while it is well."""
        return self._mailbox.fault(peer)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = self._mailbox.timeout = timeout.total_seconds()
        if self._fast_path:
            self._fast_path.timeout = self.timeout

    def shutdown(self) -> None:
        if not self._at_exit.inherited:
            self._queue.settle(_SETTLE)
            self.abort()

    def abort(self) -> None:
        if not self._at_exit.cancel():
            return
        self._mailbox.close(failure() or CLOSED)
        self._queue.settle(_SETTLE)  # The calls in line fail at once now.
        self._callbacks.join()
        closed: Any = _Closed()
        self._fast_path = None
        self._queue.awaited = nullcontext
        self._mailbox = self._engine = self._calls = closed  # Frees the windows, whoever still holds the group.

    def get_group_store(self) -> Any:
        return self._store

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise ValueError("The spola backend coalesces without a device: call _coalescing_manager with none.")

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    get_backend = _get_backend

    # torch keeps a group's name and description in its backends, of which this has none.
    def getBackendName(self) -> str:
        return "spola"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
