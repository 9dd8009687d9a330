"""The exchange and a training step over a link of a given rate, beside transformers on Gloo."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

from spola.backend.collectives.cluster import ClusterEngine
from spola.bench import options
from spola.bench.exchange import NoExperts, Shape, check_result
from spola.bench.network import become_hosts, bytes_sent
from spola.bench.runner import Contender, Record, Results, Steps, take_turns, time_in_turn, time_steps
from spola.bench.train import Workload, check_losses, save_model, spola_step, transformers_step
from spola.bench.training import SetUp, machine, peer_types
from spola.exchange import Exchange
from spola.exchange.transports.relay import Relay
from spola.group.team import team_of
from spola.parallel.pipeline.messages import Neighbour
from spola.train.dry_run import forecast
from spola.train.layouts import Cluster, step_seconds, usual_operations
from spola.train.recipe import recipe_of
from spola.train.settings import Settings

_ON_ONE_HOST: dict[str, dict[str, Any]] = {"one host, experts": {}, "one host, data": {"expert_parallel": 1}}
_LAYOUTS: dict[str, dict[str, Any]] = {
    "spola, pipeline": {"pipeline": 2, "micro_batch": 1},
    "spola, experts": {},
    "spola, data": {"expert_parallel": 1},
    "spola, experts + sharding": {"sharding": 2},
}


class Traffic(NamedTuple):
    nbytes: int
    rounds: int


@contextlib.contextmanager
def _counting_rounds() -> Iterator[Callable[[], int]]:
    """Spola's waits for another host, and Gloo's collectives, of which each has at least one."""
    with contextlib.ExitStack() as stack:
        waits = [
            stack.enter_context(mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)))
            for owner, name in ((Relay, "round"), (ClusterEngine, "finish"), (Neighbour, "receive"))
        ]
        if dist.get_backend() != "gloo":
            yield lambda: sum(wait.call_count for wait in waits)
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start.
        profiler: Any = torch.profiler
        profile = stack.enter_context(profiler.profile(activities=[profiler.ProfilerActivity.CPU]))
        yield lambda: waits[0].call_count + sum(event.name.startswith("gloo:") for event in profile.events())


def _traffic(call: Callable[[], object]) -> Traffic:
    """Of one call. Collective."""
    dist.barrier()
    with _counting_rounds() as rounds:
        before = bytes_sent()
        call()
    dist.barrier()
    return Traffic(max(team_of().gather(bytes_sent() - before)), rounds())


def _exchange(shape: Shape, given: options.Hosts) -> list[Record]:
    from transformers.distributed.expert_parallel import AllToAllEP

    x, ids, weights = shape.draw(options.Exchange(), "cpu")
    exchange, mesh = Exchange(shape.experts), init_device_mesh("cpu", (2, 1), mesh_dim_names=("ep", "tp"))
    peer = AllToAllEP(NoExperts(shape.experts // 2), mesh["ep"], mesh["tp"])
    contenders: dict[str, Callable[[], torch.Tensor]] = {
        "spola": lambda: exchange.combine((routed := exchange.dispatch(x, ids)).rows, routed, weights),
        "transformers": lambda: peer(x, ids, weights),
    }
    for call in contenders.values():
        check_result(call(), x)
    # Each token goes once, and each slot's row comes back, since a sum of some of them would change the bits.
    is_far = ids // (shape.experts // 2) != dist.get_rank()
    tokens, slots = zip(*team_of().gather([int(is_far.any(1).sum()), int(is_far.sum())]), strict=True)
    needed = max(map(sum, zip(tokens, reversed(slots), strict=True))) * x[0].nbytes / (given.link * 1e9 / 8)
    seconds = time_in_turn(contenders, rounds=2 * given.rounds + 1, turn=0.3)
    return [
        {
            "tokens": shape.tokens,
            "contender": name,
            "time_ms": seconds[name] * 1e3,
            "needed_ms": needed * 1e3,
            "over_needed": seconds[name] / needed,
            "speedup": seconds["transformers"] / seconds[name],
            "link_MB": (traffic := _traffic(call)).nbytes / 1e6,
            "rounds": traffic.rounds,
        }
        for name, call in contenders.items()
    ]


@torch.no_grad()
def measure_exchange(given: options.Hosts) -> list[Record]:
    become_hosts(given.link, "gloo")
    return [record for tokens in given.tokens for record in _exchange(Shape(tokens, 1024, 32), given)]


def _turn(prepare: Callable[[], Callable[[], float]], link: float | None, steps: int) -> tuple[Steps, Traffic]:
    if link is not None:
        become_hosts(link, dist.get_backend())
    traffic = _traffic(step := prepare())
    return time_steps(lambda: step, 0, steps), traffic


def measure_training(work: Workload, given: options.Hosts) -> list[Record]:
    if work.global_batch % 2:
        raise ValueError(f"--global-batch is {work.global_batch}, but transformers needs two equal shares.")
    transformers.logging.disable_progress_bar()
    dtype = peer_types("cpu")[-1]
    common = Settings(device="cpu", dtype=dtype, global_batch=work.global_batch, seq_len=work.seq_len)
    layouts = {name: dataclasses.replace(common, **flags) for name, flags in (_ON_ONE_HOST | _LAYOUTS).items()}
    with tempfile.TemporaryDirectory() as folder:
        save_model(work, folder)
        prepared = {name: partial(spola_step, work, settings) for name, settings in layouts.items()}
        for experts in ("grouped_mm", "eager"):
            prepared[f"transformers, {experts}"] = partial(
                transformers_step, work, folder, SetUp("", dtype, 2, experts)
            )
        contenders = {
            name: Contender(
                partial(_turn, prepare, None if name in _ON_ONE_HOST else given.link, given.steps),
                2,
                "spola" if name in layouts else "gloo",
                1,
            )
            for name, prepare in prepared.items()
        }
        turns = take_turns(contenders, given.rounds)
        estimates = {name: _estimate(dataclasses.replace(layouts[name], model=folder), given) for name in _LAYOUTS}
    seconds = {
        name: statistics.median(time for steps, _ in own for time in steps.seconds) for name, own in turns.items()
    }
    for name, own in turns.items():
        check_losses(turns["one host, experts"][0][0].results, own[0][0].results, name, dtype)
    peer = min(time for name, time in seconds.items() if name.startswith("transformers"))
    return [
        {
            "contender": name,
            "step_s": time,
            "estimate_s": estimates.get(name),
            "share_of_one_host": min(map(seconds.__getitem__, _ON_ONE_HOST)) / time,
            "speedup": peer / time,
            "link_MB": (traffic := turns[name][0][1]).nbytes / 1e6,
            "link_s": traffic.nbytes / (given.link * 1e9 / 8),
            "rounds": traffic.rounds,
        }
        for name, time in seconds.items()
    ]


def _estimate(settings: Settings, given: options.Hosts) -> float:
    """What `spola train --dry-run` says."""
    cluster = Cluster(2, 1, 0, given.link * 1e9 / 8, usual_operations(settings, False, 2), False)
    return sum(step_seconds(forecast(settings, recipe_of(settings), 2, 1), cluster))


def run(given: options.Hosts) -> Results:
    where = f"two hosts at {given.link:g} Gbit/s; {machine('cpu')}"
    contender = Contender(partial(measure_exchange, given), 2, "gloo", 1)
    exchanges = take_turns({"exchange": contender}, 1)["exchange"][0]
    if not given.json:
        yield f"Dispatch + combine on {where}", exchanges
    steps = measure_training(Workload(global_batch=given.global_batch), given)
    title = f"A step of {given.global_batch} x {Workload.seq_len} tokens in {peer_types('cpu')[-1]} on {where}"
    yield title, exchanges + steps if given.json else steps
