"""Several threads on the exchanges of one group."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import spola
from tests.backend.data import values
from tests.ranks import Ranks


def round_trips(exchange, seed):
    """How many were right. The others were refused, since the ranks' threads came in different orders."""
    right = 0
    for turn in range(60):
        tokens = 1 + (seed + turn) % 50
        x, ids = values(seed, turn, shape=(tokens, 16)), values(turn, shape=(tokens, 2), dtype=torch.int64) % 4
        try:
            routed = exchange.dispatch(x, ids)
            assert torch.equal(exchange.combine(routed.rows, routed), 2 * x)
            right += 1
        except ValueError as error:
            assert "but rank" in str(error)  # noqa: PT017
    return right


@pytest.mark.ranks(1, backend="spola")
def test_threads_take_turns():
    exchanges = [spola.Exchange(4), spola.Exchange(4)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(round_trips, exchanges * 2, range(4))) == [60] * 4


def race():
    exchanges = [spola.Exchange(4), spola.Exchange(4)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(round_trips, exchanges, (dist.get_rank(), 7)))
    return round_trips(exchanges[0], 0)


def test_threads_that_come_in_another_order_on_each_rank_are_refused_and_never_mixed_up():
    with Ranks(2, "spola", timeout=20) as ranks:
        assert ranks.run(race) == [60, 60]


def dispatch_alone():
    exchange = spola.Exchange(2)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
    if dist.get_rank() == 0:
        exchange.dispatch(torch.ones(1, 4), torch.tensor([[1]]))


def test_an_exchange_follows_its_groups_timeout():
    with Ranks(2, "spola") as ranks:
        assert "timed out after 0.3 s" in ranks.attempt(dispatch_alone)[0].message
