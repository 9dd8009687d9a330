"""Draws a new model's weights, so that they depend on the seed, the parameter's name and the expert's id alone."""

import hashlib
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spola.compat.dtensor import like, local
from spola.compat.transformers_models import apply_initialisation_rules, mark_initialised
from spola.parallel.experts import local_experts


def derive_seed(*parts: object) -> int:
    """A seed that has nothing in common with that of any other `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def initialise(model: PreTrainedModel, seed: int, device: torch.device, cut: Callable[[str, Tensor], Tensor]) -> None:
    """Gives values to a model on the meta device, by the model's own rules. Values are drawn on the CPU.

    `cut(name, parameter)` gives what this rank keeps of each, before the next is drawn.
    """
    tensors, values = dict(chain(model.named_parameters(), model.named_buffers())), {}
    for tensor in tensors.values():
        mark_initialised(tensor)  # That is quicker than drawing on meta.
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name, tensor in tensors.items():
            value = torch.empty_like(local(tensor), device="cpu")
            experts = local_experts(model.get_submodule(name.rpartition(".")[0]))
            if experts is not None and isinstance(tensor, nn.Parameter):
                for place, expert in enumerate(experts):
                    _draw(model, name, value[place : place + 1], derive_seed(seed, name, expert))
            else:
                _draw(model, name, value, derive_seed(seed, name))
            value = like(tensor, value.to(device))
            is_parameter = isinstance(tensor, nn.Parameter)
            values[tensor] = cut(name, nn.Parameter(value, tensor.requires_grad)) if is_parameter else value
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, values[tensor])  # By identity, which keeps tied weights tied.


def _draw(model: PreTrainedModel, name: str, target: Tensor, seed: int) -> None:
    """Runs the rules of every module above `name`, with `target` as the only tensor that is not on the meta device."""
    *path, leaf = name.split(".")
    modules = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
    owner, placeholder = modules[0], getattr(modules[0], leaf)
    target.fill_(torch.nan if target.is_floating_point() else 0)
    setattr(owner, leaf, nn.Parameter(target, False) if isinstance(placeholder, nn.Parameter) else target)
    torch.default_generator.manual_seed(seed)
    for depth, module in enumerate(modules):
        apply_initialisation_rules(next(m for m in modules[depth:] if isinstance(m, PreTrainedModel)), module)
    setattr(owner, leaf, placeholder)
    if target.isnan().any():
        raise ValueError(f"{type(model).__name__} has no rule that initialises {name}. Start from saved weights.")
