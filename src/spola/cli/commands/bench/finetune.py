"""Time a LoRA step on CPUs, beside transformers with PEFT in one process on the same cores.

Adapters are on attention and on the experts. `speedup` is over PEFT's best. `peak` sums the ranks' peak resident
memory, so pages that they share, such as the model's mapped file, count once for each. The default model needs 16 GB.
"""

import sys
from dataclasses import dataclass

from spola.cli.commands.bench import refuse_torchrun
from spola.cli.table import print_records


@dataclass(frozen=True)
class Options:
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct"
    """A Hub id or a folder."""
    ranks: int = 2
    """Local ranks, with one thread each. PEFT gets as many threads."""
    lora: int = 8
    """The adapters' rank."""
    global_batch: int = 4
    """Samples in a step."""
    seq_len: int = 128
    """Tokens in a sample."""
    steps: int = 3
    """Timed steps, after one that is not; the median counts."""
    peer_bfloat16: bool = False
    """Also time PEFT in bfloat16, which is slow on a CPU without bfloat16 arithmetic."""
    json: bool = False
    """Print JSON in place of a table."""


def run(options: Options) -> None:
    refuse_torchrun()
    if min(options.ranks, options.lora, options.global_batch, options.steps, options.seq_len - 3) < 1:
        sys.exit("--ranks, --lora, --global-batch and --steps must be at least 1, and --seq-len at least 4.")

    from spola.bench.finetune import Workload, measure

    load = Workload(options.model, options.lora, options.global_batch, options.seq_len)
    records = measure(load, ranks=options.ranks, steps=options.steps, slow_peer=options.peer_bfloat16)
    title = f"{load.model}, LoRA of rank {load.lora}; {load.global_batch} x {load.seq_len} tokens a step"
    print_records(title, records, as_json=options.json)
