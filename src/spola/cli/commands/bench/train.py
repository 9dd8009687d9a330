"""Time a training step of a Qwen3-MoE beside transformers' own set-ups and the bare matrix products.

It also measures what expert parallelism, sharding (FSDP) and recompute (gradient checkpointing) do to a rank's memory.
"""

from dataclasses import dataclass
from typing import Literal

from spola.cli.commands.bench import refuse_torchrun
from spola.cli.table import print_records


@dataclass(frozen=True)
class Options:
    ranks: int | None = None
    """Local ranks, with one thread each; by default one for each GPU, or two. The one-process contender gets as many
    threads."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train; auto takes GPUs if there are any."""
    rounds: int = 3
    """Turns for each contender."""
    steps: int = 4
    """Timed steps in a turn."""
    json: bool = False
    """Print JSON in place of a table."""


def run(options: Options) -> None:
    refuse_torchrun()

    from spola.bench.train import Workload, measure
    from spola.bench.train_memory import measure_memory
    from spola.launch import choose_devices

    devices = choose_devices(options.device, options.ranks)
    load = Workload(device=devices.type)
    records = measure(load, ranks=devices.ranks, rounds=options.rounds, steps=options.steps)
    title = (
        f"Qwen3-MoE, hidden {load.hidden}, {load.layers} layers, {load.experts} experts of {load.expert_hidden}, "
        f"top-{load.top_k}; {load.global_batch} x {load.seq_len} tokens a step, float32"
    )
    layouts = measure_memory(load, devices, steps=options.steps)
    print_records(title, records + layouts * options.json, as_json=options.json)
    if not options.json:
        print_records("Spola's layouts, on the first rank", layouts, as_json=False)
