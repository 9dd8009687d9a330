"""A run's --out: its name, its claim, and the finished model."""

import contextlib
import dataclasses
import fcntl
import hashlib
import itertools
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from spola.checkpoint import export_adapter, export_model
from spola.checkpoint.export import require_whole_export
from spola.group.launchers import is_restarted_on_failure
from spola.group.team import team_of
from spola.storage import CheckpointError, Claim, DamageError, Folder
from spola.terminal import say
from spola.train.logs.step_log import EXCHANGE, NAME, StepLog
from spola.train.settings import Settings

# Settings that can change between the sittings of one run, and so have no say in its default folder.
_OF_A_SITTING = {"stop_after", "save_every", "keep", "milestones", "resume_from", "new_data", "sample", "timeout"}
_OF_THE_EXPORT = {"keep_best", "merge"}
_OF_WATCHING = {"eval_data", "eval_every", "eval_samples", "stats_every", "tensorboard", "wandb"}
_OF_MENDING = {"skip_positions", "skip_samples", "max_restarts"}
_OF_THE_LAYOUT = {
    *("ranks", "expert_parallel", "sharding", "sharding_stage", "tensor_parallel", "recompute", "strategy"),
    *("pipeline", "micro_batch", "device"),
}
_BRIEF_CLAIM = 8.0  # Seconds for which a dead host keeps a job that restarts by itself from its folder.
_EXPORTED_STEP = "model.step"
_TRIAL = ".spola-trial-"  # And a rank.


class Output:
    """Apart from `claimed`, only rank 0 calls the methods."""

    def __init__(self, settings: Settings) -> None:
        self.name = (settings.out or default_name(settings)).rstrip("/")
        self.model = f"{self.name}/model" if settings.merge else None
        self.adapter = f"{self.name}/adapter" if settings.lora else None
        self._base = None if settings.from_scratch else settings.model
        self.folder = Folder(self.name)
        """Once it is claimed, rank 0 can change it only while the claim stands."""
        self.nearby = self.folder.local_path or Path("runs", self.name.rpartition("/")[2])
        """A local folder, for tools that cannot write to a URL."""

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps a second run out, and makes sure that every rank can write here. Collective."""
        team = team_of()
        with contextlib.ExitStack() as stack:
            claim = team.by_first(lambda: self._claim(stack))
            with team.together(), self._explaining():
                if not self.folder.has(claim):
                    raise ValueError(f"--out {self.name} is not the folder that rank 0 has. Give one that all share.")
                self.folder.touch(trial := f"{_TRIAL}{team.rank}")
                self.folder.remove(trial)
            yield

    def _claim(self, stack: contextlib.ExitStack) -> str:
        """Gives the name of the claim's file, after clearing away what killed runs have left."""
        with self._explaining():
            stack.enter_context(self._locked())
            claim = stack.enter_context(Claim(self.folder, say, _BRIEF_CLAIM if is_restarted_on_failure() else None))
            self.folder = Folder(self.name, claim.require)
            self.folder.remove_partials(lambda name: name.startswith((NAME, EXCHANGE, _EXPORTED_STEP)))
            for name in self.folder.names():
                if name.startswith(_TRIAL) and name.removeprefix(_TRIAL).isdigit():
                    self.folder.remove(name)
        return claim.name

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.__cause__ if isinstance(error, CheckpointError) and error.__cause__ else error
            reason = str(getattr(cause, "strerror", None) or cause).rstrip(".")
            raise ValueError(
                f"--out {self.name} cannot be used: {reason}. A run must be able to list, read, write and delete there."
            ) from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The file `lock`, for scripts that watch a run. The kernel frees it however this process ends."""
        if (local := self.folder.local_path) is None:
            yield
            return
        if local.is_file():
            raise ValueError(f"--out is {self.name}, which is a file. Give a folder.")
        local.mkdir(parents=True, exist_ok=True)
        with (local / "lock").open("a+", errors="replace") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.seek(0)
                raise ValueError(
                    f"{self.name} is in use by another run ({file.read()}). Stop that one, or give another --out."
                ) from None
            except OSError:  # The file system has no locks, and the claim alone decides.
                pass
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
            yield

    def continue_from(self, step: int, last_exchange: int | None, best: int | None = None) -> None:
        """Forgets the logs and the export of whatever came after `step`. `last_exchange` is that log's last step."""
        for name, mark in (("model", "config.json"), ("adapter", "adapter_config.json")) if step == 0 else ():
            if mark in (self.folder / name).names():
                raise ValueError(
                    f"{self.name} has no checkpoint to go on from, and a new run would replace the {name} in "
                    f"{self.name}/{name}. Give another --out, or move that {name}."
                )
        self.outdate_export(unless=(step, best or step))
        self.metrics = StepLog(self.folder, NAME, step, step, say)
        self.exchange = StepLog(self.folder, EXCHANGE, step, last_exchange, say)

    def outdate_export(self, unless: tuple[int, ...] = ()) -> None:
        """Has the model exported anew, `unless` the present export is of one of those steps."""
        if self._exported_step() not in (0, *unless):
            self.folder.write(_EXPORTED_STEP, b"0\n")

    def export(self, checkpoint: str, step: int) -> None:
        """Writes the model of `step`, and its adapter, unless an earlier sitting has and they are still whole."""
        exports = {"adapter": export_adapter} if self.adapter else {}
        is_stale = self._exported_step() != step
        if self.model:
            exports["model"] = export_model
        elif is_stale and "config.json" in (self.folder / "model").names():  # Or `generate` would take it.
            names = (f"model-earlier{f'-{count}' * bool(count)}" for count in itertools.count())
            self.folder.move("model", earlier := next(name for name in names if name not in self.folder.names()))
            say(f"{self.name}/model was merged at another step, and is now {self.name}/{earlier}.")
        for name, export in exports.items():
            if is_stale or not self._is_whole(checkpoint, name):
                (self.folder / name).remove_partials()
                export(checkpoint, self.folder / name, base=self._base)
        if is_stale:
            self.folder.write(_EXPORTED_STEP, f"{step}\n".encode())

    def _is_whole(self, checkpoint: str, name: str) -> bool:
        try:
            require_whole_export(checkpoint, self.folder / name, is_adapter=name == "adapter")
        except DamageError as error:
            say(f"{error} Exporting the {name} again.")
            return False
        return True

    def _exported_step(self) -> int | None:
        """None if the file is damaged."""
        if not self.folder.has(_EXPORTED_STEP):
            return 0
        try:
            return int(self.folder.read(_EXPORTED_STEP).decode("utf-8-sig"))
        except ValueError:
            say(f"{self.folder.address(_EXPORTED_STEP)} holds no step, so the model will be exported again.")
            return None


def default_name(settings: Settings) -> str:
    defining = [
        (field.name, getattr(settings, field.name))
        for field in dataclasses.fields(settings)
        if getattr(settings, field.name) != field.default
        and field.name not in _OF_A_SITTING | _OF_THE_EXPORT | _OF_WATCHING | _OF_MENDING | _OF_THE_LAYOUT
    ]
    suffix = f"-{hashlib.sha256(repr(defining).encode()).hexdigest()[:6]}" if defining else ""
    return f"runs/{Path(settings.model or 'small-moe').resolve().name}{suffix}"
