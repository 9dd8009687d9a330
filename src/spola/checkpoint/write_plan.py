"""What one rank has to save, and which blocks of it are this rank's to write."""

import math
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from spola.checkpoint.base_model import FrozenWeights
from spola.checkpoint.local_blocks import LocalPart, LocalParts, local
from spola.checkpoint.manifest import SPREAD, UNFINISHED, encode
from spola.checkpoint.snapshot import to_host
from spola.checkpoint.state_names import Merging, NamedModel, Optimizers, algorithm, innermost, listed
from spola.checkpoint.tensorfile import DTYPE_NAMES, checksum
from spola.group.team import Team
from spola.models.absent import is_elsewhere
from spola.models.lora.adapters import describe_adapters, rewriting_initialisers
from spola.resharding import Block
from spola.storage.folder import FAILURES, Folder

# These say how a step is computed on this machine, not what it computes, so they are the loading run's to choose.
_NOT_SAVED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


Outline = dict[str, tuple[str, tuple[int, ...], int]]  # Each tensor's type, shape and layout number.


class Contents:
    """A rank's view of a checkpoint: `fields` for the manifest, which refer to `tensors` by key."""

    def __init__(self, named: NamedModel, optimizers: Optimizers, team: Team, left_out: Container[str]) -> None:
        self._team, self._parts = team, LocalParts(team.global_rank)
        self.shard_names, self._left_out = self._parts.shard_names, left_out
        self._names = named.names
        self._keys: dict[int, str] = {}
        self.tensors: dict[str, tuple[torch.Tensor, LocalPart]] = {}
        self.elsewhere: dict[str, torch.Tensor] = {}
        """The model's tensors that another pipeline stage saves."""
        self._own: set[str] = set()  # Keys that no other rank has.
        self.fields: dict[str, Any] = {
            "model": {name: self._model_value(name, value) for name, value in named.values.items()},
            "optimizer": self._optimizers(named, optimizers),
        }
        self._buffers = {key for key in self._keys.values() if not isinstance(self.tensors[key][0], nn.Parameter)}
        self.add_own(f"random/{team.rank}/cpu", torch.get_rng_state())
        if torch.cuda.is_initialized():
            self.add_own(f"random/{team.rank}/cuda", torch.cuda.get_rng_state())

    def _store(self, key: str, tensor: torch.Tensor) -> str:
        if tensor.dtype not in DTYPE_NAMES:
            raise ValueError(f"{key} is of type {tensor.dtype}, which safetensors cannot hold.")
        if key in self.tensors:
            raise ValueError(f"Two tensors would be saved as {key}. Give each parameter to one optimizer only.")
        self.tensors[key] = tensor.to_dense() if tensor.is_sparse else tensor, self._parts.of(key, tensor)
        return key

    def add_own(self, key: str, tensor: torch.Tensor) -> None:
        self._own.add(self._store(key, tensor))

    def _model_value(self, name: str, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return encode(value, f"model/{name}", self._store)
        if name in self._left_out:
            return {"$base": list(value.shape)}
        if is_elsewhere(value):
            self.elsewhere[key := f"model/{self._names[id(value)]}"] = value
            return {"$tensor": key}
        if id(value) not in self._keys:
            self._keys[id(value)] = self._store(f"model/{name}", value)
        return {"$tensor": self._keys[id(value)]}

    def _optimizers(self, named: NamedModel, optimizers: Optimizers) -> dict[str, Any] | None:
        if optimizers is None:
            return None
        groups: list[dict[str, Any]] = []
        states = {}
        for optimizer in listed(optimizers):
            for group in optimizer.param_groups:
                settings = {name: value for name, value in group.items() if name not in _NOT_SAVED}
                groups.append(
                    {
                        "algorithm": algorithm(optimizer),
                        "parameters": [named.name_of(parameter) for parameter in group["params"]],
                        "settings": encode(settings, f"settings/{len(groups)}", self._store),
                    }
                )
            for parameter, state in innermost(optimizer).state.items():
                if state:
                    name = named.name_of(parameter)
                    _refuse_bare_shards(name, parameter, state)
                    states[name] = encode(state, f"optimizer/{name}", self._store)
        return {"groups": groups, "state": states}

    def add_merge(self, named: NamedModel, progress: dict[str, Any], sums: Mapping[nn.Parameter, torch.Tensor]) -> None:
        """A gradient merge that is under way."""
        by_name = {named.name_of(parameter): gradient for parameter, gradient in sums.items()}
        keys = {name: self._store(f"gradient/{name}", gradient) for name, gradient in by_name.items()}
        self.fields["optimizer"].setdefault("merges", []).append({"progress": progress, "gradients": keys})

    def outline(self) -> Outline:
        """The tensors that other ranks may hold too."""
        shared = ((key, *self.tensors[key]) for key in sorted(self.tensors.keys() - self._own))
        return {key: (DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), share.number) for key, tensor, share in shared}

    def samples(self) -> list[tuple[str, str, list[float]]]:
        """Each parameter's key, shard and a few values, by which to see whether replicas do hold the same."""
        parts = {key: local(self.tensors[key][0]) for key in sorted(set(self._keys.values()) - self._buffers)}
        few = {key: one.view(-1)[:: one.numel() // 8 + 1].real for key, one in parts.items() if one.is_contiguous()}
        return [
            (key, self.shard_names[self.tensors[key][1].number], values.tolist())
            for key, values in zip(few, to_host(list(few.values())), strict=True)
        ]

    def blocks_to_write(self, replicas_of: Callable[[str], Sequence[int]]) -> list[tuple[str, Block, torch.Tensor]]:
        """Deals each share to the one of its replicas that has had least so far. They all work out the same deal."""
        dealt: dict[Sequence[int], Counter[int]] = defaultdict(Counter)
        mine = []
        for key, (tensor, share) in sorted(self.tensors.items(), key=lambda item: (-item[1][0].numel(), item[0])):
            if key not in self._own and share.blocks:
                replicas = replicas_of(key)
                load = dealt[replicas]
                # Buffers such as batch statistics may differ by rank. As under DDP, the first rank's count.
                writer = replicas[0] if key in self._buffers else min(replicas, key=load.__getitem__)
                load[writer] += math.prod(share.local_shape)
                if writer != self._team.global_rank:
                    continue
            values = local(tensor)
            mine += [(key, b, values if b.size == values.shape else values[b.local_slices]) for b in share.blocks]
        return mine


def _refuse_bare_shards(name: str, parameter: torch.Tensor, state: Mapping[str, object]) -> None:
    if isinstance(parameter, DTensor):
        for field, value in state.items():
            if type(value) is torch.Tensor and value.ndim and value.shape == local(parameter).shape != parameter.shape:
                raise ValueError(
                    f"The optimizer's {field} for {name} is a bare shard, whose place in the whole is unknown. "
                    "Keep it as a DTensor, as torch.zeros_like(parameter) gives."
                )


class WritePlan(NamedTuple):
    contents: Contents
    blocks: list[tuple[str, Block, torch.Tensor]]
    mark: str
    """The same on all ranks, and new for each save."""


def plan_writes(
    team: Team,
    folder: Folder | None,
    model: nn.Module,
    optimizer: Optimizers,
    state: Mapping[str, Any] | None,
    files: Callable[[], Mapping[str, bytes]],
    frozen: FrozenWeights | None = None,
) -> WritePlan:
    """Collective. Only the first rank calls `files` and marks `folder`, after it has found nothing else wrong."""
    left_out, changed = frozen.compare(model, optimizer) if frozen else ((), ())
    merges = [one.merge_so_far() for one in listed(optimizer) if isinstance(one, Merging)]
    with team.together(FAILURES) as said:
        if not isinstance(state, Mapping | None):
            raise ValueError(f"The state is a {type(state).__name__}, but must be a dict.")
        head = {"state": encode(state or {}, "state")} | ({"base": frozen.entry} if frozen else {})
        contents = Contents(named := NamedModel(model), optimizer, team, left_out)
        contents.fields = head | contents.fields
        for merge in filter(None, merges):
            contents.add_merge(named, *merge)
        if adapters := list(describe_adapters(named.module, named.name_of)):
            trained = {name for name, value in named.values.items() if getattr(value, "requires_grad", False)}
            others = trained.difference(*((one["A"], one["B"]) for one in adapters))
            causes = rewriting_initialisers(named.module) + sorted(changed)
            contents.fields["lora"] = {"adapters": adapters, "others": sorted(others), "changed": causes}
        outline = contents.outline()
        if team.rank == 0:
            for name, data in files().items():
                contents.add_own(f"file/{name}", torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)))
            if folder is not None:
                folder.touch(UNFINISHED)  # Before any rank writes.
        said.append((checksum(repr(outline).encode()), contents.shard_names, secrets.token_hex(4)))
    digests, shard_names, marks = zip(*said, strict=True)
    return WritePlan(contents, contents.blocks_to_write(_find_replicas(team, outline, digests, shard_names)), marks[0])


def _find_replicas(
    team: Team, outline: Outline, digests: Sequence[str], shard_names: Sequence[Sequence[str]]
) -> Callable[[str], tuple[int, ...]]:
    """Collective. Gives a function from a tensor's key to the ranks that hold the same part of it as this one."""

    def alike(held: Sequence[str | None]) -> tuple[int, ...]:
        return tuple(rank for rank, shard_name in zip(team.names, held, strict=True) if shard_name == held[team.rank])

    if len(set(digests)) == 1:
        by_layout = [alike(held) for held in zip(*shard_names, strict=False)]
        return lambda key: by_layout[outline[key][2]]
    # The ranks hold different tensors, as under a sharded optimizer. Only then does each need the others' lists.
    outlines = team.gather(outline)
    first: dict[str, tuple[int, str]] = {}
    for rank, theirs in zip(team.names, outlines, strict=True):
        for key, (dtype, shape, _) in theirs.items():
            form = f"{dtype}{list(shape)}"
            if first.setdefault(key, (rank, form))[1] != form:
                raise ValueError(
                    f"{key} is {first[key][1]} on rank {first[key][0]}, but {form} on rank {rank}. {SPREAD}"
                )
    return lambda key: alike([s[o[key][2]] if key in o else None for o, s in zip(outlines, shard_names, strict=True)])
