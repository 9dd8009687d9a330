"""Writes each step to the logs, TensorBoard and Weights & Biases: once, however the run is resumed."""

import contextlib
import dataclasses
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from spola.storage import Folder
from spola.terminal import say
from spola.train.logs.step_log import StepLog
from spola.train.output import Output
from spola.train.settings import Settings

_WANDB_ID = "wandb.id"


class Tracker(NamedTuple):
    log: Callable[[int, dict[str, float]], object]
    flush: Callable[[], object] = lambda: None


def scalars(record: Mapping[str, Any]) -> dict[str, float]:
    """What is worth a curve in a line of metrics.jsonl."""
    numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
    numbers |= {f"eval_losses/{number}": loss for number, loss in enumerate(record.get("eval_losses", ()))}
    return {name: value for name, value in numbers.items() if name not in ("step", "time", "resumed_from")}


@contextlib.contextmanager
def tensorboard(folder: Path, step: int) -> Iterator[Tracker]:
    """TensorBoard drops what earlier sittings logged after `step`."""
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    with SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=10) as writer:
        yield Tracker(log, writer.flush)


@contextlib.contextmanager
def weights_and_biases(settings: Settings, out: Folder, folder: Path, step: int) -> Iterator[Tracker]:
    """A run there cannot forget steps. So one that goes back on purpose becomes another run of the same group."""
    import wandb

    saved = out.read(_WANDB_ID).decode("utf-8-sig", "replace").strip() if out.has(_WANDB_ID) else None
    is_sound = saved is not None and re.fullmatch(r"[\w-]+", saved, re.ASCII)
    if saved is not None and not is_sound:
        say(f"{out.address(_WANDB_ID)} holds no id, so Weights & Biases gets a new run.")
    if step == 0 or settings.resume_from is not None or not is_sound:
        out.write(_WANDB_ID, (saved := secrets.token_hex(6)).encode())
    name = str(out).rstrip("/").rpartition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        run = wandb.init(
            project=settings.wandb,
            id=saved,
            resume="allow",
            name=name,
            group=name,
            dir=folder,
            config=dataclasses.asdict(settings),
            allow_val_change=True,
        )
    except wandb.errors.Error as error:
        raise ValueError(f"--wandb cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
    known = run.step  # Steps that are taken again after a kill are there already.

    def log(step: int, values: dict[str, float]) -> None:
        if step >= known:
            run.log(values, step=step, commit=True)

    try:
        with run:
            yield Tracker(log)
    finally:
        wandb.teardown()  # A rank is ended without its exit handlers, which would leave the service running.


@dataclass(frozen=True)
class Log:
    metrics: StepLog
    exchange: StepLog
    trackers: list[Tracker]

    def append(self, record: dict[str, Any], exchanged: dict[str, Any] | None) -> None:
        self.metrics.append(record)
        if exchanged is not None:
            self.exchange.append(exchanged)
        for tracker in self.trackers:
            tracker.log(record["step"], scalars(record))

    def persist(self) -> None:
        """A checkpoint's thread calls this, so that no checkpoint is ever ahead of the log."""
        self.metrics.persist()
        self.exchange.persist()
        for tracker in self.trackers:
            tracker.flush()


@contextlib.contextmanager
def open_log(settings: Settings, output: Output, step: int) -> Iterator[Log]:
    """For the steps after `step`. Only rank 0 calls."""
    with contextlib.ExitStack() as stack:
        opened = []
        if settings.tensorboard:
            opened.append(stack.enter_context(tensorboard(output.nearby, step)))
        if settings.wandb:
            opened.append(stack.enter_context(weights_and_biases(settings, output.folder, output.nearby, step)))
        yield Log(output.metrics, output.exchange, opened)
