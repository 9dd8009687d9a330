"""Train or fine-tune a Mixture-of-Experts model, and resume on any number of ranks.

With no arguments, a small model learns from the source of Python's standard library, in about two minutes.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spola import limits
from spola.cli.run_options import RunOptions, from_files, launch_run, settings_of
from spola.cli.table import as_bytes, print_records
from spola.parallel.recipe import Recipe
from spola.terminal import printable
from spola.train.settings import Settings

if TYPE_CHECKING:
    from spola.train.run import Outcome


@dataclass(frozen=True)
class Options(RunOptions):
    preview: int | None = None
    """Print this many samples as the model will see them, with the labelled tokens marked, and do not train."""
    dry_run: bool = False
    """Print the mesh, and what each of --ranks would hold and send, without reading weights or starting ranks."""


defaults = from_files


def run(options: Options) -> None:
    settings, recipe = settings_of(options)
    if options.preview is not None:
        _preview(settings, options.preview)
    if options.dry_run:
        _dry_run(settings, recipe)
    if options.preview is not None or options.dry_run:
        return

    from spola.train.run import train

    outcome = launch_run(train, settings, recipe)
    if outcome is not None:
        print(printable("\n".join(_report(outcome))))
        if outcome.signal:
            sys.exit(128 + outcome.signal)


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
    if outcome.model is None:
        yield f"Stopped at step {outcome.step} of {outcome.steps}{how}, with a loss of {outcome.loss:.4f}."
        command = "The same command" if outcome.signal else "The same command without --stop-after"
        yield f"{command} goes on from {outcome.checkpoint}"
    else:
        verb = "Finished" if outcome.steps_taken else "The run is already finished"
        yield f"{verb} at step {outcome.step}{how}, with a loss of {outcome.loss:.4f}."
        if outcome.eval_loss is not None:
            yield f"The held-out loss is {outcome.eval_loss:.4f}."
        if outcome.adapter is not None:
            yield f"The adapter is in {outcome.adapter}"
        yield f"The model is in {outcome.model}"


def _dry_run(settings: Settings, recipe: Recipe) -> None:
    from spola.launch import choose_devices
    from spola.train import dry_run

    size = settings.ranks or int(os.environ.get("WORLD_SIZE", 0)) or choose_devices(settings.device, None).ranks
    forecast = dry_run.forecast(settings, recipe, size)
    degrees = forecast.degrees
    print(
        f"Mesh: {degrees.ranks:,} ranks = data {degrees.data} x sharding {degrees.sharding} x tensor {degrees.tensor}"
    )
    sharded = f", sharded over {degrees.expert_sharding}" if degrees.expert_sharding > 1 else ""
    print(f"Experts: spread over {degrees.expert} ranks; replicas: {degrees.expert_replicas}{sharded}")
    print(f"Parameters: {forecast.parameters:,}, of which {forecast.trained:,} train")
    print(f"A rank's step: {forecast.micro_steps} x {forecast.micro_batch} samples of {settings.seq_len:,} tokens\n")
    memory = [
        {"ranks": _listed(ranks), "parameters": f"{load.parameters:,}", **_sizes(load.memory)}
        for ranks, load in forecast.loads
    ]
    print_records("Estimated memory of each rank", memory, as_json=False)
    sent = [{"ranks": _listed(ranks), **_sizes(load.sent)} for ranks, load in forecast.loads]
    print_records("Bytes that each rank sends in a step, under even routing", sent, as_json=False)


def _sizes(parts: dict[str, int]) -> dict[str, str]:
    return {name: as_bytes(size) for name, size in (parts | {"total": sum(parts.values())}).items()}


def _listed(ranks: Sequence[int]) -> str:
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"{ranks[0]}-{ranks[-1]}"
    return ", ".join(map(str, ranks[:3])) + (f" and {len(ranks) - 3:,} more" if len(ranks) > 3 else "")
