"""Loading: every rank reads and checks its own part, and only when all have does anything change."""

import itertools
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from spola.checkpoint.adapter import ALPHA
from spola.checkpoint.base_model import FrozenWeights
from spola.checkpoint.local_blocks import LocalPart, LocalParts, local
from spola.checkpoint.manifest import decode
from spola.checkpoint.reader import Reader
from spola.checkpoint.state_names import Merging, NamedModel, Optimizers, algorithm, innermost, listed
from spola.compat import dtensor
from spola.group.team import Team, team_of
from spola.models.absent import Absent
from spola.storage import Folder, PathLike
from spola.storage.folder import FAILURES
from spola.tracing import traced


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:3])
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown


def require_same_names(what: str, ours: Collection[str], saved: Collection[str], folder: Folder) -> None:
    only_ours, only_saved = set(ours) - set(saved), set(saved) - set(ours)
    if only_ours or only_saved:
        sides = [
            f"only {side} has {_some(names)}"
            for side, names in [(what, only_ours), ("the checkpoint", only_saved)]
            if names
        ]
        raise ValueError(f"The checkpoint {folder} does not fit {what}: {'; '.join(sides)}.")


class _LoadPlan:
    """Works out what this rank needs and refuses what does not fit; `read` then fetches it, and `apply` installs it."""

    def __init__(self, reader: Reader, team: Team, model: nn.Module, optimizers: Optimizers) -> None:
        self._reader, self._folder, self._parts = reader, reader.folder, LocalParts(team.global_rank)
        self._model = NamedModel(model)
        self._wanted: list[tuple[str, LocalPart | None]] = []
        self._read: dict[int, torch.Tensor] = {}
        self._changes: list[Callable[[], object]] = []
        self._plan_model()
        if optimizers is not None:
            self._plan_optimizers(listed(optimizers))
            # Another rank count has other streams anyway, and a model loaded alone is not a run that goes on.
            if reader.manifest["ranks"] == team.size:
                self._plan_random(team.rank)

    def read(self) -> None:
        self._read = dict(enumerate(self._reader.read_many(self._wanted)))

    def apply(self) -> None:
        with torch.no_grad():
            for change in self._changes:
                change()

    def _want(self, key: str, like: torch.Tensor | None = None) -> Callable[[], torch.Tensor]:
        """Asks for this rank's part of a tensor laid out as `like`, or all of it. The result gives it after `read`."""
        index = len(self._wanted)
        self._wanted.append((key, None if like is None else self._parts.of(key, like)))
        return lambda: self._read.pop(index)

    def _want_tree(self, tree: Any, want: Callable[[str], Callable[[], object]] | None = None) -> Callable[[], Any]:
        getters: dict[str, Callable[[], object]] = {}
        decode(tree, lambda key: getters.setdefault(key, (want or self._want)(key)))
        return lambda: decode(tree, lambda key: getters[key]())

    def _plan_model(self) -> None:
        model, saved = self._model, self._reader.manifest["model"]
        require_same_names("the model", model.values, saved.keys() - ({ALPHA} - model.values.keys()), self._folder)
        own = {id(tensor) for tensor in itertools.chain(model.module.parameters(), model.module.buffers())}
        others = {}
        for name, value in model.values.items():
            if isinstance(saved[name], dict) and "$base" in saved[name]:  # The model came with it.
                if value.requires_grad:
                    raise ValueError(
                        f"The model trains {name}, but the checkpoint {self._folder} left it out as frozen. Freeze it, "
                        "or export the checkpoint and start from that model."
                    )
                continue
            if id(value) not in own:  # Extra state, or a hook's copy: only the module knows where that goes.
                others[model.keys[name]] = self._want_tree(saved[name])
                continue
            key, first = saved[name]["$tensor"], model.names[id(value)]
            if self._reader.shape(key) != value.shape:
                raise ValueError(
                    f"{name} has the shape {list(value.shape)} in the model, but {list(self._reader.shape(key))} in "
                    f"the checkpoint {self._folder}."
                )
            if saved[first] != saved[name]:
                raise ValueError(f"The model ties {name} to {first}, but they differ in the checkpoint {self._folder}.")
            if name == first and local(value).numel() and not isinstance(value, Absent):
                self._changes.append(partial(_copy_into, value, self._want(key, value)))
        if others:
            load = partial(model.module.load_state_dict, strict=False)
            self._changes.append(lambda: load({key: get() for key, get in others.items()}))

    def _plan_optimizers(self, optimizers: list[Optimizer]) -> None:
        saved = self._reader.manifest["optimizer"]
        if saved is None:
            raise ValueError(f"The checkpoint {self._folder} was saved without an optimizer. Load it without one.")
        homes = {name: group for group in saved["groups"] for name in group["parameters"]}
        name_of = self._model.name_of
        groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        require_same_names("the optimizer", [name_of(p) for _, g in groups for p in g["params"]], homes, self._folder)
        for optimizer, group in groups:
            if names := [name_of(parameter) for parameter in group["params"]]:
                self._check_group(optimizer, names, homes)
                self._changes.append(partial(_update_group, group, self._want_tree(homes[names[0]]["settings"])))
        for optimizer in optimizers:
            self._plan_merge(optimizer, saved.get("merges", []))
        for optimizer in map(innermost, optimizers):
            self._changes.append(optimizer.state.clear)
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if (tree := saved["state"].get(name_of(parameter))) and not isinstance(parameter, Absent):
                        get = self._want_tree(tree, partial(self._want_state, parameter, group))
                        self._changes.append(partial(_set_state, optimizer, parameter, get))

    def _plan_merge(self, optimizer: Optimizer, merges: list[dict[str, Any]]) -> None:
        own = {self._model.name_of(p): p for group in optimizer.param_groups for p in group["params"]}
        merge = next((merge for merge in merges if own.keys() & merge["gradients"].keys()), None)
        progress = merge and merge["progress"]
        if progress and progress["of"] != (ours := optimizer.merge_steps if isinstance(optimizer, Merging) else 1):
            raise ValueError(
                f"The checkpoint {self._folder} was saved after {progress['steps']} of a gradient merge's "
                f"{progress['of']} steps, but this optimizer merges {ours}. Give the same k_steps, or load "
                "the model alone."
            )
        if isinstance(optimizer, Merging):
            keys = merge["gradients"] if merge else {}
            getters = {
                p: self._want(keys[name], p) for name, p in own.items() if name in keys and type(p) is not Absent
            }
            self._changes.append(partial(_resume_merge, optimizer, progress, getters))

    def _check_group(self, optimizer: Optimizer, names: list[str], homes: dict[str, Any]) -> None:
        """Groups may be cut otherwise than they were, as long as no parameter's settings change by it."""
        ours, first = algorithm(optimizer), homes[names[0]]
        for name in names:
            if homes[name]["algorithm"] != ours:
                raise ValueError(
                    f"The optimizer of {name} is {ours}, but was {homes[name]['algorithm']} in the checkpoint "
                    f"{self._folder}. Use the same one, or load the model alone."
                )
            if homes[name] is not first and homes[name]["settings"] != first["settings"]:
                raise ValueError(
                    f"The optimizer has {names[0]} and {name} in one group, but the checkpoint {self._folder} has "
                    f"{first['settings']} for the one and {homes[name]['settings']} for the other."
                )

    def _want_state(self, parameter: torch.Tensor, group: dict[str, Any], key: str) -> Callable[[], torch.Tensor]:
        """The optimizer may not have stepped yet, so the parameter is all there is to say where its state belongs."""
        is_step = key.endswith("/step")
        like_parameter = self._reader.shape(key) == parameter.shape and not is_step
        get = self._want(key, parameter if like_parameter else None)
        if is_step:
            return lambda: get().to(parameter.device if group.get("fused") or group.get("capturable") else "cpu")
        # State follows its parameter into another type, unless it had a type of its own, as master weights do.
        saved_as = self._reader.dtype(self._reader.manifest["model"][self._model.name_of(parameter)]["$tensor"])
        follows = self._reader.dtype(key) == saved_as and bool(like_parameter or self._reader.shape(key))
        dtype = parameter.dtype if follows else self._reader.dtype(key)

        def build() -> torch.Tensor:
            values = get().to(parameter.device, dtype)
            if like_parameter and not local(parameter).is_contiguous():
                values = torch.empty_like(local(parameter), dtype=dtype).copy_(values)
            if not isinstance(parameter, DTensor) or not (like_parameter or values.ndim):
                return values
            mesh = parameter.device_mesh
            if like_parameter:
                return dtensor.like(parameter, values)
            return DTensor.from_local(values, mesh, [Replicate()] * mesh.ndim)

        return build

    def _plan_random(self, rank: int) -> None:
        cpu = self._want(f"random/{rank}/cpu")
        self._changes.append(lambda: torch.set_rng_state(cpu()))
        if f"random/{rank}/cuda" in self._reader.tensors and torch.cuda.is_initialized():
            cuda = self._want(f"random/{rank}/cuda")
            self._changes.append(lambda: torch.cuda.set_rng_state(cuda()))


def _copy_into(tensor: torch.Tensor, get: Callable[[], torch.Tensor]) -> None:
    local(tensor).copy_(get())


def _set_state(optimizer: Optimizer, parameter: torch.Tensor, get: Callable[[], Any]) -> None:
    # Not through load_state_dict, which would copy everything and round float32 state to its parameter's type.
    optimizer.state[parameter] = get()


def _resume_merge(
    optimizer: Merging, progress: dict[str, Any] | None, getters: dict[nn.Parameter, Callable[[], torch.Tensor]]
) -> None:
    sums = {parameter: torch.empty_like(parameter) for parameter in getters}
    for parameter, get in getters.items():
        _copy_into(sums[parameter], get)
    optimizer.resume_merge(progress, sums)


def _update_group(group: dict[str, Any], get: Callable[[], dict[str, Any]]) -> None:
    for name, value in get().items():
        if isinstance(group.get(name), torch.Tensor):  # A compiled step or a scheduler holds on to it.
            group[name].copy_(torch.as_tensor(value, dtype=group[name].dtype))
        elif name != "capturable":  # That belongs to the device, which may be another now.
            group[name] = value


@traced("load_checkpoint")
def load(
    folder: Folder,
    team: Team,
    model: nn.Module,
    optimizer: Optimizers,
    check: Callable[[dict[str, Any]], object] | None = None,
    frozen: FrozenWeights | None = None,
) -> dict[str, Any]:
    with team.together(FAILURES):
        reader = Reader(folder)
    state: dict[str, Any] = decode(reader.manifest["state"])
    if check is not None:
        check(state)
    with team.together(FAILURES):
        loading = _LoadPlan(reader, team, model, optimizer)
        reader.check_files(team.rank, team.size)
    with team.together(FAILURES):
        loading.read()
        from_base = [] if frozen is None else frozen.read_changed(model, reader.manifest)
    loading.apply()
    with torch.no_grad():
        for part, saved in from_base:
            part.copy_(saved)
    return state


def load_checkpoint(
    path: PathLike, model: nn.Module, optimizer: Optimizers = None, *, group: dist.ProcessGroup | None = None
) -> dict[str, Any]:
    """Loads a checkpoint into a model and optimizer of any layout, in place, and gives the `state` saved with it.

    Every rank of `group` calls, with the same `path`, and reads its own part. The optimizer need not have stepped; it
    takes the saved state and settings, such as `lr`. With an optimizer, and on as many ranks as saved, torch's random
    state is restored too. A missing or damaged file raises `CheckpointError`, and a model or optimizer that does not
    fit ValueError: on every rank, and before anything has changed.

    Example:
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        spola.save_checkpoint("checkpoint", model, optimizer, {"consumed_samples": 6400})

        state = spola.load_checkpoint("checkpoint", model, optimizer)  # on any number of ranks, in any layout
        assert state == {"consumed_samples": 6400}
    """
    return load(Folder(path), team_of(group), model, optimizer)
