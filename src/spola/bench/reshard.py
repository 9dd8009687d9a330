"""Times `spola.reshard` beside `DTensor.redistribute`, and one rank's share of the planning for a large mesh."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from spola.bench import options
from spola.bench.runner import Record, Results, time_in_turn
from spola.launch import choose_devices, launch
from spola.resharding import Layout, reshard
from spola.resharding.planner.route import Route
from spola.resharding.runtime.patterns import recognise
from spola.resharding.runtime.transport import backend_of

_TRANSITIONS: list[tuple[Placement, Placement]] = [
    (Shard(0), Shard(1)),
    (Shard(1), Shard(0)),
    (Shard(0), Replicate()),
    (Shard(1), Replicate()),
    (Partial(), Replicate()),
    (Partial(), Shard(0)),
    (Partial(), Shard(1)),
    (Replicate(), Shard(0)),
    (Replicate(), Shard(1)),
    (Replicate(), Replicate()),
]


def time_transitions(sizes: Sequence[int], turn: float, device: str) -> list[Record]:
    """A record for each transition of a float32 matrix of about each size in bytes. Collective."""
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)  # DTensor warns of its own detours.
    ranks, backend = dist.get_world_size(), backend_of(None, torch.device(device))
    mesh = DeviceMesh(device, range(ranks))
    gloo_mesh = DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu") if backend == "spola" else None
    records: list[Record] = []
    for size in sizes:
        side = max(1, math.isqrt(size // 4))
        whole = torch.randint(1000, (side, side), generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        whole = whole.to(device)
        for old, new in _TRANSITIONS:
            x = _spread(whole, mesh, old)
            result = reshard(x, mesh, [new])
            if not torch.equal(result.full_tensor(), whole * (ranks if old.is_partial() else 1)):
                raise RuntimeError(f"Resharding from {old} to {new} gave the wrong values.")
            local = result.to_local()
            contenders: dict[str, Callable[[], object]] = {
                "spola": partial(reshard, x, mesh, [new]),
                "dtensor": partial(x.redistribute, placements=[new]),
                "copy": partial(local.clone().copy_, local),
            }
            if gloo_mesh is not None:
                contenders["dtensor_gloo"] = partial(_spread(whole, gloo_mesh, old).redistribute, placements=[new])
            seconds = time_in_turn(contenders, turn=turn)
            records.append(
                {"backend": backend, "transition": f"{old} -> {new}", "bytes": whole.nbytes}
                | {f"{name}_ms": 1e3 * value for name, value in seconds.items()}
                | {f"vs_{name}": seconds[name] / seconds["spola"] for name in seconds if name.startswith("dtensor")}
            )
    return records


def _spread(whole: torch.Tensor, mesh: DeviceMesh, placement: Placement) -> DTensor:
    layout = Layout(mesh, [placement])
    local = whole.new_empty(layout.local_shape(whole.shape, dist.get_rank()))
    for block in layout.blocks(whole.shape, dist.get_rank()):
        local[block.local_slices] = whole[block.slices]
    return DTensor.from_local(local, mesh, [placement], shape=whole.shape, stride=whole.stride())


def time_planning(ranks: int) -> list[Record]:
    """A record for each of some moves on `ranks` ranks: how long one rank takes to get from layouts to its pieces."""
    rows = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    line, grid = torch.arange(ranks), torch.arange(ranks).view(rows, -1)
    moves: list[tuple[torch.Tensor, list[Placement], torch.Tensor, list[Placement]]] = [
        (line, [Shard(0)], line, [Shard(1)]),
        (line, [Partial()], line, [Replicate()]),
        (line, [Shard(0)], line, [Partial()]),
        (grid, [Replicate(), Shard(0)], line + ranks, [Shard(1)]),
        (grid, [Partial(), Shard(0)], grid.T, [Shard(1), Replicate()]),
    ]
    records: list[Record] = []
    for old_mesh, old, new_mesh, new in moves:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            route = Route((8 * ranks, 8 * ranks), Layout(old_mesh, old), Layout(new_mesh, new))
            recognise(route)
            route.passes(ranks // 2, None if route.reduces_in_target or route.reduction is None else 1 << 40)
            times.append(time.perf_counter() - start)
        transition = " -> ".join(" ".join(map(str, placements)) for placements in (old, new))
        records.append({"transition": transition, "ranks": len(route.ranks), "plan_ms": 1e3 * sorted(times)[2]})
    return records


def run(given: options.Reshard) -> Results:
    sizes, devices = [round(mib * 2**20) for mib in given.mib], choose_devices(given.device, given.ranks)
    timed = [
        launch(time_transitions, sizes, given.turn, devices.type, ranks=devices.ranks, backend=backend, threads=1)
        for backend in (given.backends if devices.type == "cpu" else [devices.backend])
    ]
    if None not in timed:
        records = [record for some in timed for record in some or ()] + time_planning(given.plan_ranks)
        yield "Resharding a float32 matrix, one thread a rank", records
