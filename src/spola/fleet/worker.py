"""A worker's side of a job with servers: the tables' gradients, and dense parameters that stay equal.

Workers run out of data at different times. So before anything that they do together, each says what it is about to do,
and one that only waits takes part in the others' updates, with no gradients of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from spola.fleet import job, table_files
from spola.group.errors import MismatchError
from spola.group.launchers import Role
from spola.parallel.weights.given import agree_on_model
from spola.sparse.client import Client, Local, RowUpdate
from spola.sparse.table import IdsByServer, Spec, add_up
from spola.sparse.wire import Wire
from spola.storage import CheckpointError, PathLike


class _Aim(IntEnum):
    """The lowest that any worker has goes first."""

    AVERAGE = 0
    UPDATE = 1
    SAVE = 2
    MEET = 3
    STOP = 4


_CALLS = ("optimizer.step", "optimizer.step", "fleet.save_tables", "fleet.util or barrier_worker", "fleet.stop_worker")


@dataclass(frozen=True)
class _Round:
    aim: _Aim
    optimizer: int
    asynchronous: bool
    members: list[int]
    """The workers that have this aim; the one that has made the most updates comes first."""


@dataclass(frozen=True)
class Gradient:
    spec: Spec
    lr: Callable[[], float]
    ids: IdsByServer
    rows: Tensor


class Worker:
    def __init__(self, ours: job.Job) -> None:
        self.job, self._size, self.stopped = ours, ours.place.workers, False
        self._client: Client | Local | None = None
        if ours.everyone is not None:
            self._client = Client(Wire(ours.everyone, self._size))
        elif self._size == 1:
            self._client = Local(partial(table_files.write_part, 0))
        self._optimizers: dict[int, Optimizer] = {}
        self._attached = self._updates = self._held = 0
        self._gradients: list[Gradient] = []
        self._share = 1.0

    @property
    def client(self) -> Client | Local:
        if self.job.place.role != Role.WORKER:
            raise RuntimeError(
                "This process is a server, but only workers use the tables: ask fleet.is_server() first."
            )
        if self._client is None:
            raise RuntimeError(f"The job has {self._size} workers, but no servers to hold the tables: add one.")
        if self.stopped:
            raise RuntimeError("fleet.stop_worker() has ended the servers. Use and save the tables before it.")
        return self._client

    def attach(self, optimizer: Optimizer) -> int:
        """Gives the optimizer's number, which is the same on every worker."""
        self._attached += 1
        if self._in_step:
            self._optimizers[self._attached] = optimizer
        return self._attached

    def collect(self, gradient: Gradient) -> None:
        if not self._attached:
            raise RuntimeError(
                f"Nothing would train the table {gradient.spec.name!r}: its gradients leave with the step of an "
                "optimizer from fleet.distributed_optimizer, and there is none."
            )
        self._gradients.append(gradient)

    def hold(self) -> None:
        """Keeps the gradients so far through `drop`, for a gradient merge."""
        self._held = len(self._gradients)

    def drop(self, everything: bool) -> None:
        self._held = 0 if everything else self._held
        del self._gradients[self._held :]

    def average(self, optimizer: int, factor: float, asynchronous: bool, is_final: bool) -> None:
        """Makes the dense gradients the mean over the workers that still train. The tables' get `factor` too.

        Unless `is_final`, the caller may yet drop the update, so nothing is pushed.
        """
        self._share = factor
        if self._in_step:
            if asynchronous and is_final:
                self.client.push(self._take(factor / self._size), asynchronous=True)
            training = len(self._do(_Aim.AVERAGE, optimizer, asynchronous).members)
            self._share /= self._size if asynchronous else training

    def update(self, optimizer: int, asynchronous: bool) -> None:
        """Comes just before the dense update, which the workers that wait make too."""
        self._updates += 1
        if self._in_step:
            self._do(_Aim.UPDATE, optimizer, asynchronous)
        if self._gradients or (self._in_step and not asynchronous):
            self.client.push(self._take(self._share), asynchronous)

    def meet(self) -> None:
        """Returns once no worker trains any more, so that a collective call can follow."""
        if self.job.everyone is not None and job.is_worker() and not self.stopped:
            self.client.flush()
            if self._in_step:
                self._do(_Aim.MEET)

    def copy_from_first(self, model: nn.Module) -> None:
        if self._in_step and job.is_worker():
            self.meet()
            agree_on_model(model)
            for tensor in (*model.parameters(), *model.buffers()):
                dist.broadcast(tensor.data, 0, self.job.group)

    def save(self, dirname: PathLike) -> None:
        self.client.flush()
        if not self._in_step:
            return table_files.save(dirname, self.client.save)
        first, failure = self._do(_Aim.SAVE).members[0], None
        if first == self.job.place.index:
            try:
                table_files.save(dirname, self.client.save)
            except (CheckpointError, ValueError) as error:
                failure = error
        if self._from(first, [failure is not None]) == [True]:
            raise failure or CheckpointError(f"Worker {first} could not save the tables, and says why.")

    def stop(self) -> None:
        if self._client is not None and not self.stopped:
            self._client.flush()
            if self._in_step:
                self._do(_Aim.STOP)
            self._client.stop()
            self.stopped = self.job.everyone is not None

    @property
    def _in_step(self) -> bool:
        return self.job.everyone is not None and self._size > 1 and not self.stopped

    def _take(self, scale: float) -> list[RowUpdate]:
        by_table, updates = defaultdict(list), []
        for gradient in self._gradients:
            by_table[gradient.spec].append(gradient)
        self.drop(everything=True)
        for spec, parts in by_table.items():
            if len(rates := sorted({part.lr() for part in parts})) > 1:
                raise ValueError(
                    f"The modules that share the table {spec.name!r} have the rates {rates}, but a step updates a "
                    "table once. Give them the same lr, or each a name of its own."
                )
            ids, rows = parts[0].ids, parts[0].rows
            if len(parts) > 1:
                ids, rows = add_up([(part.ids.ids, part.rows) for part in parts], self.client.servers)
            updates.append(RowUpdate(spec, rates[0], ids, rows.mul_(scale)))
        return updates

    def _do(self, aim: _Aim, optimizer: int = 0, asynchronous: bool = False) -> _Round:
        """Takes part in the others' rounds until this worker's own comes."""
        while True:
            now = self._call_roll(aim, optimizer, asynchronous)
            if now.aim == _Aim.AVERAGE:
                self._average(now)
            elif now.aim == _Aim.UPDATE:
                self._update(now)
            elif now.aim == _Aim.SAVE != aim:
                self._from(now.members[0], [False])
            if now.aim == aim:
                return now

    def _call_roll(self, aim: _Aim, optimizer: int, asynchronous: bool) -> _Round:
        answers = torch.zeros(self._size, 4, dtype=torch.int64, device="cpu")
        answers.numpy()[self.job.place.index] = aim, optimizer, asynchronous, self._updates
        dist.all_reduce(answers, group=self.job.group)
        calls, updates = [tuple(row[:3]) for row in answers.tolist()], answers[:, 3].tolist()
        first = min(calls)
        for worker, call in enumerate(calls):
            if call != first and (call[0] <= _Aim.UPDATE or first[0] == _Aim.MEET):
                raise MismatchError(
                    f"Worker {calls.index(first)} is in {_describe(first)}, "
                    f"but worker {worker} is in {_describe(call)}."
                )
        members = sorted((w for w, call in enumerate(calls) if call == first), key=lambda w: -updates[w])
        return _Round(_Aim(first[0]), first[1], bool(first[2]), members)

    def _average(self, now: _Round) -> None:
        parameters, trains = self._parameters(now), self.job.place.index in now.members
        means = self._sum(parameters, 1 / len(now.members) if trains else 0)
        for parameter, mean in zip(parameters, means, strict=True) if trains else ():
            parameter.grad = mean

    def _update(self, now: _Round) -> None:
        # A scheduler lags on a worker that has waited, so all take the rates of the one that is furthest.
        optimizer, parameters, ours = self._optimizer(now), self._parameters(now), self.job.place.index
        rates = self._from(now.members[0], [float(group.get("lr", 0)) for group in optimizer.param_groups])
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            if "lr" in group:
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        if len(now.members) == self._size:
            return
        final = self._sum(parameters, float(ours == now.members[0]))  # They may have been clipped since the average.
        if ours not in now.members:
            if not now.asynchronous:
                self.client.push([], asynchronous=False)
            own = [parameter.grad for parameter in parameters]
            _set_gradients(parameters, final)
            optimizer.step()
            _set_gradients(parameters, own)

    def _optimizer(self, now: _Round) -> Optimizer:
        if now.optimizer not in self._optimizers:
            raise RuntimeError(
                f"Worker {now.members[0]} still trains, but this worker has no such optimizer to follow it with. Make "
                "the same optimizers on every worker, also on one without data."
            )
        return self._optimizers[now.optimizer]

    def _parameters(self, now: _Round) -> list[Tensor]:
        return [p for group in self._optimizer(now).param_groups for p in group["params"] if p.requires_grad]

    def _sum(self, parameters: Sequence[Tensor], weight: float) -> list[Tensor | None]:
        """The weighted sum of the workers' gradients; None where none of them has one."""
        if not parameters:
            return []
        given = [parameter.grad if weight else None for parameter in parameters]
        wide = torch.float64 if any(parameter.dtype == torch.float64 for parameter in parameters) else torch.float32
        sizes = [parameter.numel() for parameter in parameters]
        flat = parameters[0].new_zeros(sum(sizes) + len(sizes), dtype=wide)
        *parts, present = flat.split([*sizes, len(sizes)])
        for part, gradient in zip(parts, given, strict=True):
            if gradient is not None:
                part.view(gradient.shape).add_(gradient.detach(), alpha=weight)
        present.copy_(torch.tensor([gradient is not None for gradient in given]))
        dist.all_reduce(flat, group=self.job.group)
        found = zip(parameters, parts, present.tolist(), strict=True)
        return [part.view_as(parameter).to(parameter.dtype) if count else None for parameter, part, count in found]

    def _from(self, worker: int, numbers: Sequence[float]) -> list[float]:
        dist.broadcast(tensor := torch.tensor(numbers, dtype=torch.float64, device="cpu"), worker, self.job.group)
        return tensor.tolist()


def _set_gradients(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _describe(call: tuple[int, ...]) -> str:
    aim, optimizer, asynchronous = call
    return _CALLS[aim] + (f" (optimizer {optimizer}, a_sync={bool(asynchronous)})" if optimizer else "")


_worker: Worker | None = None


def current() -> Worker:
    global _worker
    if _worker is None or _worker.job is not job.current():
        _worker = Worker(job.current())
    return _worker
