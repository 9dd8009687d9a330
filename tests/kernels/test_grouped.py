import itertools

import pytest
import torch

from spola import _core
from spola.kernels import native
from spola.kernels.grouped.linear import form_for, project, project_reference
from spola.kernels.grouped.native import Packed, streamed_products
from spola.kernels.grouped.projection import Projection
from tests.kernels.comparing import assert_same_function, grouped_linear, threads

TYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.mark.parametrize("counts", [[3, 0, 5, 1], [0, 0], []])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_values_and_gradients_equal_the_reference(unit, counts, transposed, dtype):
    torch.manual_seed(0)
    rows = torch.randn(sum(counts), 12, dtype=dtype)[:, ::2]
    weight = torch.randn(len(counts), 4, 6).mT if transposed else torch.randn(len(counts), 6, 4)
    others = torch.randn(len(counts), 4), torch.randn(len(counts), 3, 6), torch.randn(len(counts), 4, 3)
    ours, reference = (
        lambda rows, weight, bias, a, b, run=run: run(rows, counts, Projection(weight, bias, [(a, b, 0.5)]))
        for run in (project, project_reference)
    )
    assert_same_function(ours, reference, [tensor.requires_grad_() for tensor in (rows, weight, *others)], dtype)


def whole_numbers(rows, columns, dtype, layout):
    """Which every type holds, and float32 sums exactly."""
    values = torch.randint(-7, 8, (rows, columns)).to(dtype)
    if layout == "rows":
        return values
    return values.T.contiguous().T if layout == "columns" else values.repeat_interleave(2, 1)[:, ::2]


@pytest.mark.parametrize("name", _core.units())
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 17), (70, 64, 49), (131, 1283, 65), (515, 40, 1030), (5, 0, 3)])
def test_products_are_exact_in_every_mix_of_types_and_orientations(name, shape):
    torch.manual_seed(0)
    (rows, depth, columns), form, layouts = shape, Packed(torch.float32, name), ("rows", "columns", "neither")
    for first, second, (left_type, right_type) in itertools.product(
        layouts, layouts, zip(TYPES * 2, TYPES + TYPES[::-1], strict=True)
    ):
        left, right = whole_numbers(rows, depth, left_type, first), whole_numbers(depth, columns, right_type, second)
        expected = left.float() @ right.float()
        assert torch.equal(form.products([(left, right[None])] * 5, [rows], scale=0.5), 2.5 * expected)
        assert torch.equal(form.products([(left, right[None])], [rows], dtype=left_type), expected.to(left_type))
        out = whole_numbers(rows, columns, torch.float32, "columns" if second == "columns" else "rows")
        expected += out
        form.outer_products(out[None], left.T, right, [depth], adds=True)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 13), (64, 24), (2100, 7)])
def test_streaming_kernel_of_each_vector_width_sums_in_float32(lanes, dtype, inputs, outputs):
    torch.manual_seed(0)
    counts = [1, 0, 2, 3, 4, 5, 31, 200]
    rows, weight = torch.randn(sum(counts), inputs), torch.randn(len(counts), outputs, inputs).to(dtype).mT
    expected = project_reference(rows.double(), counts, Projection(weight))
    torch.testing.assert_close(streamed_products(rows, counts, weight, lanes).double(), expected, atol=2e-4, rtol=0)


def test_inference_with_few_rows_applies_biases_and_adapters():
    torch.manual_seed(0)
    counts, rows = [2, 0, 1], torch.randn(3, 20)
    projection = Projection(
        torch.randn(3, 9, 20).mT, torch.randn(3, 9), [(torch.randn(3, 2, 20), torch.randn(3, 9, 2), 2.0)]
    )
    with torch.no_grad():
        assert type(form_for(rows.dtype, rows, projection.weight, counts)).__name__ == "Streamed"
        torch.testing.assert_close(project(rows, counts, projection), project_reference(rows, counts, projection))


@pytest.mark.parametrize("name", _core.units())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_bits_depend_neither_on_the_other_rows_nor_on_the_threads(monkeypatch, name, dtype):
    monkeypatch.setenv("SPOLA_CPU_PRODUCTS", name)
    torch.manual_seed(0)
    rows, weight = torch.randn(150, 1100).to(dtype), torch.randn(1, 200, 1100).bfloat16().mT
    alone = torch.cat([grouped_linear(row[None], [1], weight) for row in rows])
    with threads(3):
        assert torch.equal(grouped_linear(rows, [150], weight), alone)


def test_counts_that_do_not_fit_never_reach_the_kernel(unit):
    with pytest.raises(ValueError, match=r"rows are \[3, 8\] and counted as \[2, 2\]"):
        grouped_linear(torch.ones(3, 8), [2, 2], torch.ones(2, 4, 8).mT)


@pytest.mark.parametrize(
    ("units", "instructions", "expected"),
    [
        (4, ["avx512_bf16"], [("avx512", False), ("avx512_bf16", False)]),
        (4, ["avx512_bf16", "amx_bf16"], [("avx512", False), ("avx512_bf16", True)]),
        (2, [], [("avx2", False), ("avx2", False)]),
        (1, ["bf16"], [("baseline", True), ("baseline", True)]),
    ],
)
def test_amx_and_arm_keep_torchs_products(monkeypatch, units, instructions, expected):
    monkeypatch.setattr(_core, "units", lambda: ["baseline", "avx2", "avx512", "avx512_bf16"][:units])
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(instructions, True))
    assert [native._choose.__wrapped__(dtype, None) for dtype in TYPES[:2]] == expected


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("SPOLA_CPU_PRODUCTS", "avx9")
    with pytest.raises(ValueError, match="SPOLA_CPU_PRODUCTS is 'avx9', but on this CPU it must be torch or one of"):
        grouped_linear(torch.ones(3, 8), [3], torch.ones(1, 8, 4))
