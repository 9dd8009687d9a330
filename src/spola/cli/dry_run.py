"""Prints what `spola train --dry-run` finds."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from spola.cli.table import as_bytes, print_records
from spola.launch import choose_devices
from spola.launch.cores import host_memory
from spola.parallel.recipe import Recipe
from spola.train.dry_run import Forecast, Outline, forecast
from spola.train.layouts import USUAL_LINK, Cluster, rank_layouts, usual_operations
from spola.train.settings import Settings

if TYPE_CHECKING:
    from spola.cli.commands.train import Options

_SHOWN = 10


def dry_run(options: "Options", settings: Settings, recipe: Recipe) -> None:
    ranks = settings.ranks or int(os.environ.get("WORLD_SIZE", 0))
    if options.hosts is None:
        return _print_forecast(
            settings, forecast(settings, recipe, ranks or choose_devices(settings.device, None).ranks)
        )
    if not ranks or ranks % options.hosts:
        raise ValueError(
            f"--hosts {options.hosts} needs --ranks, which counts those of all hosts and is a multiple of it."
        )
    on_gpus = settings.device == "cuda" or choose_devices(settings.device, None).type == "cuda"
    if on_gpus and options.host_memory is None:
        raise ValueError("With GPUs, --hosts needs --host-memory: the GiB of one host's GPUs together.")
    per_host, outline = ranks // options.hosts, Outline.of(settings)
    cluster = Cluster(
        options.hosts,
        per_host,
        options.host_memory * 2**30 if options.host_memory else host_memory(),
        options.link * 1e9 / 8 if options.link else USUAL_LINK,
        options.tflops * 1e12 if options.tflops else usual_operations(settings, on_gpus, per_host),
        on_gpus,
    )
    _print_forecast(settings, forecast(settings, recipe, ranks, per_host, outline))
    if not (candidates := rank_layouts(settings, recipe, cluster, outline)):
        raise ValueError(
            f"No layout fits {as_bytes(round(cluster.memory))} a host. Take more hosts, a shorter --seq-len or "
            "--lora, or leave out flags that fix the layout."
        )
    records = [
        {
            "add these flags": one.flags or "none",
            "step_s": one.seconds,
            "computing_s": one.computing,
            "network_s": one.network,
            "memory of a host": as_bytes(one.forecast.peak * per_host),
        }
        for one in candidates[:_SHOWN]
    ]
    title = (
        f"Estimated fastest layouts for {cluster.hosts:,} hosts of {as_bytes(round(cluster.memory))}, at "
        f"{cluster.link * 8 / 1e9:g} Gbit/s and {cluster.operations / 1e12:.3g} TFLOPS a rank"
    )
    print_records(title, records, as_json=False)


def _print_forecast(settings: Settings, foreseen: Forecast) -> None:
    degrees = foreseen.degrees
    stages = f"pipeline {degrees.pipeline} x " * (degrees.pipeline > 1)
    sizes = f"data {degrees.data} x sharding {degrees.sharding} x tensor {degrees.tensor}"
    print(f"Mesh: {degrees.world:,} ranks = {stages}{sizes}")
    if foreseen.stages:
        print(f"Blocks of each stage: {', '.join(str(len(span)) for span in foreseen.stages)}")
    sharded = f", sharded over {degrees.expert_sharding}" if degrees.expert_sharding > 1 else ""
    print(f"Experts: spread over {degrees.expert} ranks; replicas: {degrees.expert_replicas}{sharded}")
    print(f"Parameters: {foreseen.parameters:,}, of which {foreseen.trained:,} train")
    print(f"A rank's step: {foreseen.micro_steps} x {foreseen.micro_batch} samples of {settings.seq_len:,} tokens\n")
    memory = [
        {"ranks": _listed(ranks), "parameters": f"{load.parameters:,}", **_sizes(load.memory)}
        for ranks, load in foreseen.loads
    ]
    print_records("Estimated memory of each rank", memory, as_json=False)
    sent = [{"ranks": _listed(ranks), **_sizes(load.sent)} for ranks, load in foreseen.loads]
    print_records("Bytes that each rank sends in a step, under even routing", sent, as_json=False)


def _sizes(parts: dict[str, int]) -> dict[str, str]:
    return {name: as_bytes(size) for name, size in (parts | {"total": sum(parts.values())}).items()}


def _listed(ranks: Sequence[int]) -> str:
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"{ranks[0]}-{ranks[-1]}"
    return ", ".join(map(str, ranks[:3])) + (f" and {len(ranks) - 3:,} more" if len(ranks) > 3 else "")
