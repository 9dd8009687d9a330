"""Commands: parse, call, print.

Each module under `commands` is a command. It has a docstring, whose first line is its entry in the help, a dataclass
`Options` and a function `run(options)`, in which it imports heavy libraries. `CHOICES` has its subcommands' options.
If it has a function `defaults(options)`, the flags are laid over the options that this gives.

A ValueError or an OSError from a command is bad input, and becomes one message.
"""

import os
import sys

from spola.arguments import as_flags
from spola.interrupts import interruptible
from spola.terminal import printable, show_cursor


def main(argv: list[str] | None = None) -> None:
    # Libraries ask for GPUs as they load. Asked the usual way, CUDA starts, and then fails in ranks that are forked.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    try:
        with interruptible(), as_flags():
            from spola.cli.parsing import parse

            command, options = parse(sys.argv[1:] if argv is None else argv)
            command.run(options)
    except SystemExit as leaving:
        if leaving.code:
            show_cursor()
        if isinstance(leaving.code, str):
            sys.exit(printable(leaving.code))
        raise
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("SPOLA_TRACEBACK"):
            raise
        sys.exit(printable(f"The command ran out of memory. {error}" if isinstance(error, MemoryError) else str(error)))
