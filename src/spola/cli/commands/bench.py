"""Time Spola beside its peers and the limit of the machine."""

import math
from importlib import import_module

from spola.arguments import flag
from spola.bench.options import Options
from spola.cli.table import print_records
from spola.group.launchers import launched_place, torchrun_place

CHOICES = {options.__name__.lower(): options for options in Options.__subclasses__()}


def run(options: Options) -> None:
    for name, value in vars(options).items():
        for number in value if isinstance(value, tuple) else [value]:
            if type(number) in (int, float) and not 0 < number < math.inf:
                raise ValueError(f"{flag(name)} is {number}, but it must be above 0.")
    if launched_place() != torchrun_place():
        raise ValueError("A benchmark starts its own ranks, or takes torchrun's. Run it as a single task.")
    for title, records in import_module(f"spola.bench.{type(options).__name__.lower()}").run(options):
        if records is not None:
            print_records(title, records, as_json=options.json)
