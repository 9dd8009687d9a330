"""What the exchange costs between hosts. conftest.py runs the other tests there too."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spola
from spola.group.links import Links
from tests.ranks import Ranks


def frames(call):
    """The bytes of each frame that this rank sends to another host."""
    with mock.patch.object(Links, "send", autospec=True, side_effect=Links.send) as send:
        call()
    return [sum(nbytes for _, nbytes in one.args[3:]) for one in send.call_args_list]


@pytest.mark.ranks("ab", "aab", backend="spola")
def test_a_layer_makes_three_rounds_each_way_and_a_bare_round_trip_two():
    exchange, x = spola.Exchange(6), torch.randn(5, 8, requires_grad=True)
    ids, weights, results = torch.randint(6, (5, 2)), torch.rand(5, 2, requires_grad=True), []

    def layer():
        routed = exchange.dispatch(x, ids, weights)
        results.append(exchange.combine(routed.rows * routed.weights[:, None], routed))

    assert len(frames(layer)) == len(frames(lambda: results[0].sum().backward())) == 3
    assert len(frames(lambda: exchange.combine((routed := exchange.dispatch(x, ids)).rows, routed, weights))) == 2


@pytest.mark.ranks("aab", "aabb", "abcab", backend="spola")
@pytest.mark.parametrize(("options", "token_bytes"), [({}, 16384), ({"quant": "int8"}, 4096)])
def test_a_token_crosses_to_a_host_once_whatever_it_has_of_ranks_and_experts(options, token_bytes):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    exchange = spola.Exchange(2 * ranks)
    everyone = torch.randn(ranks, 50, 4096, generator=torch.Generator().manual_seed(0))
    results, ids = [], torch.arange(2 * ranks).repeat(50, 1)
    sent = frames(lambda: results.append(exchange.dispatch(everyone[rank], ids, **options)))
    torch.testing.assert_close(results[0].dequantize()[: 50 * ranks], everyone.flatten(0, 1), atol=0.05, rtol=0)
    other_hosts = 2 if ranks == 5 else 1
    assert sum(sent) == pytest.approx(other_hosts * 50 * token_bytes, rel=0.15)


@pytest.mark.ranks("ab", "aab", "abab", backend="spola")
def test_rows_that_travel_in_many_pieces_land_in_their_places():
    ranks, rank, tokens = dist.get_world_size(), dist.get_rank(), 700
    random, exchange, results = torch.Generator().manual_seed(rank), spola.Exchange(2 * ranks), []
    x = torch.randint(-999, 999, (tokens + rank, 1001), generator=random).float().requires_grad_()
    ids = torch.randint(-1, 2 * ranks, (len(x), 4), generator=random)

    def layer():
        routed = exchange.dispatch(x, ids)
        experts = torch.arange(2 * rank, 2 * rank + 2).repeat_interleave(routed.counts)
        results.append(exchange.combine(routed.rows * (experts[:, None] + 1), routed))

    assert len(frames(layer)) > 3
    results[0].backward(x.detach() + 1)
    factors = (ids + 1).sum(1, keepdim=True)
    assert torch.equal(results[0], x * factors)
    assert torch.equal(x.grad, (x + 1) * factors)


def skip_a_layer():
    exchange = spola.Exchange(4)
    if dist.get_rank():
        dist.all_reduce(torch.ones(1))
    else:
        exchange.dispatch(torch.ones(1, 2), torch.zeros(1, 1, dtype=torch.int64))


def test_a_rank_that_skips_a_layer_is_told_so():
    with Ranks(2, "spola", hosts="ab") as ranks:
        for failure in ranks.attempt(skip_a_layer):
            assert failure.kind is spola.PeerError
            assert "rank 0 called dispatch" in failure.message
            assert "rank 1 called all_reduce" in failure.message
