"""The private steps of transformers' Trainer that a mixin must take over, under names of our own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor


def set_up_devices_again(arguments: Any) -> None:
    """After a change to TrainingArguments' `use_cpu`."""
    vars(arguments).pop("_setup_devices", None)
    arguments._setup_devices  # noqa: B018  (a cached property that joins the job)


class TrainerSteps(ABC):
    """It comes before the Trainer among a class's bases. A method's `own` is what the Trainer would do."""

    @abstractmethod
    def around_checkpoint(self, own: Callable[[], None]) -> None:
        """`own` calls `save_model` and writes the Trainer's state. It leaves out all that would be pickled."""

    @abstractmethod
    def load_weights(self, folder: str) -> None: ...

    @abstractmethod
    def load_training_state(self, folder: str) -> None: ...

    @abstractmethod
    def load_random_state(self) -> None: ...

    @abstractmethod
    def clip_gradients(self, limit: float) -> float:
        """Gives their norm before."""

    @abstractmethod
    def starting_point(self, own: tuple[int, int]) -> tuple[int, int]:
        """The epoch, and the batches of it that count as done."""

    @abstractmethod
    def epoch_arguments(self, epoch: int, batches: int, updates: int) -> tuple[int, int]:
        """An epoch's batches and updates."""

    def write_model(self, folder: str, tensors: dict[str, Tensor]) -> None:
        self._trainer._save(folder, tensors)

    def move_model(self) -> bool:
        return True

    @property
    def _trainer(self) -> Any:
        return super()

    def _move_model_to_device(self, *args: Any) -> None:
        if self.move_model():
            self._trainer._move_model_to_device(*args)

    def _sync_replicated_trainable_parameters(self, model: Any) -> None:
        if getattr(model, "is_distributed_loading_by_transformers", False):
            self._trainer._sync_replicated_trainable_parameters(model)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.around_checkpoint(lambda: self._trainer._save_checkpoint(*args, **kwargs))

    def _save_optimizer_and_scheduler(self, _folder: str) -> None:
        return

    _save_scaler = _save_rng_state = _load_scaler = _save_optimizer_and_scheduler

    def _load_from_checkpoint(self, _folder: str, _model: object = None) -> None:
        return  # The weights come with the optimizer, once that exists.

    def _load_optimizer_and_scheduler(self, folder: str) -> None:
        self.load_training_state(folder)

    def _load_rng_state(self, _folder: str) -> None:
        self.load_random_state()

    def _load_best_model(self: Any) -> None:
        self.load_weights(self.state.best_model_checkpoint)

    def _clip_grad_norm(self: Any, _model: object) -> Any:
        return self.clip_gradients(self.args.max_grad_norm)

    def _get_grad_norm(self, _model: object, grad_norm: float | None = None) -> float:
        return self.clip_gradients(float("inf")) if grad_norm is None else grad_norm

    def _init_training_state(self, *args: Any) -> tuple[int, int]:
        return self.starting_point(self._trainer._init_training_state(*args))

    def _run_epoch(self, *, steps_in_epoch: int, num_update_steps_per_epoch: int, **others: Any) -> None:
        batches, updates = self.epoch_arguments(others["epoch"], steps_in_epoch, num_update_steps_per_epoch)
        self._trainer._run_epoch(steps_in_epoch=batches, num_update_steps_per_epoch=updates, **others)
