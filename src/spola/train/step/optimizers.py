"""Which optimizer a run gets, and how it treats each parameter."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spola.compat.transformers_models import router_classes
from spola.models.expert_layer import ExpertLayer, block_of
from spola.parallel.build import ParallelModel
from spola.train.settings import Settings
from spola.train.step.muon import Muon, Split


def by_decay(parallel: ParallelModel) -> dict[bool, list[Tensor]]:
    """The trained parameters, by whether they are matrices (or one for each expert), or biases and norms' scales."""
    of_experts = {own for layer in parallel.layers.values() for own in layer.module.parameters(recurse=False)}
    groups: dict[bool, list[Tensor]] = {}
    for parameter in parallel.module.parameters():
        if parameter.requires_grad:
            groups.setdefault(parameter.ndim - (parameter in of_experts) >= 2, []).append(parameter)
    return groups


def make_optimizer(
    parallel: ParallelModel, groups: Iterable[list[Tensor]], settings: Settings
) -> torch.optim.Optimizer:
    parameters = [{"params": members} for members in groups]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, foreach=True)
    if settings.optimizer == "muon":
        return Muon(parameters, muon_matrices(parallel.module, parallel.layers))
    return torch.optim.AdamW(parameters, betas=settings.betas, fused=True)


def muon_matrices(model: Any, layers: Mapping[str, ExpertLayer]) -> dict[Tensor, Split]:
    """Experts and linear layers, with their adapters. The head and the routers score choices, and are left to AdamW."""
    kinds, head = router_classes(model), model.get_output_embeddings()
    scoring: list[Any] = [module for module in model.modules() if module is head or isinstance(module, kinds)]
    for name in layers:
        scoring += [child for leaf, child in block_of(model, name).named_children() if leaf in ("gate", "router")]
    left = {parameter for module in scoring for parameter in module.parameters()}
    linears = (module.weight for module in model.modules() if isinstance(module, nn.Linear))
    matrices: dict[Tensor, Split] = {
        weight: _alone for weight in linears if weight not in left and min(weight.shape) > 1
    }
    for layer in layers.values():
        for name, weight in layer.module.named_parameters(recurse=False):
            if weight.ndim == 3:
                matrices[weight] = partial(layer.by_matrix, name)
    return matrices


def _alone(matrix: Tensor) -> list[Tensor]:
    return [matrix]
