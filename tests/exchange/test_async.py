import gc
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import spola
from tests.exchange.devices import needs_handshakes
from tests.exchange.oracle import WAYS, Batch, apply_experts, batches, layer, make, same_bits

each_way = pytest.mark.parametrize("way", WAYS, ids="-".join)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@needs_handshakes
@pytest.mark.ranks(2)
@pytest.mark.ranks(2, backend="spola")
@each_way
def test_an_async_call_returns_before_its_peers_come_and_finishes_unattended(way, tmp_path):
    ours, exchange = batches([9], 16, 2, 4)[dist.get_rank()], make(4, way)

    def start(name, call):
        if dist.get_rank() == 1:
            wait_for((tmp_path / name).exists)
        pending = call()
        if dist.get_rank() == 0:
            assert not pending.is_completed()
            (tmp_path / name).touch()
        wait_for(pending.is_completed)
        assert pending.wait() is pending.wait()
        return pending.wait()

    routed = start("dispatch", lambda: exchange.dispatch(ours.x, ours.ids, async_op=True))
    results = apply_experts(exchange, routed)
    assert same_bits(
        start("combine", lambda: exchange.combine(results, routed, ours.weights, async_op=True)), layer(ours)
    )


@pytest.mark.ranks(3)
@pytest.mark.ranks(2, backend="spola")
@each_way
def test_many_in_flight_of_any_size_mix_with_blocking_calls_and_the_groups_own(way):
    exchange, rank = make(6, way), dist.get_rank()
    inputs = [batches([tokens], 32, 2, 6, seed=seed)[rank] for seed, tokens in enumerate((4, 8192, 4, 300))]
    leaves = [batch.x.clone().requires_grad_() for batch in inputs]
    pending = [exchange.dispatch(x, batch.ids, async_op=True) for x, batch in zip(leaves, inputs, strict=True)]
    for turn in range(5):
        time.sleep(0.001 * rank)
        dist.all_reduce(total := torch.tensor([turn]))
        assert total == turn * dist.get_world_size()
    results = {}
    for i in (2, 0, 3, 1):
        with torch.no_grad():
            routed = pending[i].wait()
        results[i] = exchange.combine(apply_experts(exchange, routed), routed, inputs[i].weights, async_op=i != 3)
    ys = [results[i] if i == 3 else results[i].wait() for i in range(4)]
    late = exchange.dispatch(inputs[1].x, inputs[1].ids, quant="int8", async_op=True)  # Backward must wait its turn.
    sum(y.sum() for y in ys).backward()
    assert late.wait().rows.dtype == torch.int8
    for batch, x, y in zip(inputs, leaves, ys, strict=True):
        expected = layer(Batch(batch.x.requires_grad_(), batch.ids, batch.weights))
        assert same_bits(y, expected)
        assert_close(x.grad, *torch.autograd.grad(expected.sum(), batch.x))


@pytest.mark.ranks(2)
@each_way
def test_errors_come_from_wait_on_every_rank(way):
    ours, exchange, odd = batches([5], 8, 2, 4)[dist.get_rank()], make(4, way), dist.get_rank() == 1
    with pytest.raises(ValueError, match="holds 9 on rank 1"):
        exchange.dispatch(ours.x, torch.full_like(ours.ids, 9) if odd else ours.ids, async_op=True).wait()
    with pytest.raises(ValueError, match="rank 1, expert_ids is a NoneType"):
        exchange.dispatch(ours.x, None if odd else ours.ids, async_op=True).wait()
    with pytest.raises(spola.PeerError, match=r"rank 1 called dispatch.*async_op=True"):
        exchange.dispatch(ours.x, ours.ids, async_op=odd).wait()
    with torch.inference_mode():
        routed = exchange.dispatch(ours.x, ours.ids, async_op=True).wait()
        y = exchange.combine(apply_experts(exchange, routed), routed, ours.weights, async_op=True).wait()
    assert same_bits(y, layer(ours))


def test_finished_calls_are_not_kept_alive():
    exchange, ids = spola.Exchange(2), torch.zeros(3, 1, dtype=torch.int64)
    rows = [weakref.ref(exchange.dispatch(torch.ones(3, 4), ids, async_op=True).wait().rows) for _ in range(3)]
    exchange.stats()
    gc.collect()
    assert [row() for row in rows] == [None] * 3


LEAVING = """
import os, sys, time, torch, torch.distributed as dist, spola
rank = 0 if os.fork() else 1
dist.init_process_group("spola", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
exchange = spola.Exchange(2)
if rank == 0:
    exchange.dispatch(torch.ones(1, 2), torch.zeros(1, 1, dtype=torch.int64), async_op=True)
    time.sleep(0.1)
    sys.exit(3)
dist.barrier()
"""


@pytest.mark.long
def test_a_process_can_exit_while_a_call_is_under_way(tmp_path):
    ended = subprocess.run([sys.executable, "-c", LEAVING, tmp_path / "store"], capture_output=True, text=True)
    assert ended.returncode == 3
    assert "Rank 0 has left" in ended.stderr
