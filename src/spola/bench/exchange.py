"""Dispatch and combine, beside transformers' all-to-all exchange on Gloo and one copy of the routed rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from spola.bench import options
from spola.bench.runner import Record, Results, extra_mib, time_in_turn
from spola.exchange import Exchange
from spola.launch import choose_devices, launch

_SHAPES = ((1, 1024, 32), (128, 7168, 256), (2048, 1024, 32), (4096, 7168, 256))


class Shape(NamedTuple):
    tokens: int
    hidden: int
    experts: int

    def draw(self, given: options.Exchange, device: str) -> tuple[Tensor, Tensor, Tensor]:
        """This rank's tokens, their experts, and weights that sum to one."""
        if self.experts % dist.get_world_size():
            raise ValueError(
                f"transformers, the peer, needs the {dist.get_world_size()} ranks to divide the {self.experts} "
                "experts; choose other --ranks or --experts."
            )
        torch.manual_seed(dist.get_rank())
        x = torch.randn(self.tokens, self.hidden, dtype=getattr(torch, given.dtype), device=device)
        scores, ids = torch.randn(self.tokens, self.experts, device=device).topk(given.top_k)
        return x, ids, scores.softmax(1).to(x.dtype)


def check_result(y: Tensor, expected: Tensor) -> None:
    tolerance = 4 * max(torch.finfo(y.dtype).eps, torch.finfo(torch.float32).eps)
    torch.testing.assert_close(y, expected, rtol=tolerance, atol=1e-4)


class NoExperts(torch.nn.Module):
    """Leaves rows as they are, so that only the peer's exchange is timed."""

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts

    def forward(self, rows: Tensor, _ids: Tensor, _weights: Tensor) -> Tensor:
        return rows


def _measure(shape: Shape, given: options.Exchange, mesh: DeviceMesh) -> Record:
    from transformers.distributed.expert_parallel import AllToAllEP

    x, ids, weights = shape.draw(given, "cpu")
    exchange = Exchange(shape.experts, transport=given.transport)
    # What experts would give: an ordinary tensor, not the one that dispatch has just written.
    results = exchange.dispatch(x, ids).rows.clone()
    peer = AllToAllEP(NoExperts(shape.experts // mesh["ep"].size()), mesh["ep"], mesh["tp"])
    source = x.repeat(given.top_k, 1)
    target = torch.empty_like(source)
    contenders: dict[str, Callable[[], Tensor]] = {
        "spola": lambda: exchange.combine(results, exchange.dispatch(x, ids), weights),
        "unweighted": lambda: exchange.combine(results, exchange.dispatch(x, ids)),
        "dispatch": lambda: exchange.dispatch(x, ids).rows,
        "int8_dispatch": lambda: exchange.dispatch(x, ids, quant="int8").rows,
        "transformers": lambda: peer(x, ids, weights),
        "copy": lambda: target.copy_(source),
    }
    # The weights of a token sum to one, and the experts change nothing.
    for name, factor in {"spola": 1, "unweighted": given.top_k, "transformers": 1}.items():
        check_result(contenders[name](), x * factor)
    rounded = exchange.dispatch(x, ids, quant="int8")
    torch.testing.assert_close(rounded.dequantize()[-64:], results[-64:], rtol=0, atol=0.06)
    del rounded

    extra = extra_mib(contenders["spola"], results.nbytes + x.nbytes)
    seconds = time_in_turn(contenders, rounds=given.rounds)
    return {
        **shape._asdict(),
        "transport": exchange.transport,
        **{f"{name}_ms": time * 1e3 for name, time in seconds.items()},
        "speedup": seconds["transformers"] / seconds["spola"],
        "copies": seconds["spola"] / seconds["copy"],
        "extra_MiB": extra,
    }


@torch.no_grad()
def measure(shapes: Sequence[Shape], given: options.Exchange) -> list[Record]:
    """One record a shape. Collective over the default group, which is Gloo's."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("ep", "tp"))
    return [_measure(shape, given, mesh) for shape in shapes]


def run(given: options.Exchange) -> Results:
    from spola.bench import exchange_gpu

    sizes = _SHAPES if given.tokens is None else [(given.tokens, given.hidden, given.experts)]
    shapes = [Shape(*size) for size in sizes]
    if any(given.top_k > shape.experts for shape in shapes):
        raise ValueError(f"--top-k is {given.top_k}, but it must be at most the number of experts.")
    devices = choose_devices(given.device, given.ranks)
    timer, backend = (exchange_gpu.measure, devices.backend) if devices.type == "cuda" else (measure, "gloo")
    records = launch(timer, shapes, given, ranks=devices.ranks, backend=backend, threads=1)
    yield f"Dispatch + combine, {given.dtype}, top-{given.top_k}", records
