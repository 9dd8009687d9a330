"""Ranks that wait for each other on different connections. The group's timeout is two minutes."""

import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spola
from spola import fleet
from spola.exchange.transports.packed import PackedTransport
from tests.ranks import Ranks


def dispatch(exchange, **options):
    return exchange.dispatch(torch.ones(3, 4), torch.zeros(3, 1, dtype=torch.int64), **options)


def timed(call):
    dist.barrier()
    start = time.monotonic()
    with pytest.raises(spola.PeerError) as caught:
        call()
    return time.monotonic() - start, str(caught.value)


def assert_named_at_once(outcomes, *calls):
    for seconds, message in outcomes:
        assert seconds < 10, "the timeout would have to end it"  # Within 2 s on an idle machine.
        assert all(call in message for call in calls), message


def skip_the_dispatch(other_group, asynchronous):
    exchange, group = spola.Exchange(4), dist.new_group() if other_group else None
    dispatch(exchange)
    if dist.get_rank() == 1 and asynchronous:
        return timed(lambda: [dist.all_reduce(torch.ones(5), group=group, async_op=True), time.sleep(0.1)][0].wait())
    if dist.get_rank() == 1:
        return timed(lambda: dist.all_reduce(torch.ones(5), group=group))
    return timed(lambda: dispatch(exchange, async_op=True).wait() if asynchronous else dispatch(exchange))


@pytest.mark.parametrize(
    ("hosts", "other_group", "asynchronous"),
    [("aa", False, False), ("aaa", True, False), ("aa", True, True), ("ab", False, False), ("aba", True, False)],
)
def test_a_dispatch_against_an_all_reduce_names_both(hosts, other_group, asynchronous):
    with Ranks(len(hosts), "spola", hosts) as ranks:
        outcomes = ranks.run(skip_the_dispatch, other_group, asynchronous)
    assert_named_at_once(outcomes, "dispatch", "all_reduce(float32[5], SUM)")


def skip_a_layer():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"ep_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    model = fleet.distributed_model(torch.nn.Sequential(torch.nn.Linear(4, 4), spola.MoE(4, 4, 2, 1)))
    return timed(lambda: model[: 1 + dist.get_rank()](torch.ones(3, 4)).sum().backward())


def test_a_rank_that_skips_a_layer_under_fleet_fails_all():
    with Ranks(2, "spola") as ranks:
        assert_named_at_once(ranks.run(skip_a_layer), "rank 0 called all_reduce", "rank 1 called dispatch")


def wait_in_a_ring():
    groups, rank = [dist.new_group([first, (first + 1) % 3]) for first in range(3)], dist.get_rank()
    return timed(lambda: dist.all_reduce(torch.ones(1 + rank), group=groups[rank]))


def test_three_ranks_that_wait_in_a_ring_are_all_named():
    with Ranks(3, "spola") as ranks:
        assert_named_at_once(
            ranks.run(wait_in_a_ring), *(f"rank {r} called all_reduce(float32[{r + 1}]" for r in range(3))
        )


@pytest.mark.long
@pytest.mark.ranks(3, "aab", backend="spola")
def test_long_waits_that_will_end_are_left_alone():
    rank, exchange, group, total = dist.get_rank(), spola.Exchange(4), dist.new_group(), torch.ones(1)
    pair = dist.new_group([1, 2])
    # Rank 0 waits for rank 1, which waits for rank 2, which is slow. Rank 0 has begun a later call ahead of them.
    early = dist.all_reduce(total, group=group, async_op=True) if rank == 0 else None
    time.sleep(1.6 * (rank == 2))
    if rank > 0:
        dist.barrier(pair)
    dispatch(exchange)
    (early or dist.all_reduce(total, group=group, async_op=True)).wait()
    # Each rank makes one of two calls on another thread, and rank 2 is late for both.
    calls = [lambda: dist.all_reduce(total, group=group), lambda: dispatch(exchange)]
    time.sleep(1.6 * (rank == 2))
    (thread := threading.Thread(target=calls[rank % 2])).start()
    calls[1 - rank % 2]()
    thread.join()
    assert total == 9


@pytest.mark.ranks(2, backend="spola")
def test_a_rank_whose_background_dispatch_is_still_packing_holds_nobody_up():
    rank, exchange, pack = dist.get_rank(), spola.Exchange(4, kernels="torch"), PackedTransport.dispatch

    def slowly(*arguments):
        time.sleep(2 * (rank == 0))
        return pack(*arguments)

    with mock.patch.object(PackedTransport, "dispatch", autospec=True, side_effect=slowly) as packing:
        pending = dispatch(exchange, async_op=True)
        if rank == 1:
            pending.wait()
        dist.all_reduce(torch.ones(3))
        pending.wait()
    packing.assert_called_once()
