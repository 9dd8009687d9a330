"""`fleet.distributed_optimizer`."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from spola.fleet import job, worker
from spola.fleet.state import state
from spola.parallel.recipe import Recipe
from spola.parallel.step.gradients import Gradients
from spola.parallel.step.update import Update
from spola.strategy.strategy import DistributedStrategy, fields_of


class DistributedOptimizer(Optimizer):
    """What `distributed_optimizer` gives. Groups, state and hooks are those of the optimizer inside, `optimizer`."""

    def __init__(self, optimizer: Optimizer, recipe: Recipe, max_grad_norm: float | None) -> None:
        self.optimizer, self.max_grad_norm = optimizer, max_grad_norm
        self.grad_norm: float | None = None
        """The global norm of the last update's gradients before clipping, if it was needed."""
        self._recipe, self._known = recipe, state().models
        self._update = Update(optimizer, [], recipe, state().mesh)
        self._merged = 0  # Steps since the last update.
        self._loss_is_scaled = False
        self._settled_at: list[int] | None = None
        self._update.models = self._models_of(self._update.parameters)
        self._worker, self._a_sync = worker.current(), state().strategy.a_sync
        self._number = self._worker.attach(optimizer)
        self._announce()

    def __getattr__(self, name: str) -> Any:
        if "optimizer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters; under `gradient_merge`, only on every k-th call. Collective."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._ends_merge:
            self._settle(is_final=True)
            self._apply()
            self._merged, self._loss_is_scaled, self._settled_at = 0, False, None
        else:
            self._hold()
            self._worker.hold()
            self._merged += 1
        self._announce()
        return loss

    def minimize(self, loss: Tensor) -> None:
        """Backward, then `step`. It does not clear the gradients."""
        self.scale(loss).backward()
        self.step()

    def scale(self, loss: Tensor) -> Tensor:
        """What to call backward on: in float16 the loss times the loss scale, and otherwise the loss itself."""
        self._loss_is_scaled = True
        return loss * self._update.loss_scale if self._recipe.amp == "float16" else loss

    def clip_grad_norm_(self, max_norm: float) -> float | None:
        """Clips by the norm of the whole model's gradients, and gives that norm. Collective, just before `step`.

        Within a gradient merge there is no such norm yet: it does nothing, and gives None.
        """
        _require_limit(max_norm)
        if not self._ends_merge:
            return None
        self._settle(is_final=False)
        self.grad_norm = self._update.clip(max_norm)
        return self.grad_norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, but keeps the sum of a gradient merge that is under way."""
        self.optimizer.zero_grad(set_to_none)
        self._worker.drop(everything=self._is_settled)
        if self._is_settled:  # The caller has seen the norm, and drops this update.
            self._merged, self._loss_is_scaled, self._settled_at = 0, False, None
            self._announce()

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """Paddle's name for `zero_grad`."""
        self.zero_grad(not set_to_zero)

    def get_lr(self) -> float:
        """The learning rate of the first group."""
        return float(self.param_groups[0]["lr"])

    def set_lr(self, value: float) -> None:
        """Sets the learning rate of every group."""
        if not 0 <= value < math.inf:
            raise ValueError(f"The learning rate is {value}, but it must be a number of at least 0.")
        for group in self.param_groups:
            group["lr"] = group["lr"].fill_(value) if isinstance(group["lr"], Tensor) else float(value)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, for the same layout. `spola.save_checkpoint` saves it for any layout."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    set_state_dict = load_state_dict

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        try:
            self._update.models = self._models_of(self._update.parameters)
        except ValueError:
            self.param_groups.pop()
            raise
        self._announce()

    @property
    def merge_steps(self) -> int:
        """The calls of `step` that make one update."""
        return self._recipe.merge_steps

    def merge_so_far(self) -> tuple[dict[str, Any], dict[nn.Parameter, Tensor]] | None:
        """For a checkpoint: how far a gradient merge has got, and its sums over all ranks. Collective."""
        if not self._merged or job.has_servers():  # There, each worker has sums of its own.
            return None
        for model in self._update.models:
            model.sum_now()
        sums = {parameter: parameter.grad for parameter in self._update.parameters if parameter.grad is not None}
        self._hold()
        return {"steps": self._merged, "of": self.merge_steps, "loss_is_scaled": self._loss_is_scaled}, sums

    def resume_merge(self, progress: dict[str, Any] | None, sums: dict[nn.Parameter, Tensor]) -> None:
        """Takes up what `merge_so_far` gave, in any layout, and drops a merge of its own. Collective."""
        if job.has_servers() or not (progress or self._merged):
            return
        for model in self._update.models:
            model.sum_now()
        for parameter in self._update.parameters:
            parameter.grad = sums.get(parameter)
        self._hold()
        self._merged, self._loss_is_scaled = (progress["steps"], progress["loss_is_scaled"]) if progress else (0, False)
        self._settled_at = None
        self._announce()

    def _hold(self) -> None:
        for model in self._update.models:
            model.hold(parameter for parameter in self._update.parameters if parameter in model.parameters)

    @property
    def _ends_merge(self) -> bool:
        return self._merged + 1 == self._recipe.merge_steps

    @property
    def _is_settled(self) -> bool:
        return self._settled_at == [model.passes for model in self._update.models]

    def _announce(self) -> None:
        self._update.accumulate(is_last=self._ends_merge)

    def _settle(self, *, is_final: bool) -> None:
        """Makes the gradients those of the update, once."""
        if self._is_settled:
            return
        self._update.settle()
        factor = 1 / self._recipe.merge_steps if self._recipe.merge_average else 1.0
        if self._loss_is_scaled:
            factor /= self._update.loss_scale
        elif self._recipe.amp == "float16":
            warnings.warn(
                "The strategy computes in float16, but the loss was not scaled, so small gradients are lost. Call "
                "optimizer.minimize(loss) or optimizer.scale(loss).backward(), or set use_pure_bf16.",
                stacklevel=3,
            )
        self._worker.average(self._number, factor, self._a_sync, is_final)
        self._update.unscale(factor)
        self._settled_at = [model.passes for model in self._update.models]

    def _apply(self) -> None:
        may_overflow = self._recipe.amp == "float16"
        if self.max_grad_norm is not None or may_overflow:
            self.grad_norm = self._update.clip(self.max_grad_norm or math.inf)
            self._update.adapt_loss_scale(is_finite=math.isfinite(self.grad_norm))
            if may_overflow and not math.isfinite(self.grad_norm):  # All ranks skip the update.
                return
        self._worker.update(self._number, self._a_sync)
        self._update.step()

    def _models_of(self, parameters: list[nn.Parameter]) -> list[Gradients]:
        models = {}
        for parameter in parameters:
            model = next((model for model in self._known if parameter in model.parameters), None)
            if model is None:
                raise ValueError(
                    f"The optimizer holds a parameter of shape {list(parameter.shape)} that belongs to no distributed "
                    "model, so it would not be trained. Call fleet.distributed_model first, and build the optimizer "
                    "afterwards, from the parameters of the model that it gives."
                )
            models[model] = self._known[model]
        for built in models.values():
            for name in ("recompute", "amp", "sharding_stage"):
                if getattr(built, name) != getattr(self._recipe, name):
                    raise ValueError(
                        f"The strategy's {name} has changed since the model was distributed. Set it before that, in "
                        "the strategy given to fleet.init."
                    )
        return list(models)


def distributed_optimizer(
    optimizer: Optimizer, strategy: DistributedStrategy | None = None, *, max_grad_norm: float | None = None
) -> DistributedOptimizer:
    """Wraps a torch optimizer that was built from a distributed model's parameters. Every rank does the same.

    The result is a torch optimizer too, which schedulers and `spola.save_checkpoint` accept. It follows the strategy's
    gradient merge and loss scaling; `strategy` replaces the one given to `init`. With `max_grad_norm`, each update is
    clipped by the norm of the whole model's gradients, which `grad_norm` then holds.

    Example:
        spola.fleet.init(is_collective=True)
        model = spola.fleet.distributed_model(torch.nn.Linear(8, 1))
        optimizer = spola.fleet.distributed_optimizer(torch.optim.AdamW(model.parameters()), max_grad_norm=1.0)
        for _ in range(3):
            optimizer.minimize(model(torch.randn(4, 8, device=spola.fleet.device())).square().mean())
            optimizer.clear_grad()
    """
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DistributedOptimizer):
        raise ValueError(f"The optimizer is a {type(optimizer).__name__}, but it must be a plain torch optimizer.")
    if max_grad_norm is not None:
        _require_limit(max_grad_norm)
    result = DistributedOptimizer(optimizer, state().follow(strategy), max_grad_norm)
    mode_matters = job.has_servers() and job.worker_num() > 1
    if mode_matters and job.is_first_worker() and "a_sync" not in fields_of(state().strategy).given():
        warnings.warn(
            "The strategy does not set a_sync, so as in Paddle the tables train asynchronously, and the result depends "
            "on timing. Set strategy.a_sync = False for the result of one process, or True to keep this.",
            stacklevel=2,
        )
    return result


def _require_limit(limit: float) -> None:
    if not limit > 0:
        raise ValueError(f"The largest gradient norm is {limit}, but it must be above 0.")
