"""Time prefill and decoding beside transformers' own set-ups and the bandwidth of memory."""

from dataclasses import dataclass
from typing import Literal

from spola.cli.commands.bench import refuse_torchrun
from spola.cli.table import print_records


@dataclass(frozen=True)
class Options:
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct"
    """A Hub id or a folder. The default is a download of 2.7 GB."""
    prompt_tokens: int = 256
    """Tokens in the prefill."""
    new_tokens: int = 32
    """Timed decode steps."""
    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"
    """The type of the weights."""
    ranks: int | None = None
    """By default one for each GPU, or else two. Each contender also runs as one process."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes GPUs if there are any."""
    rounds: int = 3
    """Turns for each contender."""
    json: bool = False
    """Print JSON in place of a table."""


def run(options: Options) -> None:
    refuse_torchrun()

    from spola.bench.generate import Workload, measure
    from spola.generate.source import find_source
    from spola.launch import choose_devices

    devices = choose_devices(options.device, options.ranks)
    sizes = options.prompt_tokens, options.new_tokens
    workload = Workload(find_source(options.model), *sizes, options.dtype, devices.type)
    records = measure(workload, devices, rounds=options.rounds)
    title = (
        f"{options.model}, {options.dtype}, on {devices.type}: {options.prompt_tokens} tokens in, {options.new_tokens} "
        "out. Speed-ups are over transformers' better set-up."
    )
    print_records(title, records, as_json=options.json)
