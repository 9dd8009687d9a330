import os
from pathlib import Path

import pytest
import torch

import spola
from spola.bench.runner import extra_mib


@pytest.mark.ranks(2)
def test_the_shared_transport_needs_little_memory_beyond_its_results():
    exchange, x, ids = spola.Exchange(4, transport="shared"), torch.ones(2048, 4096), torch.arange(4).repeat(2048, 1)

    def round_trip():
        routed = exchange.dispatch(x, ids)
        return exchange.combine(routed.rows, routed)

    assert extra_mib(round_trip, 5 * x.nbytes) < 64  # A second copy of the rows would take 128.
    assert spola.release_memory() >= 5 * x.nbytes


@pytest.mark.ranks(1, backend=None)
def test_without_a_group_an_exchange_takes_no_descriptor_and_works_after_a_fork():
    descriptors = len([*Path("/proc/self/fd").iterdir()])
    exchange = spola.Exchange(2)
    assert len([*Path("/proc/self/fd").iterdir()]) == descriptors
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = len(exchange.dispatch(torch.ones(3, 2), torch.ones(3, 2, dtype=torch.int64)).rows)
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6
