"""Collectives through `dist.*` on the spola backend, beside Gloo, Open MPI and a plain copy, on the same tensors."""

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spola.bench import options
from spola.bench.mpi import mpirun, why_not_mpi
from spola.bench.runner import Record, Results, time_in_turn
from spola.compat.distributed import all_gather_single, reduce_scatter_single
from spola.launch import launch


@dataclass(frozen=True)
class _Case:
    data: Tensor
    output: Tensor
    expected: Tensor
    call: Callable[..., object]
    """Takes `group=`."""
    mpi_method: str
    bus_factor: float
    """As in nccl-tests: the share of the bytes that the busiest link has to carry."""


class _Idle:
    """A group that does nothing, to time what `dist.*` itself spends before any backend is reached."""

    def allreduce(self, *_: object) -> None:
        pass

    all_gather_single = reduce_scatter_single = all_to_all_single = allreduce
    _allgather_base = _reduce_scatter_base = alltoall_base = allreduce


def _input(rank: int, count: int) -> Tensor:
    return ((torch.arange(count) * 7 + rank * 13) % 1021).float()


def _case(collective: str, count: int) -> _Case:
    """`count` is the length of the larger of input and output."""
    rank, size = dist.get_rank(), dist.get_world_size()
    share, ours = (size - 1) / size, slice(rank * count // size, (rank + 1) * count // size)
    if collective == "all_gather":
        data, output = _input(rank, count // size), torch.empty(count)
        expected = torch.cat([_input(peer, count // size) for peer in range(size)])
        return _Case(data, output, expected, partial(all_gather_single, output, data), "Allgather", share)
    data = _input(rank, count)
    if collective == "all_to_all":
        output, expected = torch.empty(count), torch.cat([_input(peer, count)[ours] for peer in range(size)])
        return _Case(data, output, expected, partial(dist.all_to_all_single, output, data), "Alltoall", share)
    total = sum((_input(peer, count) for peer in range(size)), torch.zeros(count))
    if collective == "reduce_scatter":
        output = torch.empty(count // size)
        call = partial(reduce_scatter_single, output, data)
        return _Case(data, output, total[ours], call, "Reduce_scatter_block", share)
    return _Case(data, data, total, partial(dist.all_reduce, data), "Allreduce", 2 * share)


def _measure_one(collective: str, nbytes: int, gloo: dist.ProcessGroup, mpi: Any, rounds: int) -> Record:
    unit = 1 if collective == "all_reduce" else dist.get_world_size()
    count = max(1, nbytes // 4 // unit) * unit
    case = _case(collective, count)
    contenders: dict[str, Callable[[], object]] = {"spola": case.call, "gloo": partial(case.call, group=gloo)}
    if mpi is not None:
        source = mpi.IN_PLACE if case.output is case.data else case.data.numpy()
        contenders["mpi"] = partial(getattr(mpi.COMM_WORLD, case.mpi_method), source, case.output.numpy())

    wrong, original = torch.zeros((), dtype=torch.int64), case.data.clone()
    for call in contenders.values():
        case.output.fill_(-1)
        case.data.copy_(original)
        call()
        wrong += (case.output != case.expected).sum()
    dist.all_reduce(wrong, group=gloo)
    case.data.zero_()  # Sums in place would overflow.

    contenders["torch"] = partial(case.call, group=_Idle())
    contenders["copy"] = partial(torch.zeros(count).copy_, torch.ones(count))
    seconds = time_in_turn(contenders, rounds=rounds, turn=0.04)
    speed = 4 * count / seconds["spola"] / 1e9
    return {
        "collective": collective,
        "size_B": 4 * count,
        "count": count,
        "type": "float",
        "redop": "sum" if "reduce" in collective else "none",
        "time_us": seconds["spola"] * 1e6,
        "algbw_GB/s": speed,
        "busbw_GB/s": speed * case.bus_factor,
        "#wrong": int(wrong),
        **{f"{name}_us": seconds[name] * 1e6 for name in seconds if name != "spola"},
        **{f"vs_{name}": seconds[name] / seconds["spola"] for name in ("gloo", "mpi") if name in seconds},
    }


def _measure(cells: Sequence[tuple[str, int]], rounds: int, mpi: Any = None) -> list[Record]:
    """A record for each (collective, bytes)."""
    gloo = dist.new_group(backend="gloo")
    assert isinstance(gloo, dist.ProcessGroup)
    return [_measure_one(collective, nbytes, gloo, mpi, rounds) for collective, nbytes in cells]


def run(given: options.Collectives) -> Results:
    if obstacle := why_not_mpi():
        print(f"Open MPI is left out: {obstacle}.", file=sys.stderr)
    sizes = given.sizes or (64 << 10, 1 << 20, 16 << 20, 64 << 20)
    latency = [("all_reduce", 8)] if "all_reduce" in given.collectives and not given.sizes else []
    cells = [*latency, *((name, size) for name in given.collectives for size in sizes)]
    if obstacle:
        records = launch(_measure, cells, given.rounds, ranks=given.ranks, backend="spola", threads=1)
    else:  # Open MPI's `mpirun` starts the ranks of all contenders.
        with tempfile.TemporaryDirectory() as folder:
            mpirun(given.ranks, "-m", __name__, folder, json.dumps([cells, given.rounds]))
            records = json.loads(Path(folder, "records.json").read_text())
    title = f"Collectives on {given.ranks} ranks"
    if ratios := [record["vs_mpi"] for record in (records or [])[len(latency) :] if "vs_mpi" in record]:
        title += f"; geometric mean {statistics.geometric_mean(ratios):.2f}x Open MPI"
        title += " from 64 KiB on" if latency else ""
    yield title, records
    if any(record["#wrong"] for record in records or ()):
        sys.exit("Some results were wrong.")


def _serve_under_mpirun(folder: str, arguments: str) -> None:
    from mpi4py import MPI

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    dist.init_process_group("spola", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=size)
    cells, rounds = json.loads(arguments)
    records = _measure(cells, rounds, MPI)
    if rank == 0:
        Path(folder, "records.json").write_text(json.dumps(records))
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve_under_mpirun(*sys.argv[1:])
