"""How long a save stalls training, beside torch's asynchronous save and one copy of the state in memory."""

import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, empty

from spola.bench import options
from spola.bench.runner import Record, Results
from spola.checkpoint import Checkpoints
from spola.checkpoint.local_blocks import local
from spola.data import DistributedBatchSampler
from spola.launch import launch
from spola.storage import Folder

_STEP_SECONDS = 0.1  # Stands for a step of training between two polls.
_STEPS_BEFORE_A_SAVE = 100
_FAR = 10**12


def _build(hidden: int, layers: int, mesh: DeviceMesh) -> tuple[nn.Module, torch.optim.Optimizer]:
    """The tensors of a Qwen3-MoE after one step of AdamW, with the experts spread and the rest replicated."""
    torch.manual_seed(0)
    model = nn.ModuleList(nn.ParameterDict() for _ in range(layers))
    for layer in model:
        shapes = {"router": (32, hidden)} | dict.fromkeys("qkvo", (hidden, hidden))
        for name, shape in (shapes | {f"norm{index}": (hidden,) for index in range(4)}).items():
            setattr(layer, name, nn.Parameter(torch.rand(shape)))
        for name, whole in {"gate_up": (32, hidden, hidden), "down": (32, hidden, hidden // 2)}.items():
            experts = empty(whole, device_mesh=mesh, placements=[Shard(0)])
            local(experts).uniform_().add_(dist.get_rank())
            setattr(layer, name, nn.Parameter(experts))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def _tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [tensor for parameter in model.parameters() for tensor in (parameter, *optimizer.state[parameter].values())]


def _seconds(call: Callable[..., object], *args: Any) -> float:
    dist.barrier()
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def _measure(hidden: int, layers: int, rounds: int, folder: Folder, mesh: DeviceMesh, gloo: Any) -> Record:
    model, optimizer = _build(hidden, layers, mesh)
    held = [local(tensor) for tensor in _tensors(model, optimizer)]
    copies = [tensor.clone() for tensor in held]
    times: dict[str, list[float]] = defaultdict(list)
    flying: list[Any] = []

    def copy() -> None:
        for target, source in zip(copies, held, strict=True):
            target.copy_(source)

    def save_with_torch() -> None:
        state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
        flying.append(async_save(state, checkpoint_id=folder.address("torch"), process_group=gloo))

    def resume(checkpoints: Checkpoints) -> None:
        resumed = checkpoints.resume(model, optimizer)
        assert resumed is not None
        next(iter(DistributedBatchSampler(10**10, 1024, consumed_samples=resumed.state["consumed_samples"])))

    with Checkpoints(folder.address("spola"), keep=1) as checkpoints:
        times["reserve"].append(_seconds(checkpoints.reserve, model, optimizer))
        time.sleep(_STEPS_BEFORE_A_SAVE * _STEP_SECONDS)
        for step, position in zip(range(2 * rounds + 1), itertools.cycle([0, _FAR])):
            held = [local(tensor) for tensor in _tensors(model, optimizer)]
            times["copy"].append(_seconds(copy))
            start = time.perf_counter()
            stall = _seconds(checkpoints.save, step, model, optimizer, {"consumed_samples": position})
            done = False
            while not done:
                time.sleep(_STEP_SECONDS)
                dist.barrier()  # A step ends with the ranks together.
                polled = time.perf_counter()
                done = checkpoints.poll()
                stall += time.perf_counter() - polled
            times["stall" if step else "first_stall"].append(stall)
            times["complete"].append(time.perf_counter() - start)

            for tensor in held:
                tensor.zero_()
            times["resume_far" if position else "resume_start"].append(_seconds(resume, checkpoints))
            if not all(map(torch.equal, map(local, _tensors(model, optimizer)), copies)):
                raise RuntimeError("What was loaded differs from what was saved.")
            if step % 2:
                times["torch_stall"].append(_seconds(save_with_torch))
                flying.pop().result()
                if dist.get_rank() == 0:
                    folder.remove("torch")

    ms = {}
    for name, seconds in times.items():
        slowest = torch.tensor(seconds)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        ms[name] = statistics.median(slowest.tolist()) * 1000
    others = "reserve", "first_stall", "torch_stall", "complete", "resume_start", "resume_far"
    return {
        "state_MB": sum(tensor.numel() * tensor.itemsize for tensor in _tensors(model, optimizer)) / 1e6,
        "tensors": len(held),
        "copy_ms": ms["copy"],
        "stall_ms": ms["stall"],
        "copies": ms["stall"] / ms["copy"],
        **{f"{name}_ms": ms[name] for name in others},
    }


def measure(sizes: Sequence[tuple[int, int]], rounds: int, folder: str) -> list[Record]:
    """A record for each (hidden size, layers). Collective; writes under `folder`."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    gloo = dist.new_group(backend="gloo")  # torch's thread makes collectives, so it needs a group of its own.
    return [_measure(*size, rounds, Folder(folder) / str(index), mesh, gloo) for index, size in enumerate(sizes)]


def run(given: options.Checkpoint) -> Results:
    sizes = [(256, 4), (512, 6)] if given.hidden is None else [(given.hidden, given.layers)]
    with tempfile.TemporaryDirectory(prefix="spola-bench-", dir=given.folder) as folder:
        records = launch(measure, sizes, given.rounds, folder, ranks=given.ranks, threads=1)
    yield "Checkpoints of a float32 model and its AdamW state", records
