"""Times a training step beside transformers' own set-ups and its bare matrix products; and each layout's memory."""

import dataclasses
import re
import statistics
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, UntypedStorage
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.distributed.configuration_utils import DistributedConfig

from spola.bench import options
from spola.bench.runner import Record, Results, time_steps
from spola.bench.training import ENGLISH, SPOLA, TYPES, SetUp, machine, peer_types, race, records_of
from spola.compat.dtensor import local, values
from spola.compat.tensors import TorchDispatchMode, multiply_each, tree_leaves
from spola.data import Batch
from spola.launch import Devices, choose_devices, launch
from spola.parallel.build import load
from spola.parallel.mesh import Mesh
from spola.parallel.recipe import Recipe
from spola.parallel.weights.drawn import Drawn
from spola.train.settings import Settings
from spola.train.step.trainer import make_trainer

_LR = 1e-4
_LOSS_TOLERANCE = {"float32": 2e-3, "bfloat16": 2e-2}  # transformers pools its balance loss over a rank's batch.
_MIB = 1 << 20
_ON_GPUS: dict[str, Any] = {  # The CPUs' model would only time a GPU's launches.
    "hidden": 2048,
    "layers": 2,
    "experts": 48,
    "expert_hidden": 768,
    "top_k": 8,
    "seq_len": 4096,
    "vocabulary": 32768,
}


@dataclass(frozen=True)
class Workload:
    hidden: int = 512
    layers: int = 6
    experts: int = 24
    expert_hidden: int = 256
    top_k: int = 4
    global_batch: int = 4
    seq_len: int = 512
    vocabulary: int = 16384
    device: Literal["cpu", "cuda"] = "cpu"
    real_text: bool = False

    def config(self) -> Qwen3MoeConfig:
        return Qwen3MoeConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=max(2, self.hidden // 64),
            num_key_value_heads=max(2, self.hidden // 64),
            num_experts=self.experts,
            num_experts_per_tok=self.top_k,
            moe_intermediate_size=self.expert_hidden,
        )

    def share(self, mesh: Mesh | None = None) -> Tensor:
        """This rank's part of the batch."""
        shape = self.global_batch, self.seq_len
        batch = torch.randint(self.vocabulary, shape, generator=torch.Generator().manual_seed(0))
        if self.real_text:
            words = re.findall(r"\w+|\S", ENGLISH)[: batch.numel()]
            batch = torch.tensor([zlib.crc32(word.encode()) % self.vocabulary for word in words]).view(shape)
        count, index = (dist.get_world_size(), dist.get_rank()) if mesh is None else (mesh.data_size, mesh.data_rank)
        return batch.tensor_split(count)[index].to(self.device)

    def operations(self) -> float:
        """Floating-point operations in the matrix products of one step, forward and backward."""
        layer = 4 * self.hidden + self.seq_len + self.experts + 3 * self.top_k * self.expert_hidden
        return 6.0 * self.global_batch * self.seq_len * self.hidden * (self.layers * layer + self.vocabulary)


def save_model(workload: Workload, folder: str) -> None:
    """The weights that Spola's trainer draws."""
    load(Drawn(workload.config(), 0), Recipe(), Mesh()).save_pretrained(folder)  # type: ignore[operator]


def spola_step(workload: Workload, settings: Settings) -> Callable[[], float]:
    trainer = make_trainer(settings, workload.config())
    batch = Batch.of(workload.share(trainer.mesh))
    return lambda: trainer.step(batch, _LR).loss


def transformers_step(workload: Workload, folder: str, set_up: SetUp) -> Callable[[], float]:
    """The same step, with the same optimizer and float32 masters, on transformers' FSDP and expert parallelism."""
    ranks, tokens = dist.get_world_size(), workload.share()
    layout = DistributedConfig(fsdp_size=ranks, ep_size=ranks) if ranks > 1 else None
    model = Qwen3MoeForCausalLM.from_pretrained(
        folder, distributed_config=layout, experts_implementation=set_up.experts
    )
    if layout is None:
        model.to(workload.device)
    forward = torch.compile(model.train()) if set_up.is_compiled else model.train()
    groups: dict[object, list[Tensor]] = {}
    for parameter in model.parameters():
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": g} for g in groups.values()], _LR, (0.9, 0.95), weight_decay=0, fused=True
    )

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(workload.device, torch.bfloat16, enabled=set_up.dtype == "bfloat16"):
            outputs = forward(input_ids=tokens, labels=tokens, use_cache=False, output_router_logits=True)
        outputs.loss.backward()
        with torch.no_grad():
            gradients = [local(parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
            loss = outputs.loss - model.router_aux_loss_coef * outputs.aux_loss
            totals = torch.stack([torch.nn.utils.get_total_norm(gradients) ** 2, loss / ranks])
            dist.all_reduce(totals)
            if totals[0] > 1:
                multiply_each(gradients, totals[0].rsqrt())
        optimizer.step()
        return totals[1].item()

    return step


def _prepare(workload: Workload, folder: str, set_up: SetUp) -> Callable[[], float]:
    if set_up.name == SPOLA:
        return spola_step(workload, Settings(device=workload.device, dtype=set_up.dtype))
    return transformers_step(workload, folder, set_up)


def check_losses(ours: Sequence[float], theirs: Sequence[float], contender: object, dtype: str) -> None:
    for step, (own, other) in enumerate(zip(ours, theirs, strict=True), 1):
        if not abs(own - other) <= _LOSS_TOLERANCE[dtype]:
            raise RuntimeError(f"At step {step}, spola's loss is {own}, but that of {contender} is {other}.")


def measure(workload: Workload, *, ranks: int, rounds: int, steps: int, compiles: bool) -> list[Record]:
    if ranks < 1 or workload.experts % ranks or workload.global_batch % ranks:
        raise ValueError(
            f"--ranks is {ranks}, but for transformers it must divide both the {workload.experts} experts and "
            f"the batch of {workload.global_batch}."
        )
    transformers.logging.disable_progress_bar()
    peers = product(peer_types(workload.device), sorted({1, ranks}), ("grouped_mm", "eager"))
    set_ups = [*(SetUp(SPOLA, dtype, ranks) for dtype in TYPES), *(SetUp("transformers", *peer) for peer in peers)]
    with tempfile.TemporaryDirectory() as folder:
        save_model(workload, folder)
        devices = Devices(workload.device, ranks).backend, workload.device
        prepare = partial(_prepare, workload, folder)
        turns, rates = race(prepare, set_ups, *devices, rounds=rounds, steps=steps, compiles=compiles)
    for set_up, own in turns.items():
        check_losses(turns[set_ups[0]][0].results, own[-1].results, set_up, set_up.dtype)
    return records_of(turns, rates, workload.global_batch * workload.seq_len, workload.operations())


def run(given: options.Train) -> Results:
    devices = choose_devices(given.device, given.ranks, cpu_ranks=2)
    work = Workload(global_batch=max(4, 2 * devices.ranks), device=devices.type, real_text=given.real_text)
    work = dataclasses.replace(work, **_ON_GPUS) if devices.type == "cuda" else work
    records = measure(work, ranks=devices.ranks, rounds=given.rounds, steps=given.steps, compiles=given.compile)
    layouts = launch(measure_layouts, work, given.steps, ranks=devices.ranks, backend=devices.backend, threads=1) or []
    title = (
        f"Qwen3-MoE, hidden {work.hidden}, {work.layers} layers, {work.experts} experts of {work.expert_hidden}, "
        f"top-{work.top_k}, {work.vocabulary:,} words; {work.global_batch} x {work.seq_len} tokens a step; "
        f"{machine(work.device)}"
    )
    yield from (
        [(title, records + layouts)] if given.json else [(title, records), ("Spola's layouts, on rank 0", layouts)]
    )


def measure_layouts(workload: Workload, steps: int) -> list[Record]:
    layouts = {
        "data": Settings(expert_parallel=1),
        "data + sharding": Settings(expert_parallel=1, sharding=dist.get_world_size()),
        "experts": Settings(),
        "experts + sharding": Settings(sharding=dist.get_world_size()),
        "experts + recompute": Settings(recompute=True),
    }
    return [{"layout": name, **measure_layout(workload, settings, steps)} for name, settings in layouts.items()]


def measure_layout(workload: Workload, settings: Settings, steps: int) -> dict[str, float]:
    """`activations_mib` is the peak, over forward and backward, of all tensors that are not the model's state."""
    trainer = make_trainer(dataclasses.replace(settings, device=workload.device), workload.config())
    batch = Batch.of(workload.share())
    seconds = time_steps(lambda: partial(trainer.step, batch, 1e-4), 1, steps).seconds
    parameters = list(trainer.model.parameters())
    state = _storages([*parameters, *tree_leaves(list(trainer.optimizer.state.values()))])
    gradients = _storages(parameter.grad for parameter in parameters)
    trainer.objective.begin(batch)
    with _Peak(state | gradients) as peak:  # The gradients are there, so this pass adds to them.
        trainer.pipeline.run(1, lambda _: trainer.objective.loss(batch))
    return {
        "parameters_and_optimizer_mib": sum(storage.nbytes() for storage in state) / _MIB,
        "gradients_mib": sum(storage.nbytes() for storage in gradients) / _MIB,
        "activations_mib": peak.nbytes / _MIB,
        "step_ms": statistics.median(seconds) * 1e3,
    }


def _storages(tensors: Iterable[object]) -> set[UntypedStorage]:
    return {
        values(tensor).untyped_storage() for tensor in tensors if isinstance(tensor, Tensor) and not tensor.is_sparse
    }


class _Peak(TorchDispatchMode):
    """Follows the memory of every tensor that an operation takes or gives, for as long as it lives."""

    def __init__(self, known: set[UntypedStorage]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known, self._alive = known, weakref.WeakSet[UntypedStorage]()
        self.nbytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if new := [s for s in _storages(tree_leaves((args, result))) - self._known if s not in self._alive]:
            self._alive.update(new)
            self.nbytes = max(self.nbytes, sum(storage.nbytes() for storage in self._alive))
        return result
