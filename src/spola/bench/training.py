"""What the benchmarks of training share: the set-ups that compete, the limit, and the table."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from pydoc_data.topics import topics
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from spola.bench.runner import Contender, Record, Steps, take_turns, time_in_turn, time_steps
from spola.data.batch import Batch
from spola.kernels.grouped.native import Packed
from spola.kernels.native import has_instructions, unit_for
from spola.models.pretrained.files import read_tokenizer
from spola.parallel.mesh import Mesh

Type = Literal["float32", "bfloat16"]
TYPES: tuple[Type, ...] = ("float32", "bfloat16")
SPOLA = "spola"
_SIDES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}
ENGLISH = "\n".join(topics.values())
"""Python's own help. Real text loads the experts unevenly, and random ids do not."""


class SetUp(NamedTuple):
    name: str
    dtype: Type
    ranks: int
    experts: str = ""
    """transformers' `experts_implementation`."""
    is_compiled: bool = False


def english_tokens(model: str, samples: int, length: int) -> torch.Tensor:
    """[samples, length] of `ENGLISH`, by the model's tokenizer."""
    if (tokenizer := read_tokenizer(model)) is None:
        raise ValueError(f"Real text needs a tokenizer, but {model} has none.")
    ids = tokenizer(ENGLISH, add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(list(islice(cycle(ids), samples * length))).view(samples, length)


def share_of(batch: Batch, mesh: Mesh) -> Batch:
    return Batch(*(whole.tensor_split(mesh.data_size)[mesh.data_rank] for whole in vars(batch).values()))


def peer_types(device: str, asked: bool = False) -> tuple[Type, ...]:
    """Without instructions for it, bfloat16 is several times slower in transformers, and so never its best."""
    return TYPES if asked or device != "cpu" or has_instructions(torch.bfloat16) else TYPES[:1]


def square_rates(device: str) -> dict[str, float]:
    """All ranks' operations a second in each type, on the best of torch's and Spola's large square products."""
    rates: dict[str, float] = {}
    for name in TYPES:
        dtype, products = getattr(torch, name), {}
        for side in _SIDES[device]:
            left, right, out = torch.randn(3, side, side, device=device).to(dtype)
            if device != "cpu" or has_instructions(dtype):
                products[f"torch {side}"] = partial(torch.mm, left, right, out=out)
            if device == "cpu":
                products[f"spola {side}"] = partial(
                    Packed(dtype, unit_for(dtype)).products, [(left, right[None])], [side]
                )
        seconds = time_in_turn(products, rounds=3)
        rates[name] = dist.get_world_size() * max(2 * int(key.split()[1]) ** 3 / seconds[key] for key in seconds)
    return rates


def race(
    prepare: Callable[[SetUp], Callable[[], Any]],
    set_ups: Sequence[SetUp],
    backend: str,
    device: str,
    *,
    rounds: int,
    steps: int,
    compiles: bool,
) -> tuple[dict[SetUp, list[Steps]], dict[str, float]]:
    """Each set-up's turns, and the limit's rates. All have as many threads in all as the first has ranks.

    Each of the peer's set-ups gets one turn. Then those in one process and its fastest type are compiled, and the
    best of all takes the further turns with Spola.
    """
    cores = set_ups[0].ranks

    def contender(set_up: SetUp) -> Contender:
        turn = partial(time_steps, partial(prepare, set_up), 2, steps)
        own_backend = backend if set_up.name == SPOLA else backend.replace("spola", "gloo")
        return Contender(turn, set_up.ranks, own_backend, cores // set_up.ranks)

    def fastest_peer() -> SetUp:
        return min((set_up for set_up in turns if set_up.name != SPOLA), key=lambda set_up: median(turns[set_up]))

    turns = take_turns({set_up: contender(set_up) for set_up in set_ups if set_up.name != SPOLA}, 1)
    alone = [set_up for set_up in turns if (set_up.ranks, set_up.dtype) == (1, fastest_peer().dtype)]
    for compiled in (set_up._replace(is_compiled=True) for set_up in alone if compiles):
        try:
            turns |= take_turns({compiled: contender(compiled)}, 1)
        except SystemExit as failure:
            if not isinstance(failure.code, str):
                raise
            reason = next(line for line in reversed(failure.code.splitlines()) if "Error" in line or "Rank" in line)
            print(f"torch.compile with {compiled.experts} experts is left out: {reason.strip()}", file=sys.stderr)
    ours, best = [set_up for set_up in set_ups if set_up.name == SPOLA], fastest_peer()
    finals: dict[Any, Contender] = {set_up: contender(set_up) for set_up in (*ours, best)}
    finals["limit"] = Contender(partial(square_rates, device), cores, backend, 1)
    limits = (last := take_turns(finals, rounds)).pop("limit")
    last[best] += turns.pop(best)
    return last | turns, {name: max(rates[name] for rates in limits) for name in TYPES}


def median(turns: Sequence[Steps]) -> float:
    return statistics.median(seconds for turn in turns for seconds in turn.seconds)


def records_of(
    turns: Mapping[SetUp, Sequence[Steps]], rates: Mapping[str, float], tokens: int, operations: float
) -> list[Record]:
    """A record for each set-up, and one for each type's limit: the step's `operations` at its rate."""
    best = min(median(own) for set_up, own in turns.items() if set_up.name != SPOLA)

    def record(set_up: SetUp, seconds: float, peak_bytes: int | None) -> Record:
        return {
            "contender": ", ".join(filter(None, (set_up.name, set_up.experts, "compiled" * set_up.is_compiled))),
            "dtype": set_up.dtype,
            "ranks": set_up.ranks,
            "step_s": seconds,
            "tokens_per_s": tokens / seconds,
            "speedup": best / seconds,
            "share_of_limit": operations / rates[set_up.dtype] / seconds,
            "peak_GiB": peak_bytes and peak_bytes / 2**30,
        }

    limits = (SetUp(f"limit, {rates[name] / 1e9:,.0f} GFLOPS", name, next(iter(turns)).ranks) for name in TYPES)
    return [
        *(record(set_up, median(own), max(turn.peak_bytes for turn in own)) for set_up, own in turns.items()),
        *(record(limit, operations / rates[limit.dtype], None) for limit in limits),
    ]


def machine(device: str) -> str:
    return (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{torch.cpu.get_capabilities().get('cpu_name')}, {unit_for(torch.bfloat16)}"
    )
