"""One server and one worker, beside torch's sparse embedding and optimizer in the worker's own process."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from spola.backend.group import Group
from spola.bench import options
from spola.bench.runner import Record, Results, extra_mib
from spola.launch import launch
from spola.sparse.client import Client, RowUpdate
from spola.sparse.server import Server
from spola.sparse.table import Spec, Tables
from spola.sparse.wire import Wire

_SPREAD = 0x2545F4914F6CDD1D  # Odd, so row numbers times this are distinct ids all over the 64 bits.
_LR = 0.01


def _rate(step: Callable[[Tensor], object], batches: Sequence[Tensor]) -> float:
    """Millions of rows a second."""
    start = time.perf_counter()
    for numbers in batches:
        step(numbers)
    return sum(map(len, batches)) / (time.perf_counter() - start) / 1e6


def _work(client: Client, spec: Spec, given: options.Servers) -> Record:
    gradients = torch.randn(given.batch, spec.dim)
    table = torch.nn.Embedding(given.rows, spec.dim, sparse=True)
    optimizer = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}[spec.optimizer](table.parameters(), _LR)

    def on_server(numbers: Tensor) -> None:
        ids, _ = client.pull(spec, numbers * _SPREAD)
        client.push([RowUpdate(spec, _LR, ids, gradients[: len(numbers)])], asynchronous=False)

    def in_torch(numbers: Tensor) -> None:
        optimizer.zero_grad()
        table(numbers).backward(gradients[: len(numbers)])
        optimizer.step()

    new = _rate(on_server, torch.arange(given.rows).split(given.batch))
    with torch.sparse.check_sparse_tensor_invariants(False):
        draws = (torch.randperm(given.rows)[: 64 * given.batch].split(given.batch) for _ in range(given.rounds))
        turns = [[_rate(step, batches) for step in (on_server, in_torch)] for batches in draws]
    client.stop()
    known, alone = map(statistics.median, zip(*turns, strict=True))
    return {"new_Mrows/s": new, "known_Mrows/s": known, "torch_local_Mrows/s": alone}


def _measure(optimizer: str, path: str, given: options.Servers) -> Record:
    with mock.patch.dict(os.environ, {"SPOLA_HOST_ID": str(dist.get_rank())} if path == "tcp" else {}):
        group = dist.new_group(backend="spola")
    assert isinstance(group, Group)
    wire, spec, tables = Wire(group, workers=1), Spec("bench", given.dim, optimizer, 0, 0.01), Tables()
    figures, server = {}, torch.zeros(2, dtype=torch.float64)
    if dist.get_rank() == 0:
        figures = _work(Client(wire), spec, given)
    else:
        server[0] = extra_mib(Server(wire, tables, lambda _tables, _request: "").run, 0)
        server[1] = len(tables["bench"]) * spec.width * 4 / 2**20
    dist.destroy_process_group(group)
    dist.broadcast(server, 1)
    peak, held = server.tolist()
    memory = {"rows_and_state_MiB": held, "server_peak_MiB": peak, "memory_ratio": peak / held}
    return {"optimizer": optimizer, "path": path, **figures, **memory}


def measure(given: options.Servers) -> list[Record]:
    """Collective, on two ranks. Rank 0 is the worker, and has the figures."""
    return [_measure(optimizer, path, given) for optimizer in ("sgd", "adagrad") for path in ("shared", "tcp")]


def run(given: options.Servers) -> Results:
    records = launch(measure, given, ranks=2, threads=1)
    yield f"One server, {given.rows:,} rows of width {given.dim}, {given.batch:,} a step", records
