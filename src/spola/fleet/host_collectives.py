"""`fleet.util`: small collectives on NumPy values, for metrics and bookkeeping."""

import io
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from spola.fleet import job, worker
from spola.group.team import Team, check_same, team_of

File = TypeVar("File")

_MODES = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


class Util:
    """Works from `fleet.init` on. `comm_world` is "worker", "server" or "all"; every process of it makes the call.

    Example:
        from spola import fleet

        fleet.init(is_collective=True)
        files = fleet.util.get_file_shard(["part-0", "part-1", "part-2"])
        assert fleet.util.all_reduce(len(files)) == 3
        assert fleet.util.all_gather(fleet.worker_index()) == [0, 1]
    """

    def all_reduce(self, input: Any, mode: str = "sum", comm_world: str = "worker") -> NDArray[Any]:
        """The "sum", "min" or "max" of everybody's numbers, as a new array. Shapes must agree; types are promoted."""
        if mode not in _MODES:
            raise ValueError(f"mode is {mode!r}, but it must be one of {', '.join(_MODES)}.")
        team, ours = _team(comm_world), _array(input)
        if ours.dtype.kind not in "biuf":
            raise ValueError(f"all_reduce takes real numbers, but got {input!r}.")
        # A worker that had no data still holds the integer 0 where the others hold floats.
        dtypes = _gather(team, f"all_reduce(shape {list(ours.shape)}, {mode})", ours.dtype.str)
        dtype = np.result_type(*dtypes)
        working = np.float64 if dtype.kind == "f" else np.int64
        result = torch.from_numpy(ours.astype(working, order="C"))
        if team.size > 1:
            dist.all_reduce(result := result.to(team.device), _MODES[mode], team.group())
        total: NDArray[Any] = result.cpu().numpy()
        return total.astype(dtype) if dtype.kind == "f" else total

    def all_gather(self, input: Any, comm_world: str = "worker") -> list[Any]:
        """Everybody's value, workers first. A number or string comes back as one, anything else as an array."""
        team, file = _team(comm_world), io.BytesIO()
        np.save(file, _array(input), allow_pickle=False)
        files = _gather(team, "all_gather()", b64encode(file.getvalue()).decode())
        arrays = [np.load(io.BytesIO(b64decode(data)), allow_pickle=False) for data in files]
        return [array if array.ndim else array.item() for array in arrays]

    def barrier(self, comm_world: str = "worker") -> None:
        """Returns once everybody has called it."""
        _gather(_team(comm_world), "barrier()")

    def get_file_shard(self, files: Sequence[File]) -> list[File]:
        """This worker's block of `files`. The first `len(files) % workers` blocks are one longer."""
        if isinstance(files, str):
            raise ValueError(f"files is the string {files!r}, but it must be a list of files.")
        if not job.is_worker():
            return []
        (each, longer), index = divmod(len(files), job.worker_num()), job.worker_index()
        start = index * each + min(index, longer)
        return list(files[start : start + each + (index < longer)])

    def print_on_rank(self, message: object, rank_id: int) -> None:
        """Prints on worker `rank_id` alone."""
        if job.is_worker() and job.worker_index() == rank_id:
            print(message, flush=True)


util = Util()


def barrier_worker() -> None:
    """Returns once every worker has called it. On a server it does nothing."""
    if job.is_worker():
        util.barrier()


def _team(comm_world: str) -> Team:
    if comm_world not in ("worker", "server", "all"):
        raise ValueError(f"comm_world is {comm_world!r}, but it must be 'worker', 'server' or 'all'.")
    ours = job.current()
    if comm_world not in ("all", role := ours.place.role.name.lower()):
        raise ValueError(f"comm_world is {comm_world!r}, but this process is a {role}: use {role!r} or 'all'.")
    worker.current().meet()
    group = ours.everyone if comm_world == "all" and ours.everyone is not None else ours.group
    return Team() if group is None else team_of(group)


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise ValueError(f"fleet.util takes numbers, strings, and arrays or lists of them, but got {value!r}.")
    return array


def _gather(team: Team, call: str, value: str = "") -> list[str]:
    """Everybody's value, once it is clear that all make the same call. Gloo and NCCL would not notice."""
    calls, values = zip(*team.gather([f"util.{call}", value]), strict=True)
    check_same(calls, team.names)
    return list(values)
