"""Show that a layout takes the same step as one process, on your own model and data.

It takes the flags of `spola train`, runs the first step both ways without dropout, and lists the difference in loss,
norm and each parameter's gradient. Past the tolerance it exits with status 1. It writes nothing under --out.
"""

import math
import sys
from dataclasses import dataclass

from spola.cli.run_options import RunOptions, from_files, settings_of
from spola.cli.table import print_records
from spola.train.call import launch_run


@dataclass(frozen=True)
class Options(RunOptions):
    tolerance: float | None = None
    """The largest relative difference; by default 1e-3 in float32, 2e-2 in float16 and 5e-2 in bfloat16, and more for
    gradients if rounding has sent some tokens to other experts."""
    json: bool = False
    """Print JSON in place of a table."""


defaults = from_files


def run(options: Options) -> None:
    if options.tolerance is not None and not 0 <= options.tolerance < math.inf:
        sys.exit(f"--tolerance is {options.tolerance}, but it must be a number of at least 0.")
    settings, recipe = settings_of(options)

    from spola.train.check import check

    comparison = launch_run(check, settings, recipe, options.tolerance)
    if comparison is None:
        return
    records = [vars(one) | {"verdict": "same" if one.passes else "DIFFERS"} for one in comparison.differences]
    title = f"One step on {comparison.degrees}, in {settings.dtype}. A parameter stands for its gradient."
    print_records(title, records, as_json=options.json)
    if comparison.moved_slots:
        print(f"{comparison.moved_slots} slots went to other experts than in one process.", file=sys.stderr)
    if failed := [difference for difference in comparison.differences if not difference.passes]:
        worst = max(failed, key=lambda difference: difference.relative_difference)
        sys.exit(
            f"The layout changes the step: {len(failed)} of {len(records)} figures are past the tolerance. The worst "
            f"is {worst.name}, off by {worst.relative_difference:.2g} where {worst.tolerance:.2g} is allowed."
        )
    if not options.json:
        largest = max(difference.relative_difference for difference in comparison.differences)
        print(f"The layout takes the step of one process: the largest relative difference is {largest:.2g}.")
