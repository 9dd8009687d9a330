"""A Trainer's checkpoints in Spola's format, from which it goes on at the next sample on any number of ranks."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from spola.checkpoint.base_model import FrozenWeights
from spola.checkpoint.load import load
from spola.checkpoint.manifest import MANIFEST, decode, read_manifest
from spola.checkpoint.model_files import model_files
from spola.checkpoint.save import Save
from spola.checkpoint.write_plan import plan_writes
from spola.compat.transformers_trainer import TrainerSteps
from spola.group.team import team_of
from spola.hf_trainer.position import EpochOrder
from spola.hf_trainer.state import RandomState, host_random_states, load_scheduler, scheduler_state
from spola.storage import Folder
from spola.storage.folder import FAILURES


class Resuming(TrainerSteps):
    """The Trainer counts its place in steps, which stand for other samples once the global batch changes.

    So a checkpoint keeps the samples of its epoch that are done, and the first epoch after it has only the others.
    """

    args: Any
    model: Any
    optimizer: Any
    lr_scheduler: Any
    processing_class: Any
    state: Any

    _is_saving = False
    _order: EpochOrder | None = None
    _saved: dict[str, Any] | None = None  # The state of the checkpoint to go on from.
    _start: tuple[int, int, int] | None = None  # Its epoch, the batches that count as done, and those that are left.
    _random: RandomState | None = None
    _epoch = _batches = 0  # Where this sitting is.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._saved = self._start = self._order = None
        if resume_from_checkpoint:
            with team_of().together(FAILURES) as found:
                if team_of().rank == 0:
                    found.append(_find(resume_from_checkpoint, self.args.output_dir))
            resume_from_checkpoint = found[0]
            self._saved = decode(read_manifest(Folder(resume_from_checkpoint))["state"])
        return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        seed = args.seed if args.data_seed is None else args.data_seed
        self._order, self._start = EpochOrder.within(dataloader, seed), None
        values = super().set_initial_training_values(args, dataloader)  # type: ignore[misc]
        epochs, updates, *others, steps = values
        if self._saved is None or args.ignore_data_skip:
            return values
        if self._order is None or self._saved["data"] is None:
            self._require_same_batches(self._saved["batches"])
            return values
        epoch, merged = self._saved["epoch"], args.gradient_accumulation_steps
        self._order.resume(epoch, self._saved["data"], args.device)
        left = len(dataloader) if len(self._order) else 0
        if not left:
            epoch, left, self._order.rest = epoch + 1, others[-1], None
        # The Trainer works out `state.epoch` from its batches, and asks for a resumed loader only if some are done.
        done = 0 if self._order.rest is None else max(1, updates - math.ceil(left / merged))
        self._start = epoch, done * merged, left
        offset = self._saved["step"] - (epoch + 1) * updates + math.ceil(left / merged)  # Steps beyond the new count.
        if args.max_steps > 0:
            return max(epoch + 1, math.ceil((steps - offset) / updates)), updates, *others, steps
        return epochs, updates, *others, steps + offset

    def starting_point(self, own: tuple[int, int]) -> tuple[int, int]:
        if self._saved is not None and self.state.global_step >= self.state.max_steps:
            return self.state.num_train_epochs, 0
        return own if self._start is None else self._start[:2]

    def epoch_arguments(self, epoch: int, batches: int, updates: int) -> tuple[int, int]:
        self._epoch, self._batches = epoch, 0
        if self._start is not None and epoch == self._start[0]:
            batches = self._start[1] + self._start[2]
            return batches, math.ceil(batches / self.args.gradient_accumulation_steps)
        if self._order is not None:
            self._order.rest = None
            self._order.set_epoch(epoch)
        return batches, updates

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._start else super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._batches += len(batches)
        return batches, items

    def _batch_sizes(self) -> list[int]:
        return [self.args.world_size, self.args.train_batch_size, self.args.gradient_accumulation_steps]

    def _require_same_batches(self, then: list[int]) -> None:
        if then != self._batch_sizes():
            raise ValueError(
                f"The run had ranks x batch size x accumulation of {then}, and now has {self._batch_sizes()}. With an "
                "iterable data set or a batch sampler of its own, that changes which samples come next. Keep them, use "
                "a data set with a length, or set ignore_data_skip=True."
            )

    def around_checkpoint(self, own: Callable[[], None]) -> None:
        self._is_saving = True
        try:
            own()
        finally:
            self._is_saving = False
        team_of().gather(None)  # The first rank writes the Trainer's state last.

    def write_checkpoint(self, path: str) -> None:
        self._is_saving = False  # The Trainer may go on to save the model for the Hub.
        team, folder, is_whole = team_of(), Folder(path), not self.args.save_only_model
        state = {
            "step": self.state.global_step,
            "epoch": self._epoch,
            "data": None if self._order is None else self._order.state(self._batches),
            "batches": self._batch_sizes(),
            "scheduler": scheduler_state(self.lr_scheduler),
            "random": host_random_states(),
        }
        tokenizer, optimizer = getattr(self.processing_class, "tokenizer", self.processing_class), self.optimizer
        with team.together(FAILURES):
            if team.rank == 0:  # It marks a finished checkpoint.
                folder.remove(TRAINER_STATE_NAME)
        files = partial(model_files, self.model, tokenizer)
        part = plan_writes(team, folder, self.model, optimizer if is_whole else None, state, files, self._frozen)
        Save(folder, team, part).wait()

    def load_weights(self, folder: str) -> None:
        load(Folder(folder), team_of(), self.model, None, frozen=self._frozen)

    def load_training_state(self, folder: str) -> None:
        has_optimizer = read_manifest(Folder(folder))["optimizer"] is not None
        state = load(
            Folder(folder), team_of(), self.model, self.optimizer if has_optimizer else None, None, self._frozen
        )
        if has_optimizer:
            load_scheduler(self.lr_scheduler, state["scheduler"])
        self._random = RandomState(state["random"], self.args.seed, state["step"])

    def load_random_state(self) -> None:
        if self._random is not None:
            self._random.install()

    @cached_property
    def _frozen(self) -> FrozenWeights | None:
        """Frozen weights that are still those of the saved model stay out of the checkpoints. Collective."""
        name, frozen = getattr(getattr(self.model, "config", None), "name_or_path", ""), None
        if name and not all(parameter.requires_grad for parameter in self.model.parameters()):
            with contextlib.suppress(OSError, ValueError):  # The model may have come from a config alone.
                frozen = FrozenWeights(name, team_of())
        return frozen if all(team_of().gather(frozen is not None)) else None


def _is_whole(state: Path) -> bool:
    """The Trainer writes it in place."""
    with contextlib.suppress(OSError, ValueError):
        return bool(json.loads(state.read_bytes()))
    return False


def _find(wanted: Any, output_dir: str) -> str:
    """The Trainer's own search would take a checkpoint whose save was cut short."""
    if wanted is True:
        named = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        finished = [path for path in named if _is_whole(path / TRAINER_STATE_NAME)]
        if not finished:
            raise ValueError(f"{output_dir} has no finished checkpoint. Leave resume_from_checkpoint out to begin.")
        wanted = max(finished, key=lambda path: int(path.name.rpartition("-")[2]))
    for file in (MANIFEST, TRAINER_STATE_NAME):
        if not (_is_whole if file == TRAINER_STATE_NAME else Path.is_file)(Path(wanted, file)):
            raise ValueError(
                f"{wanted} has no {file}, so it is no finished checkpoint of a trainer with spola.TrainerMixin. To "
                "start from another trainer's checkpoint, load it as the model."
            )
    return str(wanted)
