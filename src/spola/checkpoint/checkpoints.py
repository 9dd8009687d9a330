"""A run's folder of checkpoints: saved in the background, pruned, and searched for the one to go on from."""

import itertools
import operator
import re
from collections.abc import Callable, Container, Mapping
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch.distributed as dist
from torch import nn

from spola.checkpoint.base_model import FrozenWeights
from spola.checkpoint.load import load
from spola.checkpoint.manifest import MANIFEST, UNFINISHED, read_manifest
from spola.checkpoint.model_files import model_files
from spola.checkpoint.origin import Origin
from spola.checkpoint.rehearsal import rehearse_export
from spola.checkpoint.save import Save, finish_save
from spola.checkpoint.snapshot import Snapshot
from spola.checkpoint.state_names import Optimizers
from spola.checkpoint.write_plan import plan_writes
from spola.group.team import team_of
from spola.storage import CheckpointError, DamageError, Folder, PathLike
from spola.storage.folder import FAILURES
from spola.terminal import say
from spola.tracing import traced

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SET_ASIDE = "set-aside"


class Resumed(NamedTuple):
    """From `Checkpoints.resume`: the step that it loaded, and the state that was saved with it."""

    step: int
    state: dict[str, Any]


def _name(step: int) -> str:
    return f"step-{step:08d}"


def _survey(folder: Folder) -> dict[int, bool]:
    """The steps that have a folder, ascending, and whether each one's save came to an end. It may be damaged since."""
    finished = {}
    for name in folder.names():
        if (match := re.fullmatch(r"step-(\d+)", name)) and name == _name(int(match[1])):
            files = (folder / name).names()
            finished[int(match[1])] = MANIFEST in files or (bool(files) and UNFINISHED not in files)
    return dict(sorted(finished.items()))


def _no_such_step(folder: Folder, step: int, steps: list[int]) -> ValueError:
    kept = f"only of steps {', '.join(map(str, steps))}" if steps else "nor of any other"
    return ValueError(f"{folder} has no checkpoint of step {step}, {kept}.")


def find_checkpoint(path: PathLike, step: int | None = None) -> str:
    """The checkpoint that `path` is, or the newest (or that of `step`) in a run's folder or its checkpoints/."""
    folder = Folder(path)
    if step is None and MANIFEST in folder.names():
        return str(folder)
    if "checkpoints" in folder.names():
        folder /= "checkpoints"
    steps = [found for found, finished in _survey(folder).items() if finished]
    if step is not None and step not in steps:
        raise _no_such_step(folder, step, steps)
    if not steps:
        raise ValueError(
            f"There is no complete checkpoint in {path}: it holds no {MANIFEST}, nor does a step's folder."
        )
    return folder.address(_name(steps[-1] if step is None else step))


class Checkpoints:
    """The checkpoints of one run, in a folder or under a storage URL, saved in the background.

    The newest `keep` are kept, and those whose step is in `milestones`. A `tokenizer` is saved with each, for
    `spola export`. `notify` is told, on the first rank, of checkpoints that are passed over; by default it prints to
    standard error. Every rank of `group` makes the same calls in the same order. Leaving the `with` block waits for
    the save in flight, unless an exception leaves it. Models and states are as for `save_checkpoint`.

    `base` is the folder or Hub id of a transformers model from which the frozen parameters came. Those that still have
    its values are then left out of the checkpoints, and an export reads them there. `origin` is the model that the
    run began from, by default `base`: an export gets its config, keys and files, and the tensors that were not loaded.
    With `from_scratch`, only its config was used.

    Example:
        from spola.checkpoint import Checkpoints

        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        with Checkpoints("run/checkpoints", keep=3) as checkpoints:
            resumed = checkpoints.resume(model, optimizer)  # None on a new run
            for step in range(resumed.step + 1 if resumed else 1, 101):
                optimizer.step()
                checkpoints.poll()
                if step == 1:
                    checkpoints.reserve(model, optimizer)
                if step % 50 == 0:
                    checkpoints.save(step, model, optimizer, {"consumed_samples": step * 64})
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int = 3,
        milestones: Container[int] = (),
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        base: str | None = None,
        origin: str | None = None,
        from_scratch: bool = False,
        notify: Callable[[str], object] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}, but at least 1 checkpoint must be kept.")
        self._folder, self._team = Folder(folder), team_of(group)
        self._keep, self._milestones, self._tokenizer = keep, milestones, tokenizer
        self._notify = notify or say
        self._frozen = None if base is None else FrozenWeights(base, self._team)
        self._origin, self._from_scratch = origin or base, from_scratch
        self._snapshot = Snapshot()
        self._files: dict[str, bytes] | None = None
        self._saving: Save | None = None
        self._newest: int | None = None  # The step that the run has reached; None until the folder has been seen.

    def path(self, step: int) -> str:
        """Where the checkpoint of a step is, or would be. Not collective."""
        return self._folder.address(_name(step))

    def steps(self) -> list[int]:
        """The steps whose save has come to an end, ascending. The first rank looks, so that all see the same."""
        with self._team.together(FAILURES) as steps:
            if self._team.rank == 0:
                steps += [step for step, finished in _survey(self._folder).items() if finished]
        return steps

    def resume(
        self,
        model: nn.Module,
        optimizer: Optimizers = None,
        *,
        step: int | None = None,
        check: Callable[[dict[str, Any]], object] | None = None,
    ) -> Resumed | None:
        """Loads the newest sound checkpoint, or that of `step`. Gives None only if no save has ever finished.

        `check(state)` runs on every rank before anything is loaded, and may raise to refuse. The run goes on from what
        was loaded, so later checkpoints, damaged or not, then move to the folder set-aside/.
        """
        self.wait()
        steps = self.steps()
        if step is not None and step not in steps:
            raise _no_such_step(self._folder, step, steps)
        damage = []
        for candidate in reversed(steps) if step is None else [step]:
            try:
                state = load(self._folder / _name(candidate), self._team, model, optimizer, check, self._frozen)
            except DamageError as error:
                if step is not None:
                    raise
                damage.append(str(error))
                continue
            self._go_on_from(candidate, damage)
            return Resumed(candidate, state)
        if damage:
            raise CheckpointError(
                f"No checkpoint in {self._folder} can be loaded. {' '.join(damage)} "
                "Restore the files, or remove that folder to start over."
            )
        self._go_on_from(-1, [])
        return None

    def _go_on_from(self, step: int, damage: list[str]) -> None:
        going_on = f"Going on from step {step}." if step >= 0 else "Starting from the beginning."
        with self._team.together(FAILURES):
            if self._team.rank == 0:
                for message in damage:
                    self._notify(f"{message} {going_on}")
                # Newest first: if this is cut short, what is left is still one run's past.
                for later, finished in reversed(_survey(self._folder).items()):
                    if later > step and finished:
                        self._notify(f"Moved {self.path(later)} to {self._set_aside(later)}.")
                    elif later > step:
                        self._delete(later)
                        self._notify(f"The save of {self.path(later)} was cut short before its {MANIFEST}. {going_on}")
        self._newest = step

    def _set_aside(self, step: int) -> str:
        taken = (self._folder / _SET_ASIDE).names()
        names = (_name(step) + (f".{count}" if count else "") for count in itertools.count())
        target = f"{_SET_ASIDE}/{next(name for name in names if name not in taken)}"
        self._folder.move(_name(step), target)
        return self._folder.address(target)

    def _delete(self, step: int) -> None:
        # The mark replaces the manifest first and goes last, so that a deletion cut short does not look like damage.
        folder = self._folder / _name(step)
        if MANIFEST in folder.names():
            folder.move(MANIFEST, UNFINISHED)
        else:
            folder.remove_partials()
        for name in folder.names():
            if name != UNFINISHED:
                folder.remove(name)
        self._folder.remove(_name(step))

    def _prune(self, newest: int) -> None:
        older = {step: finished for step, finished in _survey(self._folder).items() if step <= newest}
        recent = [step for step, finished in older.items() if finished][-self._keep :]
        for step, finished in older.items():
            if not (finished and (step in recent or step in self._milestones)):
                self._delete(step)

    def finish_pruning(self, step: int) -> None:
        """Does what the save of `step` had left to do, if it was killed after its manifest. Only one rank calls."""
        if UNFINISHED in (folder := self._folder / _name(step)).names():
            finish_save(folder, read_manifest(folder)["files"], partial(self._prune, step))

    def rehearse_export(self, model: nn.Module) -> None:
        """Raises ValueError now if this model's checkpoints could not be exported. It writes nothing."""
        part = plan_writes(self._team, None, model, None, None, partial(self._model_files, model), self._frozen)
        with self._team.together(FAILURES):
            if self._team.rank == 0:
                rehearse_export(part.contents)

    def reserve(self, model: nn.Module, optimizer: Optimizers = None) -> None:
        """Gets the snapshot's memory ready in the background, so that the first save is as quick as later ones.

        Call it after the first step, when the optimizer has made its state.
        """
        self.wait()
        part = plan_writes(self._team, None, model, optimizer, None, partial(self._model_files, model), self._frozen)
        with self._team.together(FAILURES):
            self._snapshot.reserve([tensor for _, _, tensor in part.blocks])

    @traced("Checkpoints.save")
    def save(
        self,
        step: int,
        model: nn.Module,
        optimizer: Optimizers = None,
        state: Mapping[str, Any] | None = None,
        *,
        wait: bool = False,
        first: Callable[[], object] = lambda: None,
    ) -> None:
        """Takes a snapshot and returns; a thread writes it. A save still in flight is waited for first.

        With `wait` it returns once the checkpoint is durable, and needs no memory for a snapshot. The first rank's
        thread calls `first` before the checkpoint counts, such as to flush a log that must never lag behind it.
        """
        self.wait()
        if self._newest is None:
            self._newest = max(self.steps(), default=-1)
        if (step := operator.index(step)) < max(self._newest, 0):
            raise ValueError(
                f"The step to save is {step}, but {self._folder} is at step {max(self._newest, 0)}. "
                "Call resume() to go on or to go back, or use another folder for another run."
            )
        folder, snapshot = self._folder / _name(step), None if wait else self._snapshot
        part = plan_writes(self._team, folder, model, optimizer, state, partial(self._model_files, model), self._frozen)
        self._saving = Save(folder, self._team, part, snapshot, first, partial(self._prune, step))
        self._newest = step
        if wait:
            self.wait()

    def _model_files(self, model: nn.Module) -> dict[str, bytes]:
        if self._files is None:
            origin = Origin.read(self._origin, with_weights=not self._from_scratch) if self._origin else None
            self._files = model_files(model, self._tokenizer, origin, self._origin or "")
        return self._files

    def poll(self) -> bool:
        """Says, without waiting, whether no save is in flight. Call it after every step, to hear of failures early.

        The thread makes no collective, so only here, in `wait` or in the next `save` do the ranks learn that one has
        failed to write. That raises `CheckpointError` on all.
        """
        saving, self._saving = self._saving, None
        if saving is not None and not saving.poll():
            self._saving = saving
        return self._saving is None

    def wait(self) -> None:
        """Returns once the last save is complete and durable, or raises its failure on every rank."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.wait()
        elif self._saving is not None:  # The peers may be gone or elsewhere, so no collective can be made.
            self._saving.abandon()
        self._saving, self._snapshot = None, Snapshot()
