import os
import re
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import spola
from tests.exchange.devices import needs_handshakes
from tests.exchange.oracle import WAYS, apply_experts, batches, layer, make, same_bits
from tests.ranks import Failure, Ranks

each_way = pytest.mark.parametrize("way", WAYS, ids="-".join)


def check_still_works(exchange):
    ours = batches([5], 8, 2, exchange.num_experts)[dist.get_rank()]
    routed = exchange.dispatch(ours.x, ours.ids)
    assert same_bits(exchange.combine(apply_experts(exchange, routed), routed, ours.weights), layer(ours))


@pytest.mark.ranks(3)
@each_way
def test_bad_dispatch_on_one_rank_raises_on_all_and_names_the_value(way):
    exchange = make(6, way)
    good = {"x": torch.randn(4, 8), "expert_ids": torch.zeros(4, 2, dtype=torch.int64)}
    for change, message in [
        ({"expert_ids": torch.full((4, 2), 6)}, "holds 6 on rank 1, but there are 6 experts"),
        ({"expert_ids": torch.full((4, 2), -2)}, "holds -2 on rank 1"),
        ({"expert_ids": torch.full((4, 2), 2**32)}, "holds 4294967296 on rank 1"),
        ({"expert_ids": torch.zeros(4, 2)}, r"rank 1, expert_ids is float32\[4, 2\]"),
        ({"expert_ids": torch.zeros(3, 2, dtype=torch.int64)}, r"int64\[3, 2\].*4 tokens"),
        ({"expert_ids": [[0, 1]] * 4}, "expert_ids is a list"),
        ({"expert_ids": torch.zeros(4, 2, dtype=torch.int64, device="meta")}, "expert_ids is on meta"),
        ({"x": torch.randn(4, 9)}, r"Rank 0 called dispatch\(float32\[T, 8\].*rank 1 called dispatch\(float32\[T, 9\]"),
        ({"x": torch.randn(4, 8).half()}, "float32.*float16"),
        ({"x": torch.randn(1, 4, 8)}, r"x is float32\[1, 4, 8\]"),
        ({"x": torch.zeros(4, 8, dtype=torch.int32)}, r"x is int32\[4, 8\]"),
        ({"x": torch.randn(4, 8).to_sparse()}, "x has the layout torch.sparse_coo"),
        ({"align": 0}, "rank 1, align is 0"),
        ({"align": True}, "rank 1, align is True"),
        ({"quant": "int4"}, "rank 1, quant is 'int4'"),
        ({"quant": "int8"}, "rank 1 called dispatch.*quant=int8"),
        ({"quant": spola.Quant("int8", smooth=torch.ones(5, 8))}, r"smooth is float32\[5, 8\].*\[6, 8\]"),
        ({"weights": torch.rand(4, 2)}, "rank 1 called dispatch.*weights=float32"),
        ({"weights": torch.rand(4, 3)}, r"weights is float32\[4, 3\]"),
        ({"mask": torch.ones(4)}, r"mask is float32\[4\]"),
        ({"mask": torch.ones(2, dtype=torch.bool)}, r"mask is bool\[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            exchange.dispatch(**good | (change if dist.get_rank() == 1 else {}))
    check_still_works(exchange)


@needs_handshakes
@pytest.mark.ranks(2)
@each_way
def test_bad_combine_on_one_rank_raises_on_all(way):
    exchange, odd = make(4, way), dist.get_rank() == 1
    ours = batches([6], 8, 2, 4)[dist.get_rank()]
    first, second = exchange.dispatch(ours.x, ours.ids), exchange.dispatch(ours.x, ours.ids, ours.weights)
    with pytest.raises(ValueError, match=r"rank 1, rows is float32\[\d+, 8\], but it must be \[\d+, hidden\]"):
        exchange.combine(first.rows[1:] if odd else first.rows, first)
    with pytest.raises(ValueError, match=r"R, 8\].*R, 5\]"):
        exchange.combine(first.rows[:, :5] if odd else first.rows, first)
    with pytest.raises(ValueError, match=r"for dispatch \d+.*but rank 1 called combine.*for dispatch \d+"):
        exchange.combine(first.rows, second if odd else first)
    with pytest.raises(ValueError, match="both dispatch and combine"):
        exchange.combine(second.rows, second, ours.weights)
    with pytest.raises(spola.PeerError, match=r"Rank 0 called combine.*rank 1 called dispatch"):
        exchange.dispatch(ours.x, ours.ids) if odd else exchange.combine(first.rows, first)
    with pytest.raises(ValueError, match="rank 1, routed is a Tensor"):
        exchange.combine(first.rows, first.rows if odd else first)
    other = make(4, way)
    with pytest.raises(ValueError, match="rank 1, routed comes from another Exchange"):
        (other if odd else exchange).combine(first.rows, first)
    check_still_works(exchange)


@pytest.mark.ranks(2)
def test_ranks_that_make_different_exchanges_are_told():
    with pytest.raises(ValueError, match=r"transport: 'shared' on rank 0, 'collective' on rank 1"):
        spola.Exchange(4, transport=["shared", "collective"][dist.get_rank()])
    with pytest.raises(ValueError, match=r"num_experts: 4 on rank 0, 0 on rank 1"):
        spola.Exchange([4, 0][dist.get_rank()])
    exchanges = [spola.Exchange(4), spola.Exchange(np.int64(5))]
    with pytest.raises(ValueError, match=r"to 4 experts.*to 5 experts"):
        exchanges[dist.get_rank()].dispatch(torch.randn(1, 2), torch.zeros(1, 1, dtype=torch.int64))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_experts": 0}, "num_experts is 0"),
        ({"num_experts": True}, "num_experts is True"),
        ({"num_experts": 4, "shared_experts": -1}, "shared_experts is -1"),
        ({"num_experts": 4, "transport": "nvlink"}, "transport is 'nvlink'"),
        ({"num_experts": 4, "kernels": "fast"}, "kernels is 'fast'"),
        ({"num_experts": 4, "group": -100}, "group is -100"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        spola.Exchange(**arguments)


def test_kernels_that_cannot_work_are_refused(monkeypatch):
    arguments = torch.ones(1, 2), torch.zeros(1, 1, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"x is on meta, but .* take CPU tensors"):
        spola.Exchange(2, kernels="native").dispatch(*(tensor.to("meta") for tensor in arguments))
    monkeypatch.setitem(sys.modules, "spola.kernels.rows.triton", SimpleNamespace(INTERPRETED=False))
    with pytest.raises(ValueError, match=r"x is on cpu, but kernels='triton' takes CUDA tensors.*TRITON_INTERPRET=1"):
        spola.Exchange(2, kernels="triton").dispatch(*arguments)
    monkeypatch.setitem(sys.modules, "spola.kernels.rows.triton", None)
    with pytest.raises(ValueError, match="Triton kernels cannot load"):
        spola.Exchange(2, kernels="triton").dispatch(*arguments)


@pytest.mark.ranks("aab")
def test_between_hosts_auto_takes_the_relay_and_shared_is_refused():
    exchange = spola.Exchange(6)
    check_still_works(exchange)
    assert (exchange.transport, exchange.kernels) == ("hosts", "native")
    with pytest.raises(ValueError, match="different hosts"):
        spola.Exchange(6, transport="shared")


def exchange_until_rank_1_is_killed(delay, transport):
    exchange = spola.Exchange(6, transport=transport)
    ours = batches([500], 1024, 4, 6)[dist.get_rank()]
    dist.barrier()
    if dist.get_rank() == 1:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    start = time.monotonic()
    try:
        while True:
            routed = exchange.dispatch(ours.x, ours.ids)
            exchange.combine(routed.rows, routed)
    except spola.PeerError as error:
        return str(error), time.monotonic() - start - delay


@pytest.mark.parametrize(
    ("delay", "hosts"), [(0.0, None), (0.03, None), (0.11, None), (0.2, "aab"), (0.2, "abb"), (0.2, "aba")]
)
def test_killed_rank_is_named_by_all_others_within_five_seconds(delay, hosts):
    with Ranks(3, hosts=hosts) as ranks:
        first, killed, last = ranks.attempt(exchange_until_rank_1_is_killed, delay, "auto")
    assert killed == Failure(None, "died")
    for message, seconds in (first, last):
        assert "Rank 1 died" in message
        assert seconds < 5


def test_killed_rank_is_a_peer_error_on_the_collective_transport_too():
    with Ranks(2) as ranks:
        (message, _), _ = ranks.attempt(exchange_until_rank_1_is_killed, 0.03, "collective")
    assert "all-to-all failed" in message


def dispatch_without_rank_1(interrupt):
    exchange = spola.Exchange(2)
    check_still_works(exchange)
    arguments = torch.randn(1, 2), torch.zeros(1, 1, dtype=torch.int64)
    if dist.get_rank() == 1:
        time.sleep(1.5 if interrupt else 4)
    elif interrupt:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()  # It runs only if the wait frees the GIL.
    exchange.dispatch(*arguments)


@pytest.mark.long
@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        (None, "timed out after 2 s in dispatch.*rank 1 is late .its last call was combine"),
        ("ab", "timed out after 2 s; rank 1 is late .in dispatch"),
    ],
)
def test_wait_ends_at_the_groups_timeout_and_names_the_late_rank(hosts, message):
    with Ranks(2, hosts=hosts, timeout=2) as ranks:
        waiting, late = ranks.attempt(dispatch_without_rank_1, interrupt=False)
    assert waiting.kind is late.kind is spola.PeerError
    assert re.search(message, waiting.message)
    assert "Rank 0 has left" in late.message


@pytest.mark.parametrize("hosts", [None, "ab"])
def test_wait_frees_the_gil_and_answers_ctrl_c(hosts):
    with Ranks(2, hosts=hosts) as ranks:
        waiting, late = ranks.attempt(dispatch_without_rank_1, interrupt=True)
    assert waiting.kind is KeyboardInterrupt
    assert "Rank 0 has left: it was interrupted in dispatch" in late.message
