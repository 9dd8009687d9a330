"""`fleet.distributed_model` and `fleet.load_model`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from spola.exchange import Exchange
from spola.fleet import worker
from spola.fleet.state import state
from spola.parallel.apply.precision import compute_in, keep_masters
from spola.parallel.build import (
    agree_on_model,
    copy_from_first_rank,
    parallelize,
    require_fit,
    share_random_state,
)
from spola.parallel.experts import distribute_experts
from spola.parallel.plan.cuts import replace_parameters
from spola.parallel.plan.tensor_plan import TensorPlan

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound=nn.Module)
_MARK = "_spola_distributed"


def distributed_model(model: Model, *, tensor_plan: TensorPlan | None = None) -> Model:
    """Makes a model parallel as the strategy says, in place, and gives it back. Build the optimizer afterwards.

    Every rank passes the same model, whole; all start from the values of rank 0. From here on they must run forward
    and backward equally often, and backward ends with the gradient of the mean of the data ranks' losses. Names and
    shapes stay as they were; a parameter that is cut becomes a DTensor.

    With `mp_degree`, `tensor_plan` gives a style, such as "colwise" or "rowwise", for each pattern of module names. By
    default it is the model's own `tp_plan`. A model from `load_model` is distributed already, and comes back as it is.

    Example:
        from spola import fleet

        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"ep_degree": 2}
        fleet.init(is_collective=True, strategy=strategy)
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), spola.MoE(16, 32, num_experts=4, top_k=2))
        model = fleet.distributed_model(model)
        optimizer = fleet.distributed_optimizer(torch.optim.AdamW(model.parameters()))
        model(torch.randn(5, 8)).square().mean().backward()
        optimizer.step()
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"The model is a {type(model).__name__}, but it must be a torch.nn.Module.")
    recipe, mesh = state().follow(), state().mesh
    if vars(model).get(_MARK) == (id(model), id(mesh), recipe) and tensor_plan is None:
        return model
    _require_whole(model)
    if mesh.degrees.ranks > 1:
        agree_on_model(model)
    require_fit(model, mesh.degrees, recipe, tensor_plan)
    copy_from_first_rank(model, mesh)
    # New parameters on every layout, so that an optimizer built too early is refused on a laptop as on a cluster.
    replace_parameters(model, lambda _, parameter: _renewed(parameter))
    distribute_experts(model, mesh)
    return _finish(model, tensor_plan)


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.float32,
    tensor_plan: TensorPlan | None = None,
    prepare: Callable[["PreTrainedModel"], object] | None = None,
) -> "PreTrainedModel":
    """A transformers causal language model from a folder or the Hub, distributed, and in training mode.

    Every rank calls with the same arguments, and keeps only its own part: no rank ever holds the whole model. Degrees
    that do not fit the model are refused before any weights are fetched. `prepare(model)` runs once the weights are
    there and before the model is made parallel: the place to freeze parameters, or to add ones that are the same on
    every rank.

    Example:
        import transformers

        config = transformers.MixtralConfig(
            vocab_size=64, hidden_size=32, intermediate_size=16, num_hidden_layers=1, head_dim=2
        )
        if dist.get_rank() == 0:
            transformers.MixtralForCausalLM(config).save_pretrained("tiny")
        dist.barrier()
        strategy = spola.fleet.DistributedStrategy()
        strategy.hybrid_configs = {"ep_degree": 2, "sharding_degree": 2}
        spola.fleet.init(is_collective=True, strategy=strategy)
        model = spola.fleet.load_model("tiny")
    """
    from spola.models.pretrained import files  # Here, as they import transformers.
    from spola.parallel.weights import loading

    recipe, mesh, name = state().follow(), state().mesh, os.fspath(name)
    config = files.read_config(name, "The model")
    require_fit(loading.meta_model(config), mesh.degrees, recipe, tensor_plan)
    model = loading.load_model(name, config, mesh, dtype=dtype, tensor_plan=tensor_plan)
    model.train()
    if prepare is not None:
        loaded = set(model.parameters())
        prepare(model)
        added = [p for p in model.parameters() if p not in loaded and not isinstance(p, DTensor)]
        copy_from_first_rank(nn.ParameterList(added), mesh)
    return _finish(model, tensor_plan)


def _finish(model: Model, tensor_plan: TensorPlan | None) -> Model:
    recipe, mesh = state().recipe, state().mesh
    worker.current().copy_from_first(model)  # With servers the mesh is of one rank, and has not done it.
    if recipe.amp is not None:
        keep_masters(model)
    share_random_state(mesh)
    gradients = parallelize(model, mesh, recipe, factor=1 / mesh.size, tensor_plan=tensor_plan)
    if recipe.amp is not None:
        compute_in(model, getattr(torch, recipe.amp), mesh.device.type)
    state().models[gradients] = recipe
    vars(model)[_MARK] = id(model), id(mesh), recipe
    return model


def _require_whole(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if _MARK in vars(module) or isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                f"{name or 'The model'} is distributed already, and that cannot be changed or done twice. Pass a "
                "plain model, with all its parts in place."
            )
        if any(isinstance(value, Exchange) and len(value.placement) > 1 for value in vars(module).values()):
            raise ValueError(
                f"{name or 'The model'} has an Exchange of its own, so its experts differ by rank, and would be "
                "overwritten with those of rank 0. Use spola.MoE, or sum the other gradients yourself."
            )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
            raise ValueError(f"{name} has no values yet. Give the model its values first, or use fleet.load_model.")
        if isinstance(parameter, DTensor):
            raise ValueError(f"{name} is a DTensor, so the model is distributed already. Pass a plain model.")


def _renewed(parameter: nn.Parameter) -> nn.Parameter:
    result = nn.Parameter(parameter.detach(), parameter.requires_grad)
    vars(result).update(vars(parameter))
    return result
