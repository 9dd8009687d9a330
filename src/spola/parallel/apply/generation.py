"""Lets ranks end `generate` at different times. One that has its text goes on serving its peers' tokens."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from spola.models.routing.recording import unwatched
from spola.parallel.mesh import Mesh


def generate_together(model: nn.Module, mesh: Mesh, has_experts: bool) -> None:
    """Only the ranks that meet in a forward pass, and have different samples, need wait for each other."""
    degrees = mesh.degrees
    writer: Any = next(filter(_is_language_model, model.modules()), None)
    if writer is not None and degrees.pipeline > 1:
        writer.generate = _refuse
    if writer is None or degrees.pipeline > 1 or mesh.experts is None or degrees.data_ranks == 1:
        return
    if degrees.sharding > 1 or (has_experts and degrees.expert > 1):
        group = mesh.team.group() if degrees.data < degrees.ranks else mesh.experts.get_group("expert")
        run = partial(_generate, writer.generate, writer, _Peers(group, mesh.device))
        writer.generate = update_wrapper(run, writer.generate)


def _refuse(*_: Any, **_options: Any) -> NoReturn:
    raise ValueError("A model that is cut into pipeline stages cannot generate. Save a checkpoint, and export that.")


def _is_language_model(module: Any) -> bool:
    return hasattr(type(module), "generate") and hasattr(type(module), "config_class")


class _Peers:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self.device = group, device

    def __deepcopy__(self, _memo: object) -> "_Peers":
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def any_writes(self, writes: bool) -> bool:
        dist.all_reduce(count := torch.full((1,), int(writes), device=self.device), group=self._group)
        return writes or bool(count)

    def announce(self, *_: object) -> None:
        self.any_writes(True)


def _generate(generate: Callable[..., Any], model: nn.Module, peers: _Peers, /, *args: Any, **kwargs: Any) -> Any:
    # transformers' `synced_gpus` would have every rank of the default group run its whole batch to the end.
    with model.register_forward_pre_hook(peers.announce, prepend=True):
        result = generate(*args, **kwargs | {"synced_gpus": False})
    with torch.no_grad(), unwatched(model):
        while peers.any_writes(False):
            model(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=peers.device), use_cache=False)
    return result
