"""`spola.TrainerMixin`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

from spola.compat.dtensor import whole
from spola.compat.transformers_trainer import set_up_devices_again
from spola.group.join import ON_CPUS
from spola.group.launchers import torchrun_place
from spola.group.team import team_of
from spola.hf_trainer.resuming import Resuming
from spola.parallel.build import ParallelModel, build
from spola.parallel.mesh import Mesh, mesh_of
from spola.parallel.recipe import Recipe
from spola.parallel.step.update import Update
from spola.parallel.weights.given import Given, agree_on_model

_REFUSED = {
    "fsdp": "Spola spreads the model itself",
    "deepspeed": "Spola spreads the model itself",
    "parallelism_config": "Spola spreads the model itself",
    "fp16": "each rank would skip other steps on an overflow, whereas bf16 has none",
    "auto_find_batch_size": "a rank that ran out of memory would leave its peers waiting",
    "save_on_each_node": "all ranks write one checkpoint, on storage that they share",
    "use_vllm": "vLLM is sent each rank's weights as if they were whole",
    "use_transformers_continuous_batching": "the ranks would run the model unequally often",
}


class TrainerMixin(Resuming):
    """Spreads a model's experts over the ranks under transformers' Trainer, or any subclass. Put it first.

    Start the script with torchrun or accelerate. Every rank builds the same trainer and makes the same calls,
    `save_model` too. Checkpoints have Spola's format, and `resume_from_checkpoint` goes on at the next sample on any
    number of ranks.
    """

    expert_parallel: int | None = None
    """Ranks over which the experts are spread; by default all. A subclass may set it."""

    accelerator: Any
    _parallel: ParallelModel | None = None
    _is_placed_by_trainer = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = next((one for one in (*args, *kwargs.values()) if isinstance(one, TrainingArguments)), None)
        if given is not None:
            _settle_arguments(given)
        with _resumable(given):
            super().__init__(*args, **kwargs)
        _settle_arguments(self.args)
        if self.args.world_size != team_of().size:
            raise ValueError("The trainer does not know that it is one of several ranks. Give it `args`.")
        self.accelerator.device_placement = True
        if not getattr(self.model, "is_distributed_loading_by_transformers", False):
            self._take_over(self.model)
        reference = getattr(self, "ref_model", None)
        if reference is not None and not any(isinstance(weight, DTensor) for weight in reference.parameters()):
            self._spread(reference.requires_grad_(False))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        before = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if trainer := next((kind for kind in before if kind.__module__ == "transformers.trainer"), None):
            raise TypeError(f"{cls.__name__} has spola.TrainerMixin after {trainer.__name__}, but it must come first.")

    def create_accelerator_and_postprocess(self) -> None:
        """The models stay where they are until they are spread, as the whole of one may not fit a GPU."""
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        # But TRL computes these while the trainer is being made, and hashes the whole model for them.
        is_needed = getattr(self.args, "precompute_ref_log_probs", False)
        self.accelerator.device_placement = self._is_placed_by_trainer = is_needed

    def move_model(self) -> bool:
        return self._is_placed_by_trainer and self._parallel is None

    def call_model_init(self, *args: Any) -> Any:
        model = super().call_model_init(*args)  # type: ignore[misc]
        if self._parallel is not None:  # Otherwise the trainer is being made, and that follows.
            self._take_over(model)
        return model

    @cached_property
    def _mesh(self) -> Mesh:
        """accelerate has made the default group, on Gloo for CPUs. Only its own small calls stay there."""
        device, degrees = self.args.device.type, Recipe(expert=self.expert_parallel).degrees(team_of().size)
        return mesh_of(degrees, device, ON_CPUS if device == "cpu" else None)

    def _spread(self, model: nn.Module) -> ParallelModel:
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            raise ValueError(f"This {type(model).__name__} is distributed already. Give the trainer a plain model.")
        agree_on_model(model)
        return build(Given(model), Recipe(expert=self.expert_parallel), self._mesh, averages=True)

    def _take_over(self, model: nn.Module) -> None:
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._parallel = self._spread(model)
        if team_of().size > 1 and hasattr(model, "save_pretrained") and not hasattr(model, "peft_config"):
            vars(model)["save_pretrained"] = partial(_save_whole, type(model).save_pretrained, model)  # type: ignore[attr-defined]
        self.is_distributed_loading_by_transformers = True  # Which keeps DDP away.
        for group in self.optimizer.param_groups if self.optimizer else ():  # One that the user has made.
            group["params"] = [model.get_parameter(names[one]) if one in names else one for one in group["params"]]
            if len({isinstance(parameter, DTensor) for parameter in group["params"]}) > 1:
                group.update({name: False for name in ("foreach", "fused") if name in group})
        if self.optimizer and self.optimizer.state:
            raise ValueError("The optimizer has state for the whole model. Give a new one, or let the trainer make it.")

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._parallel is not None:
            self._parallel.gradients.sync = self.accelerator.sync_gradients
        return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def clip_gradients(self, limit: float) -> float:
        return Update(self.optimizer.optimizer, [], Recipe(), self._mesh).clip(limit)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes what plain transformers loads, or PEFT if the model has an adapter. Collective."""
        folder = os.fspath(self.args.output_dir if output_dir is None else output_dir)
        if self._is_saving:
            self.write_checkpoint(folder)
            return
        if self._parallel is None:  # transformers has spread the model, and saves it.
            super().save_model(folder, _internal_call)  # type: ignore[misc]
            return
        tensors, has_adapter = {}, hasattr(self.model, "peft_config")
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if isinstance(tensor, DTensor) and (tensor.requires_grad or not has_adapter):
                tensor = whole(tensor.detach()).cpu()
            if self.args.should_save:
                tensors[name] = tensor.detach()
        with team_of().together((ValueError, OSError)):
            if self.args.should_save:
                self.write_model(folder, tensors)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)  # type: ignore[attr-defined]


def _save_whole(save: Callable[..., Any], model: nn.Module, *args: Any, **options: Any) -> Any:
    if options.get("state_dict") is None:
        raise ValueError("This rank has only some of the model's experts. Use trainer.save_model, on every rank.")
    return save(model, *args, **options)


def _settle_arguments(arguments: Any) -> None:
    """Without `use_cpu`, each process that torchrun starts on CPUs would train alone, into the same folder."""
    place = torchrun_place()
    if place and place.workers > arguments.world_size and arguments.device.type == "cpu":
        arguments.use_cpu = True
        set_up_devices_again(arguments)
    for name, reason in _REFUSED.items():
        if getattr(arguments, name, None):
            raise ValueError(f"spola.TrainerMixin does not take {name}: {reason}. Leave it out.")
    if arguments.world_size > 1 and arguments.optim == "adafactor":
        raise ValueError("optim='adafactor' needs whole weights, but the experts are spread. Use AdamW or SGD.")
    if not arguments.accelerator_config.even_batches:
        raise ValueError("spola.TrainerMixin needs even_batches, as all ranks must run the model equally often.")
    if arguments.n_gpu > 1:
        raise ValueError(f"This one process sees {arguments.n_gpu} GPUs. Start one for each, with torchrun.")


@contextlib.contextmanager
def _resumable(arguments: Any) -> Iterator[None]:
    """The Trainer refuses to save the optimizer of a model that transformers has spread, which Spola can."""
    with contextlib.ExitStack() as stack:
        if arguments is not None:
            stack.callback(setattr, arguments, "save_only_model", arguments.save_only_model)
            arguments.save_only_model = True
        yield
