"""Spola's calls show by name in `torch.profiler` traces."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spola
from spola import tracing


def small_calls(exchange, window):
    routed = exchange.dispatch(torch.ones(3, 4, requires_grad=True), torch.tensor([[0], [1], [3]]))
    exchange.combine(routed.rows, routed).sum().backward()
    dist.all_reduce(torch.ones(1))
    channel = window.channel(1 - dist.get_rank())
    channel.write(torch.ones(2), 0, notify=0)
    channel.wait(0)
    channel.read(torch.ones(2), 0)
    channel.drain()


@pytest.mark.ranks(2, backend="spola")
def test_calls_are_named_while_a_profiler_runs_and_make_no_span_otherwise():
    exchange = spola.Exchange(4)
    with spola.Window(8) as window:
        small_calls(exchange, window)
        with mock.patch.object(tracing, "Range", None):
            small_calls(exchange, window)
        with torch.profiler.profile() as small:
            small_calls(exchange, window)
        with torch.profiler.profile() as others:
            routed = exchange.dispatch(torch.ones(1, 4), torch.tensor([[0]]), async_op=True).wait()
            exchange.combine(routed.rows, routed, async_op=True).wait()
            window.transfer([])
    small, others = (
        Counter(event.name.removeprefix("spola::") for event in profile.events() if event.name.startswith("spola::"))
        for profile in (small, others)
    )
    assert small == Counter(
        ["dispatch", "combine", "dispatch, backward", "combine, backward", "all_reduce"]
        + [f"channel {call}" for call in ("write", "wait", "read", "drain")]
    )
    assert {"dispatch, async", "combine, async", "transfer"} <= set(others)
