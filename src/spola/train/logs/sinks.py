"""Everything that a sitting's steps are written to."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from spola.train.logs import trackers
from spola.train.logs.step_log import StepLog
from spola.train.output import Output
from spola.train.settings import Settings


@dataclass(frozen=True)
class Log:
    metrics: StepLog
    exchange: StepLog
    trackers: list[trackers.Tracker]

    def append(self, record: dict[str, Any], exchanged: dict[str, Any] | None) -> None:
        self.metrics.append(record)
        if exchanged is not None:
            self.exchange.append(exchanged)
        for tracker in self.trackers:
            tracker.log(record["step"], trackers.scalars(record))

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
            opened.append(stack.enter_context(trackers.tensorboard(output.nearby, step)))
        if settings.wandb:
            opened.append(
                stack.enter_context(trackers.weights_and_biases(settings, output.folder, output.nearby, step))
            )
        yield Log(output.metrics, output.exchange, opened)
