"""A run's --out: its name, its lock, and the finished model."""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from spola.checkpoint import export_model
from spola.checkpoint.adapter import export_adapter
from spola.storage import Folder
from spola.train.metrics import EXCHANGE, NAME, LocalMetrics, RemoteMetrics
from spola.train.settings import Settings

# Settings that can change between the sittings of one run, and so have no say in its default folder.
_OF_A_SITTING = {"stop_after", "save_every", "keep", "milestones", "resume_from", "new_data", "sample", "timeout"}
_OF_WATCHING = {"eval_data", "eval_every", "eval_samples", "stats_every", "tensorboard", "wandb"}
_OF_MENDING = {"skip_positions", "skip_samples"}
_OF_THE_LAYOUT = {
    *("ranks", "expert_parallel", "sharding", "sharding_stage", "tensor_parallel", "recompute", "strategy"),
    *("micro_batch", "device"),
}
_EXPORTED_STEP = "model.step"


class Output:
    """Only rank 0 calls the methods."""

    def __init__(self, settings: Settings) -> None:
        self.name = (settings.out or _default_name(settings)).rstrip("/")
        self.checkpoints = f"{self.name}/checkpoints"
        self.model = f"{self.name}/model"
        self.adapter = f"{self.name}/adapter" if settings.lora else None
        self._base = settings.model
        self.folder = Folder(self.name)
        self._local = Path(LocalFileSystem._strip_protocol(self.name)) if self.folder.is_local else None
        self.nearby = self._local or Path("runs", self.name.rpartition("/")[2])
        """A local folder, for tools that cannot write to a URL."""

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second run out of a local folder. The kernel frees the lock however this process ends."""
        if self._local is None:
            yield
            return
        if self._local.is_file():
            raise ValueError(f"--out is {self.name}, which is a file. Give a folder.")
        self._local.mkdir(parents=True, exist_ok=True)
        with (self._local / "lock").open("a+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.seek(0)
                raise ValueError(
                    f"{self.name} is in use by another run ({file.read()}). Stop that one, or give another --out."
                ) from None
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
            yield

    def continue_from(self, step: int) -> None:
        """Forgets the logs and the export of whatever came after `step`."""
        if step == 0 and "config.json" in Folder(self.model).names():
            raise ValueError(
                f"{self.name} has no checkpoint to go on from, and a new run would replace the model in {self.model}. "
                "Give another --out, or move that model."
            )
        if self._exported_step() not in (0, step):
            self.folder.write(_EXPORTED_STEP, b"0\n")
        self.metrics, self.exchange = (
            RemoteMetrics(self.folder, name, step) if self._local is None else LocalMetrics(self._local, name, step)
            for name in (NAME, EXCHANGE)
        )

    def export(self, checkpoint: str, step: int) -> None:
        """Writes the model of `step`, and its adapter, unless an earlier sitting already has."""
        is_stale = self._exported_step() != step
        if self.adapter and (is_stale or "adapter_config.json" not in Folder(self.adapter).names()):
            export_adapter(checkpoint, self.adapter, base=self._base)
        if is_stale or "config.json" not in Folder(self.model).names():
            export_model(checkpoint, self.model, base=self._base)
            self.folder.write(_EXPORTED_STEP, f"{step}\n".encode())

    def _exported_step(self) -> int:
        return int(self.folder.read(_EXPORTED_STEP)) if _EXPORTED_STEP in self.folder.names() else 0


def _default_name(settings: Settings) -> str:
    defining = [
        (field.name, getattr(settings, field.name))
        for field in dataclasses.fields(settings)
        if getattr(settings, field.name) != field.default
        and field.name not in _OF_A_SITTING | _OF_WATCHING | _OF_MENDING | _OF_THE_LAYOUT
    ]
    suffix = f"-{hashlib.sha256(repr(defining).encode()).hexdigest()[:6]}" if defining else ""
    return f"runs/{Path(settings.model or 'small-moe').resolve().name}{suffix}"
