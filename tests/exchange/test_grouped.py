import pytest
import torch

from spola.kernels.grouped.cpu import native_products
from spola.kernels.grouped.linear import grouped_linear, grouped_linear_reference, widen_linear


@pytest.mark.parametrize("counts", [[3, 0, 5, 1], [0, 0], []])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients_equal_the_reference(counts, transposed, dtype):
    torch.manual_seed(0)
    rows = torch.randn(sum(counts), 12, dtype=dtype)[:, ::2].requires_grad_()
    weight = (torch.randn(len(counts), 4, 6).mT if transposed else torch.randn(len(counts), 6, 4)).requires_grad_()
    bias = torch.randn(len(counts), 4, requires_grad=True)
    grad = torch.randn(4, sum(counts), dtype=dtype).T
    ours, expected = (f(rows, counts, weight, bias) for f in (grouped_linear, grouped_linear_reference))
    tolerance = {"atol": 0.05, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(ours, expected, **tolerance)
    gradients = [torch.autograd.grad(result, (rows, weight, bias), grad) for result in (ours, expected)]
    torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 13), (64, 24), (2100, 7)])
def test_kernel_of_each_vector_width_sums_in_float32(lanes, dtype, inputs, outputs):
    torch.manual_seed(0)
    counts = [1, 0, 2, 3, 4, 5, 31, 200]
    rows, weight = torch.randn(sum(counts), inputs), torch.randn(len(counts), outputs, inputs).to(dtype).mT
    expected = grouped_linear_reference(rows.double(), counts, weight.double())
    torch.testing.assert_close(native_products(rows, counts, weight, lanes).double(), expected, atol=2e-4, rtol=0)


def test_a_rows_bits_depend_neither_on_the_other_rows_nor_on_the_threads():
    torch.manual_seed(0)
    rows, weight, threads = torch.randn(23, 1100), torch.randn(1, 50, 1100).bfloat16().mT, torch.get_num_threads()
    alone = torch.cat([grouped_linear(row[None], [1], weight) for row in rows])
    try:
        torch.set_num_threads(3)
        assert torch.equal(grouped_linear(rows, [23], weight), alone)
    finally:
        torch.set_num_threads(threads)


def test_counts_that_do_not_fit_never_reach_the_kernel():
    with pytest.raises(ValueError, match=r"rows are \[3, 8\] and counted as \[2, 2\]"):
        grouped_linear(torch.ones(3, 8), [2, 2], torch.ones(2, 4, 8).mT)


def test_widened_linear_layer_takes_float32_rows():
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(20, 7).bfloat16(), torch.randn(2, 9, 20, requires_grad=True)
    expected = torch.nn.functional.linear(x, linear.weight.float(), linear.bias.float())
    widen_linear(linear)
    both = linear(x), expected
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [x, *linear.parameters()]) for y in both))
