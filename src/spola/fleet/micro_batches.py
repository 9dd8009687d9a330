"""`fleet.forward_backward`, and what each pipeline stage adds to its loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spola.fleet.model import pipeline_of
from spola.fleet.optimizer import DistributedOptimizer
from spola.fleet.state import state
from spola.models.absent import IN_EVERY_STAGE, Absent
from spola.parallel.step.gradients import held_by_earlier_stages


def own_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of a distributed model that this pipeline stage counts, so that each counts on one stage."""
    pipeline_of(model)
    copies = held_by_earlier_stages(state().models)
    return [one for one in model.parameters() if not isinstance(one, Absent) and one not in copies]


def _own_share(auxiliary: Callable[[], Tensor]) -> Tensor:
    token = IN_EVERY_STAGE.set(True)
    try:
        return auxiliary()
    finally:
        IN_EVERY_STAGE.reset(token)


def forward_backward(
    model: nn.Module,
    micro_batches: Sequence[tuple[Any, Any]],
    loss_fn: Callable[[Any, Any], Tensor],
    *,
    auxiliary: Callable[[], Tensor] | None = None,
    optimizer: DistributedOptimizer | None = None,
) -> Tensor:
    """Runs forward and backward for each micro-batch, through the pipeline's stages, and gives the sum of the losses.

    A micro-batch is `(inputs, labels)`, where `inputs` is a tensor, or the model's arguments as a tuple or a dict. The
    last stage calls `loss_fn(model(inputs), labels)`. Every stage calls `auxiliary()` after each forward, for a loss
    that its own layers have made, such as `balance_loss`. In float16, give the `optimizer`, which scales the loss.

    All ranks give equally many micro-batches, of any sizes, and those with one `data_index` give the same ones. Under
    no_grad it only evaluates. With one stage it is gradient accumulation, so one program serves every layout.

    Example:
        from spola import fleet

        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"pp_degree": 2}
        fleet.init(is_collective=True, strategy=strategy)
        model = fleet.distributed_model(torch.nn.Sequential(*(spola.MoE(16, 32, 4, top_k=2) for _ in range(4))))
        optimizer = fleet.distributed_optimizer(torch.optim.AdamW(model.parameters()))
        x = torch.linspace(-1, 1, 8 * 16, device=fleet.device()).view(8, 16)
        loss = fleet.forward_backward(
            model,
            [(part, part.sin()) for part in x.split(2)],
            lambda y, wanted: (y - wanted).square().sum() / len(x),
            auxiliary=lambda: 0.01 * sum(layer.balance_loss for layer in model),
        )
        optimizer.step()
    """
    pipeline, mesh = pipeline_of(model), state().mesh
    if not micro_batches or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in micro_batches):
        raise ValueError("micro_batches must be a list of at least one (inputs, labels).")
    total = torch.zeros((), dtype=torch.float64, device=mesh.device)

    def forward(index: int) -> Tensor | None:
        inputs, labels = micro_batches[index]
        args = () if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else (inputs,)
        output = model(*args, **inputs if isinstance(inputs, Mapping) else {})
        if mesh.degrees.pipeline > 1 and isinstance(getattr(output, "aux_loss", None), Tensor):
            raise ValueError(
                "The model's aux_loss would count only the last stage's layers. Pass output_router_logits=False, or "
                "use `spola train`, whose balance loss spans the stages."
            )
        terms = [
            *([loss_fn(output, labels)] if pipeline.is_last else []),
            *([_own_share(auxiliary)] if auxiliary else []),
        ]
        if not terms:
            return None
        loss = torch.as_tensor(sum(terms), device=mesh.device)
        total.add_(loss.detach())
        return loss if optimizer is None else optimizer.scale(loss)

    pipeline.run(len(micro_batches), forward)
    return mesh.sum_stages(total).float()
