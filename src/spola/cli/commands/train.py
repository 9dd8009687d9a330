"""Train or fine-tune a Mixture-of-Experts model, and resume on any number of ranks.

With no arguments, a small model learns from the source of Python's standard library, in about two minutes.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from spola import limits
from spola.arguments import flag
from spola.cli.run_options import RunOptions, from_files, settings_of
from spola.terminal import printable
from spola.train.call import launch_run
from spola.train.settings import Settings

if TYPE_CHECKING:
    from spola.train.run import Outcome

_CLUSTER = ("hosts", "host_memory", "link", "tflops")


@dataclass(frozen=True)
class Options(RunOptions):
    preview: int | None = None
    """Print this many samples as the model will see them, with the labelled tokens marked, and do not train."""
    dry_run: bool = False
    """Print the mesh, and what each of --ranks would hold and send, without reading weights or starting ranks."""
    hosts: int | None = None
    """With --dry-run, the hosts that share --ranks: list the layouts that fit them, by their estimated step time."""
    host_memory: float | None = None
    """GiB of one host, or of its GPUs together; by default this host's."""
    link: float | None = None
    """Gbit/s that a host can send to the others; by default 10."""
    tflops: float | None = None
    """What one rank reaches in a step; by default about an H100's, or 0.05 a core and 0.1 in native bfloat16."""

    TOPICS: ClassVar = Settings.TOPICS | {"Planning a run": ("dry_run", *_CLUSTER)}


defaults = from_files


def run(options: Options) -> None:
    _check_cluster(options)
    settings, recipe = settings_of(options)
    if options.preview is not None:
        _preview(settings, options.preview)
    if options.dry_run:
        from spola.cli.dry_run import dry_run

        dry_run(options, settings, recipe)
    if options.preview is not None or options.dry_run:
        return

    from spola.train.run import train

    outcome = launch_run(train, settings, recipe)
    if outcome is not None:
        print(printable("\n".join(_report(outcome))))
        if outcome.signal:
            sys.exit(128 + outcome.signal)


def _check_cluster(options: Options) -> None:
    for name in _CLUSTER:
        if (value := getattr(options, name)) is None:
            continue
        if not options.dry_run or options.hosts is None:
            raise ValueError(f"{flag(name)} has no effect without {'--hosts' if options.dry_run else '--dry-run'}.")
        if not 0 < value < math.inf:
            raise ValueError(f"{flag(name)} is {value}, but it must be above 0.")


def _preview(settings: Settings, count: int) -> None:
    from spola.train.data.describe import preview

    if not 1 <= count <= limits.COUNT:
        sys.exit(f"--preview is {count}, but it must be a number of at least 1 and at most {limits.COUNT:,}.")
    for line in preview(settings, count):
        print(printable(line))


def _report(outcome: "Outcome") -> Iterator[str]:
    if outcome.sample is not None:
        yield f"A sample of what the model writes:\n\n{outcome.sample}\n"
    how = f" on the {outcome.transport} transport" if outcome.steps_taken and outcome.transport else ""
    if outcome.step < outcome.steps:
        yield f"Stopped at step {outcome.step} of {outcome.steps}{how}, with a loss of {outcome.loss:.4f}."
        command = "The same command" if outcome.signal else "The same command without --stop-after"
        yield f"{command} goes on from {outcome.checkpoint}"
    else:
        verb = "Finished" if outcome.steps_taken else "The run is already finished"
        yield f"{verb} at step {outcome.step}{how}, with a loss of {outcome.loss:.4f}."
        if outcome.best_step is not None:
            yield f"Step {outcome.best_step} is kept, with a held-out loss of {outcome.eval_loss:.4f}."
        elif outcome.eval_loss is not None:
            yield f"The held-out loss is {outcome.eval_loss:.4f}."
        if outcome.adapter is not None:
            yield f"The adapter is in {outcome.adapter}"
        if outcome.model is not None:
            yield f"The model is in {outcome.model}"
