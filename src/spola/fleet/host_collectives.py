"""`fleet.util`: small collectives on NumPy values, for metrics and bookkeeping."""

import io
import json
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from spola.fleet import job, worker
from spola.group.errors import MismatchError
from spola.group.team import takes_cpu_tensors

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
        group, ours = _group(comm_world), _array(input)
        if ours.dtype.kind not in "biuf":
            raise ValueError(f"all_reduce takes real numbers, but got {input!r}.")
        # A worker that had no data still holds the integer 0 where the others hold floats.
        calls = _agree(group, f"all_reduce(shape {list(ours.shape)}, {mode})", ours.dtype.str)
        dtype = np.result_type(*calls)
        working = np.float64 if dtype.kind == "f" else np.int64
        result = torch.from_numpy(ours.astype(working, order="C"))
        if group is not None:
            result = result.to(_device(group))
            dist.all_reduce(result, _MODES[mode], group)
        total: NDArray[Any] = result.cpu().numpy()
        return total.astype(dtype) if dtype.kind == "f" else total

    def all_gather(self, input: Any, comm_world: str = "worker") -> list[Any]:
        """Everybody's value, workers first. A number or string comes back as one, anything else as an array."""
        group, file = _group(comm_world), io.BytesIO()
        np.save(file, _array(input), allow_pickle=False)
        _agree(group, "all_gather()")
        arrays = [np.load(io.BytesIO(data), allow_pickle=False) for data in _share(group, file.getvalue())]
        return [array if array.ndim else array.item() for array in arrays]

    def barrier(self, comm_world: str = "worker") -> None:
        """Returns once everybody has called it."""
        _agree(_group(comm_world), "barrier()")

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


def _group(comm_world: str) -> dist.ProcessGroup | None:
    if comm_world not in ("worker", "server", "all"):
        raise ValueError(f"comm_world is {comm_world!r}, but it must be 'worker', 'server' or 'all'.")
    ours = job.current()
    if comm_world not in ("all", role := ours.place.role.name.lower()):
        raise ValueError(f"comm_world is {comm_world!r}, but this process is a {role}: use {role!r} or 'all'.")
    worker.current().meet()
    return ours.everyone if comm_world == "all" and ours.everyone is not None else ours.group


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise ValueError(f"fleet.util takes numbers, strings, and arrays or lists of them, but got {value!r}.")
    return array


def _device(group: dist.ProcessGroup) -> str:
    return "cpu" if group is job.current().everyone or takes_cpu_tensors(group) else "cuda"


def _agree(group: dist.ProcessGroup | None, call: str, remark: str = "") -> list[str]:
    """Everybody's remark, once it is clear that all make the same call. Gloo and NCCL would not notice."""
    notes = [json.loads(note) for note in _share(group, json.dumps([call, remark]).encode())]
    for rank, (theirs, _) in enumerate(notes):
        if theirs != notes[0][0]:
            raise MismatchError(f"Rank 0 called util.{notes[0][0]}, but rank {rank} called util.{theirs}.")
    return [remark for _, remark in notes]


def _share(group: dist.ProcessGroup | None, data: bytes) -> list[bytes]:
    if group is None:
        return [data]

    def gather(ours: torch.Tensor) -> NDArray[Any]:
        everyone = [torch.empty_like(ours, device=_device(group)) for _ in range(group.size())]
        dist.all_gather(everyone, ours.to(_device(group)), group)
        return torch.stack(everyone).cpu().numpy()

    lengths = gather(torch.tensor([len(data)], device="cpu"))[:, 0]
    rows = gather(torch.frombuffer(bytearray(data.ljust(lengths.max())), dtype=torch.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
