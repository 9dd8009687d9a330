"""Time the preparation of a file of chats, beside TRL's SFTTrainer and the tokenizer alone.

Spola renders, checks, labels, packs and writes its cache. SFTTrainer loads and tokenises, with no labels or packing.
`speedup` is over its better set-up, and `extra` is the peak memory that the preparation adds. It needs the bench extra.
"""

import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from spola.cli.commands.bench import refuse_torchrun
from spola.cli.table import print_records


@dataclass(frozen=True)
class Options:
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct"
    """A Hub id or a folder. Only its tokenizer and chat template are read."""
    chats: int = 4_000
    """Conversations in the file, of about 2,400 characters each."""
    rounds: int = 3
    """Turns for each contender; the median counts. Ten times the chats are prepared once."""
    json: bool = False
    """Print JSON in place of a table."""


def run(options: Options) -> None:
    refuse_torchrun()
    if min(options.chats, options.rounds) < 1:
        sys.exit("--chats and --rounds must be at least 1.")
    if find_spec("trl") is None:
        sys.exit("This benchmark needs TRL: pip install trl")

    from spola.bench.chats import measure

    with tempfile.TemporaryDirectory(prefix="spola-bench-") as folder:
        records = measure(options.model, options.chats, options.rounds, Path(folder))
    print_records(f"{options.chats:,} chats for {options.model}", records, as_json=options.json)
