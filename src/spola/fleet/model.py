"""`fleet.distributed_model` and `fleet.load_model`."""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from spola.exchange import Exchange
from spola.fleet import worker
from spola.fleet.state import state
from spola.parallel.build import build
from spola.parallel.pipeline.schedule import Pipeline
from spola.parallel.plan.tensor_plan import TensorPlan
from spola.parallel.weights import Source
from spola.parallel.weights.given import Given, agree_on_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound=nn.Module)
_MARK, _PIPELINE = "_spola_distributed", "_spola_pipeline"


def distributed_model(model: Model, *, tensor_plan: TensorPlan | None = None) -> Model:
    """Makes a model parallel as the strategy says, in place, and gives it back. Build the optimizer afterwards.

    Every rank passes the same model, whole; all start from the values of rank 0. From here on they must run forward
    and backward equally often, and backward ends with the gradient of the mean of the data ranks' losses. Names and
    shapes stay as they were; a parameter that is cut becomes a DTensor. With `pp_degree`, the parameters of other
    stages have no values, and the model runs only through `forward_backward`.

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
        model(torch.randn(5, 8, device=fleet.device())).square().mean().backward()
        optimizer.step()
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"The model is a {type(model).__name__}, but it must be a torch.nn.Module.")
    recipe, mesh = state().follow(), state().mesh
    if vars(model).get(_MARK) == (id(model), id(mesh), recipe) and tensor_plan is None:
        return model
    _require_whole(model)
    if mesh.device.type == "cpu" and any(parameter.is_cuda for parameter in model.parameters()):
        warnings.warn(
            "The model is on a GPU, but the process group is for CPUs, so it moves to the CPU. Make the group with "
            "'cpu:gloo,cuda:nccl', or with 'cpu:gloo,cuda:gloo' if ranks share a GPU.",
            stacklevel=2,
        )
    if mesh.degrees.world > 1:
        agree_on_model(model)
    _build(Given(model), tensor_plan)
    return model


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.float32,
    tensor_plan: TensorPlan | None = None,
    prepare: Callable[["PreTrainedModel"], object] | None = None,
) -> "PreTrainedModel":
    """A transformers causal language model from a folder or the Hub, distributed, and in training mode.

    Every rank calls with the same arguments, and keeps only its own part: no rank ever holds the whole model. Degrees
    that do not fit the model are refused before any weights are fetched. `prepare(model)` is the place to freeze
    parameters, or to add some, such as PEFT's LoRA. Of those, the values of rank 0 count. The weights are cut by then,
    so under sharding or tensor parallelism an initialiser that reads them, such as PiSSA, needs `distributed_model`.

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
    from spola.models.pretrained.files import read_config  # Here, as these import transformers.
    from spola.parallel.weights.pretrained import Pretrained

    state().follow()
    source = Pretrained(os.fspath(name), read_config(os.fspath(name), "The model"), dtype)
    model: PreTrainedModel = _build(source, tensor_plan, nn.Module.train, *filter(None, [prepare]))
    return model


def _build(source: Source, tensor_plan: TensorPlan | None, *steps: Callable[[Any], object]) -> Any:
    def prepare(model: nn.Module) -> None:
        for step in (*steps, worker.current().copy_from_first):  # With servers the mesh is of one rank, and cannot.
            step(model)

    recipe, mesh = state().recipe, state().mesh
    built = build(source, recipe, mesh, prepare=prepare, tensor_plan=tensor_plan, averages=True)
    state().models[built.gradients] = recipe
    vars(built.module)[_MARK] = id(built.module), id(mesh), recipe
    vars(built.module)[_PIPELINE] = built.pipeline
    return built.module


def pipeline_of(model: nn.Module) -> Pipeline:
    """That of a distributed model, which may lie inside a wrapper."""
    found: Pipeline | None = next((vars(one)[_PIPELINE] for one in model.modules() if _PIPELINE in vars(one)), None)
    if found is None:
        raise ValueError(f"This {type(model).__name__} is not distributed. Pass what fleet.distributed_model gives.")
    return found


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
                "overwritten with those of rank 0. Use spola.Experts, or sum the other gradients yourself."
            )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
            raise ValueError(f"{name} has no values yet. Give the model its values first, or use fleet.load_model.")
        if isinstance(parameter, DTensor):
            raise ValueError(f"{name} is a DTensor, so the model is distributed already. Pass a plain model.")
