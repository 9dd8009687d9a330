"""`fleet.init`, and what it remembers: the strategy, the mesh and the distributed models."""

import dataclasses
import math
import warnings
import weakref
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from spola.compat.dtensor import whole
from spola.fleet import job
from spola.fleet.job import RoleMaker
from spola.group.team import team_of
from spola.parallel.mesh import Mesh, mesh_of
from spola.parallel.recipe import Degrees, Recipe
from spola.parallel.step.gradients import Gradients
from spola.strategy.strategy import DistributedStrategy
from spola.strategy.to_recipe import read_strategy


@dataclass
class State:
    strategy: DistributedStrategy
    recipe: Recipe
    mesh: Mesh
    warning: str | None = None
    models: weakref.WeakKeyDictionary[Gradients, Recipe] = field(default_factory=weakref.WeakKeyDictionary)
    """Each distributed model's gradients, and the recipe by which it was distributed."""

    def follow(self, strategy: DistributedStrategy | None = None) -> Recipe:
        """Reads the strategy again, or another in its place. Collective if that changes the recipe."""
        strategy = self.strategy if strategy is None else strategy
        recipe, warning = _read(strategy)
        if recipe != self.recipe and not job.has_servers():
            team_of().agree("Fleet with a changed strategy", vars(recipe), "Give every rank the same strategy.")
        if (degrees := _fit(recipe)) != self.mesh.degrees:
            raise ValueError(
                f"The strategy now asks for {degrees}, but fleet.init made the mesh for {self.mesh.degrees}. Set the "
                "degrees before fleet.init, and pass it the strategy."
            )
        if warning is not None and warning != self.warning and job.is_first_worker():
            warnings.warn(warning, stacklevel=3)
        self.strategy, self.recipe, self.warning = strategy, recipe, warning
        return recipe


_state: State | None = None
_meshes: dict[tuple[object, Degrees], Mesh] = {}  # Those of the present default group, so a new init makes no more.


def init(
    role_maker: RoleMaker | None = None, is_collective: bool = False, strategy: DistributedStrategy | None = None
) -> None:
    """Joins the job and lays out its mesh. Every process calls it, with the same strategy.

    It makes the default process group if there is none. Without a `role_maker`, the variables of torchrun, Slurm or
    Paddle's launcher say who is who; with none of those, this process is a world of one. A field of the strategy that
    cannot be followed, or degrees that do not fit the ranks, raise ValueError. The first worker warns once of the
    fields that have no effect.

    Example:
        strategy = spola.fleet.DistributedStrategy()
        strategy.hybrid_configs = {"ep_degree": 2}
        spola.fleet.init(is_collective=True, strategy=strategy)
    """
    global _state, _meshes
    strategy = DistributedStrategy() if strategy is None else strategy
    recipe, _ = _read(strategy)
    job.enter(role_maker, is_collective)
    # The user's group decides. Plain "gloo" takes CUDA tensors too, but does not ask for them.
    may_use_gpus = not dist.is_initialized() or "nccl" in dist.get_backend_config() or "cuda:" in dist.get_backend()
    device_type = "cuda" if job.is_worker() and torch.cuda.is_available() and may_use_gpus else "cpu"
    if job.has_servers():  # Workers end at different times, so the servers' side averages their dense gradients.
        _fit(recipe)
        mesh = Mesh(torch.empty(0, device=device_type).device)
    else:
        team_of().agree("fleet.init", vars(recipe), "Give every rank the same strategy.")
        key = dist.group.WORLD, _fit(recipe)
        _meshes = {known: mesh for known, mesh in _meshes.items() if known[0] is key[0]}
        mesh = _meshes[key] = _meshes.get(key) or mesh_of(key[1], device_type)
    _state = State(strategy, recipe, mesh)
    _state.follow()  # For its warning.


def state() -> State:
    if _state is None:
        raise RuntimeError("There is no mesh yet: call fleet.init() first.")
    return _state


def data_index() -> int:
    """Which share of a batch this rank takes, from 0. Tensor-parallel peers take the same one, as do all stages.

    Example:
        spola.fleet.init(is_collective=True)
        share = torch.arange(10).tensor_split(spola.fleet.data_num())[spola.fleet.data_index()]
    """
    return job.worker_index() if job.has_servers() else state().mesh.data_rank


def data_num() -> int:
    """Into how many shares a batch is cut: `dp_degree` x `sharding_degree`."""
    return job.worker_num() if job.has_servers() else state().mesh.data_size


def device() -> torch.device:
    """Where this rank computes, and so where its inputs belong: its own GPU, or the CPU."""
    return state().mesh.device


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor as a plain tensor with all its values, and any other as it is. Differentiable, and collective.

    It lets one expression serve parameters that are cut and those that are not, on any layout.

    Example:
        spola.fleet.init(is_collective=True)
        model = spola.fleet.distributed_model(spola.MoE(16, 32, num_experts=4, top_k=2))
        penalty = sum(spola.fleet.full_tensor(weight.square().sum()) for weight in model.parameters())
        (model(torch.randn(5, 16, device=spola.fleet.device())).square().mean() + 1e-4 * penalty).backward()
    """
    return whole(tensor)


def loss_scale(count: int | torch.Tensor) -> float:
    """The factor for each summed loss of an update that makes its step follow the mean over all ranks' labels.

    `count` is this rank's number of labelled tokens in the whole update, that is in all `k_steps` of a gradient merge.
    It may be 0. Every rank calls once an update. With no labels on any rank, the factor is 0.

    Example:
        spola.fleet.init(is_collective=True)
        model = spola.fleet.distributed_model(torch.nn.Linear(8, 3))
        x, labels = torch.randn(4, 8), torch.tensor([0, 2, -100, 1] if dist.get_rank() else [-100] * 4)
        x, labels = x.to(spola.fleet.device()), labels.to(spola.fleet.device())
        scale = spola.fleet.loss_scale((labels != -100).sum())
        (torch.nn.functional.cross_entropy(model(x), labels, reduction="sum") * scale).backward()
    """
    recipe, mesh = state().recipe, state().mesh
    if job.has_servers():
        raise ValueError("loss_scale needs all workers in step, which they are not with servers. Use the mean loss.")
    mine = torch.as_tensor(count, dtype=torch.float64, device=mesh.device).detach()
    is_sound = mine.numel() == 1 and 0 <= mine.item() < torch.inf
    counts = mine.reshape(1).clone() if is_sound else mine.new_full((1,), torch.nan)  # So that every rank raises.
    if math.isnan(total := mesh.sum(counts).item()):
        whose = "another rank's is not" if is_sound else f"this rank's is {count!r}"
        raise ValueError(f"The count given to loss_scale must be one number of at least 0, but {whose}.")
    return mesh.data_size * (recipe.merge_steps if recipe.merge_average else 1) / total if total else 0.0


def _read(strategy: DistributedStrategy) -> tuple[Recipe, str | None]:
    recipe, warning = read_strategy(strategy)
    return dataclasses.replace(recipe, expert=recipe.expert or 1), warning


def _fit(recipe: Recipe) -> Degrees:
    if not job.has_servers():
        return recipe.degrees(team_of().size)
    if (degrees := recipe.degrees(job.worker_num())) != Degrees(job.worker_num()) or recipe.amp == "float16":
        raise ValueError(
            f"The strategy asks for {'float16' if recipe.amp == 'float16' else degrees}, but with servers the workers "
            "are plainly data-parallel, in float32 or bfloat16. Take that out of the strategy."
        )
    return Degrees()
