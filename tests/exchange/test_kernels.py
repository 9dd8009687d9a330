"""What the exchange's suite does not reach: the sort on its own, and the grouped product in Triton."""

from importlib import import_module

import pytest
import torch
from torch.testing import assert_close

from spola.kernels.grouped.linear import project_reference
from spola.kernels.grouped.projection import Projection
from tests.exchange.devices import DEVICE, ON_GPU
from tests.kernels.comparing import grouped_linear


@pytest.mark.parametrize("name", ["triton", "reference", *([] if ON_GPU else ["native"])])
@pytest.mark.parametrize(
    ("count", "bins", "size", "align", "room"),
    [
        (0, 3, 4, 1, 0),
        (5, 0, 5, 1, 0),
        (700, 5, 700, 1, 0),
        (700, 70, 1200, 8, 0),
        pytest.param(700, 5, 300, 4, 0, id="too few places"),
        pytest.param(300, 4, 160, 1, 40, id="too little room"),
        pytest.param(40, 5000, 40, 1, 0, id="many bins"),
    ],
)
def test_keys_are_sorted_stably_into_their_bins(name, count, bins, size, align, room):
    keys = torch.randint(-2, bins + 1, (count,), generator=torch.Generator().manual_seed(0))
    keys[7::100] += 1 << 32
    members = [(keys == key).nonzero()[:, 0].tolist() for key in range(bins)]
    sources = []
    for each in members:
        span = room or -(-len(each) // align) * align
        sources += (each + [-1] * span)[:span]
    sources = (sources + [-1] * size)[:size]
    got = import_module(f"spola.kernels.rows.{name}").sort_keys(keys.to(DEVICE), bins, size, align, room)
    assert got.sources.tolist() == sources
    assert got.places.tolist() == [sources.index(key) if key in sources else -1 for key in range(count)]
    assert got.counts.tolist() == [*map(len, members), int(((keys < -1) | (keys >= bins)).sum())]


TYPES = [(torch.float32,) * 2, (torch.float16, torch.float32), (torch.float32, torch.bfloat16), (torch.float64,) * 2]
TYPES += [(torch.bfloat16,) * 2] * ON_GPU  # The interpreter cannot multiply bfloat16.


@pytest.mark.parametrize(
    ("counts", "inner", "outer", "types"),
    [
        *(([3, 0, 17, 1], 20, 9, types) for types in TYPES),
        ([0, 130, 0], 70, 140, TYPES[1]),
        ([0, 0], 4, 4, TYPES[0]),
        ([], 4, 4, TYPES[0]),
        *(([300, 0, 1, 129, 128], 512, 384, types) for types in TYPES * ON_GPU),
    ],
    ids=str,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_product_in_triton_has_the_values_and_gradients_of_the_reference(
    counts, inner, outer, types, transposed
):
    torch.manual_seed(0)
    rows, grad = torch.randn(sum(counts), inner).to(types[0]), torch.randn(outer, sum(counts)).to(types[0]).T
    weight = torch.randn(len(counts), outer, inner).mT.to(types[1])
    inputs = rows, weight if transposed else weight.contiguous(), torch.randn(len(counts), outer).to(types[1])

    def results(function, counts, tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        y = function(leaves[0], counts, *leaves[1:])
        return y, *torch.autograd.grad(y, leaves, grad.to(y))

    on_device = torch.tensor(counts, dtype=torch.int64, device=DEVICE)
    ours = results(grouped_linear, on_device, [tensor.to(DEVICE) for tensor in inputs])
    exact = results(
        lambda rows, counts, *others: project_reference(rows, counts, Projection(*others)),
        counts,
        [tensor.to(DEVICE, torch.float64) for tensor in inputs],
    )
    assert [result.dtype for result in ours] == [types[0], types[0], types[1], types[1]]
    for got, expected in zip(ours, exact, strict=True):
        eps = max(torch.finfo(got.dtype).eps, torch.finfo(types[0]).eps)
        assert_close(got.double(), expected, rtol=4 * eps, atol=eps * (4 if eps > 1e-4 else 64) * inner**0.5)
