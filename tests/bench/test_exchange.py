from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers.distributed.expert_parallel import AllToAllEP

from spola.bench import exchange, exchange_gpu, options

SHAPE = exchange.Shape(tokens=6, hidden=40, experts=4)
GIVEN = options.Exchange(top_k=2, rounds=1)


def once_each(contenders, rounds):
    return {name: 1.0 for name, call in contenders.items() if call() is not None}


@pytest.mark.ranks(2)
def test_the_cpu_benchmark_checks_and_times_every_contender():
    with mock.patch.object(exchange, "time_in_turn", once_each):
        (record,) = exchange.measure([SHAPE], GIVEN)
    assert record.keys() >= {"spola_ms", "unweighted_ms", "dispatch_ms", "int8_dispatch_ms", "transformers_ms"}


@pytest.mark.ranks(1, 2)
def test_the_gpu_benchmark_runs_in_tritons_interpreter():
    source = torch.zeros(720, dtype=torch.uint8)
    with mock.patch.multiple(exchange_gpu, time_in_turn=once_each, captured=lambda call: call):
        record = exchange_gpu._measure(SHAPE, GIVEN, source)
    assert record["graph_ms"] == 1000
    assert record["gather_share"] == record["combine_share"] == (6 + 12) * 40 * 2 / (2 * 720)


@pytest.mark.ranks(2)
def test_the_gpu_benchmarks_peer_gives_the_bits_of_transformers():
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("ep", "tp"))
    inputs = SHAPE.draw(GIVEN, "cpu")
    expected = AllToAllEP(exchange.NoExperts(2), mesh["ep"], mesh["tp"])(*inputs)
    assert torch.equal(exchange_gpu.with_torch_operations(*inputs, SHAPE.experts), expected)
