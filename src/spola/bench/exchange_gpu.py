"""Dispatch and combine on GPUs, beside the PyTorch operations that transformers uses, and the kernels beside a copy."""

from collections.abc import Callable, Sequence
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from spola.bench import options
from spola.bench.exchange import Shape, check_result
from spola.bench.runner import Record, time_in_turn
from spola.exchange import Exchange

_MOST_TOKENS_A_GRAPH = 256  # Graphs are for decode steps.
_COPY_BYTES = 512 << 20  # Far more than any card's cache.


def with_torch_operations(x: Tensor, ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    """The steps of transformers' `AllToAllEP` around its experts. On one rank it is spared the all-to-alls."""
    order, ranks = ids.flatten().argsort(), dist.get_world_size()
    rows = x[order // ids.shape[1]]
    if ranks > 1:
        counts = ids.new_zeros(experts).scatter_add_(0, ids.flatten(), torch.ones_like(order))
        dist.all_to_all_single(theirs := torch.empty_like(counts), counts)
        sent, received = torch.stack([counts, theirs]).view(2, ranks, -1).sum(2).tolist()
        dist.all_to_all_single(arrived := x.new_empty((sum(received), x.shape[1])), rows, received, sent)
        dist.all_to_all_single(rows, arrived, sent, received)
    by_slot = torch.empty_like(rows).index_put_((order,), rows).view(*ids.shape, -1)
    return (by_slot * weights[..., None]).sum(1)


def captured(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`call` as a CUDA graph."""
    call()  # Compiles the kernels and connects the ranks.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog thread goes on polling.
        result = call()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _measure(shape: Shape, given: options.Exchange, source: Tensor) -> Record:
    kernels = import_module("spola.kernels.rows.triton")
    x, ids, weights = shape.draw(given, source.device.type)
    exchange = Exchange(shape.experts, transport=given.transport, kernels="triton")
    results = exchange.dispatch(x, ids).rows.clone()
    places, slots, _ = kernels.sort_keys(ids, shape.experts, ids.numel())
    rows, target = kernels.spread_rows(x, places, slots, False), torch.empty_like(source)
    round_trips: dict[str, Callable[[], Tensor]] = {
        "spola": lambda: exchange.combine(results, exchange.dispatch(x, ids), weights),
        "torch": lambda: with_torch_operations(x, ids, weights, shape.experts),
        "combine": lambda: kernels.sum_slots(rows, places, weights),
    }
    if shape.tokens <= _MOST_TOKENS_A_GRAPH:
        dist.all_reduce(most := torch.tensor(len(results)), dist.ReduceOp.MAX)
        capacity = int(most)

        def fixed() -> Tensor:
            routed = exchange.dispatch(x, ids, capacity=capacity)
            return exchange.combine(routed.rows, routed, weights)

        round_trips["graph"] = captured(fixed)
    for call in round_trips.values():
        check_result(call(), x)
    exchange.check()

    others: dict[str, Callable[[], object]] = {
        "unweighted": lambda: exchange.combine(results, exchange.dispatch(x, ids)),
        "dispatch": lambda: exchange.dispatch(x, ids),
        "int8_dispatch": lambda: exchange.dispatch(x, ids, quant="int8"),
        "gather": lambda: kernels.spread_rows(x, places, slots, False),
        "copy": lambda: target.copy_(source),
    }
    seconds = time_in_turn({**round_trips, **others}, rounds=given.rounds)
    bandwidth = 2 * source.nbytes / seconds.pop("copy")
    least = (x.nbytes + rows.nbytes) / bandwidth  # Either kernel has to touch each token and each row once.
    order = ("spola", "unweighted", "graph", "dispatch", "int8_dispatch", "torch", "gather", "combine")
    return {
        **shape._asdict(),
        **{f"{name}_ms": seconds[name] * 1e3 if name in seconds else None for name in order},
        "speedup": seconds["torch"] / seconds["spola"],
        "copy_GB/s": bandwidth / 1e9,
        "gather_share": least / seconds["gather"],
        "combine_share": least / seconds["combine"],
    }


@torch.no_grad()
def measure(shapes: Sequence[Shape], given: options.Exchange) -> list[Record]:
    """One record a shape. Collective over the default group, whose ranks each have a GPU."""
    source = torch.randint(256, (_COPY_BYTES,), dtype=torch.uint8, device="cuda")
    card = {"card": torch.cuda.get_device_name(), "ranks": dist.get_world_size()}
    return [card | _measure(shape, given, source) for shape in shapes]
