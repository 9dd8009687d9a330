"""The core's reading and writing of codes, against the reference and against the formats' own tables."""

import pytest
import torch

from spola import _core
from spola.kernels.grouped.library import Library
from spola.kernels.grouped.native import Packed, streamed_products
from spola.kernels.quantised.codes import BITS, Part
from spola.kernels.quantised.rounding import quantise, quantise_reference
from spola.kernels.quantised.tensor import Quantised

BLOCKS = [(1, 32), (1, 64), (128, 128), (3, 5)]
SCALES = [torch.float32, torch.bfloat16, torch.float16, torch.uint8]
LANES = [4, 8, 16]


def random_part(code, rows, columns, block=(1, 32), scale=torch.bfloat16):
    codes = torch.randint(256, (rows, -(-columns * BITS[code] // 8)), dtype=torch.uint8)
    codes[(codes & 127 == 127) & (code == "e4m3")] = 0  # NaN.
    grid = -(-rows // block[0]), -(-columns // block[1])
    scales = torch.randint(120, 130, grid) if scale == torch.uint8 else torch.randn(grid)
    return Part(code, codes, scales.to(scale), block, range(rows), range(columns))


def random_experts(code, block=(1, 32), scale=torch.bfloat16, columns=603):
    """[3, 141, columns], each of two parts, and their values."""
    halves = [[random_part(code, rows, columns, block, scale) for _ in range(3)] for rows in (70, 71)]
    plain = torch.cat([torch.stack([part.widen_reference() for part in half]) for half in halves], 1)
    return torch.cat([Quantised.of(half, torch.float32) for half in halves], 1), plain


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def of_spec(bits, exponent_bits, fraction_bits):
    """A small float, by section 5.3 of the OCP Microscaling Formats specification."""
    sign, size = divmod(bits, 1 << (exponent_bits + fraction_bits))
    (exponent, fraction), bias = divmod(size, 1 << fraction_bits), 2 ** (exponent_bits - 1) - 1
    value = 2.0 ** (max(exponent, 1) - bias) * (bool(exponent) + fraction / 2**fraction_bits)
    return float("nan") if size == 127 else (-1) ** sign * value


@pytest.mark.parametrize("lanes", LANES)
def test_every_code_and_every_power_of_two_has_the_value_of_its_specification(lanes):
    every, nibbles = (
        torch.arange(256, dtype=torch.uint8),
        [half for byte in range(256) for half in (byte % 16, byte // 16)],
    )
    expected = {
        "int8": [*range(128), *range(-128, 0)],
        "e4m3": [of_spec(byte, 4, 3) for byte in range(256)],
        "int4": [nibble - 8 for nibble in nibbles],
        "e2m1": [of_spec(nibble, 2, 1) for nibble in nibbles],
    }
    cases = [
        (Part(code, every[None], torch.ones(1, 1), (1, 512), range(1), range(len(own))), [own])
        for code, own in expected.items()
    ]
    ones = Part("e2m1", torch.full((256, 16), 0x22, dtype=torch.uint8), every[:, None], (1, 32), range(256), range(32))
    cases.append((ones, [[2.0 ** (byte - 127) if byte < 255 else float("nan")] * 32 for byte in range(256)]))
    for part, values in cases:
        assert_equal(part.widen_reference(), torch.tensor(values, dtype=torch.float32))
        assert_equal(Quantised.of(part, torch.float32).matrices.widen(torch.float32, lanes)[0], part.widen_reference())


@pytest.mark.parametrize("code", BITS)
@pytest.mark.parametrize(
    ("block", "scale"), [*zip(BLOCKS, SCALES, strict=True), *(((1, 32), one) for one in SCALES[1:])]
)
def test_any_slice_widens_and_streams_as_the_reference(code, block, scale):
    whole, plain = random_experts(code, block, scale)
    for where in ((), (slice(1, 3), slice(65, 133), slice(96, 500)), (slice(None), slice(3, 4), slice(7, 99))):
        weight, expected, counts = whole[where], plain[where], [1, 7, 0][: len(plain[where])]
        assert isinstance(weight, Quantised)
        rows = torch.randn(sum(counts), expected.shape[2])
        exact = torch.cat(
            [own.double() @ matrix.double().T for own, matrix in zip(rows.split(counts), expected, strict=True)]
        )
        for lanes in LANES:
            for dtype in (torch.float32, torch.bfloat16):
                assert_equal(weight.matrices.widen(dtype, lanes), expected.to(dtype))
            error = streamed_products(rows, counts, weight.mT, lanes) - exact
            assert error.abs().max() < 1e-5 * exact.abs().max()


def test_a_streamed_row_depends_on_no_other_however_long():
    weight, plain = random_experts("int4", columns=4200)
    together = streamed_products(rows := torch.randn(7, 4200), [0, 7, 0], weight.mT)
    torch.testing.assert_close(together, rows @ plain[1].T, atol=2e-3, rtol=0)
    assert_equal(torch.cat([streamed_products(row[None], [0, 1, 0], weight.mT) for row in rows]), together)


@pytest.mark.parametrize("code", BITS)
@pytest.mark.parametrize("unit", _core.units())
def test_products_in_both_directions_have_the_bits_of_the_widened_weights(code, unit):
    weight, plain = random_experts(code, (128, 128) if code == "e4m3" else (1, 32), columns=1101)
    form, counts = Packed(torch.float32, unit), [9, 0, 70]
    for ours, theirs in ((weight, plain), (weight.mT, plain.mT)):
        rows = torch.randn(sum(counts), ours.shape[1])
        assert_equal(form.products([(rows, ours)], counts), form.products([(rows, theirs)], counts))


def test_torchs_products_widen_a_piece_of_one_expert_at_a_time(monkeypatch):
    (weight, plain), sizes, widen = random_experts("e2m1"), [], Quantised.widen
    monkeypatch.setattr("spola.kernels.grouped.library._CAST_ELEMENTS", 141 * 64)
    monkeypatch.setattr(Quantised, "widen", lambda self: sizes.append(self.numel()) or widen(self))
    form, rows = Library(torch.float32, torch.float32), torch.randn(5, 141)
    torch.testing.assert_close(*(form.products([(rows, own)], [2, 0, 3]) for own in (weight, plain)), atol=1e-3, rtol=0)
    assert max(sizes) == 141 * 64


@pytest.mark.parametrize(("scheme", "limit"), [("int8", 0.006), ("int4", 0.083)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_has_the_references_bits_and_a_small_error(scheme, limit, dtype):
    weight = torch.randn(300, 203).to(dtype)
    weight[0], weight[1], weight[2, :2] = 0, 1, torch.tensor([9, -9])
    ours, theirs = quantise(weight, scheme), quantise_reference(weight, scheme)
    assert_equal((ours.codes, ours.scales), (theirs.codes, theirs.scales))
    assert (ours.widen_reference() - weight).square().mean().sqrt() < limit


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_rounding_hides_no_weight_that_is_not_finite(scheme, bad):
    (weight := torch.randn(1, 64))[0, 3] = bad
    assert quantise(weight, scheme).widen_reference().isfinite().tolist() == [[False] * 32 + [True] * 32]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_keep_the_codes_and_all_else_gets_the_values(mode):
    weight, plain = random_experts("int4")
    views = [
        lambda x: x.mT.contiguous().mT,
        lambda x: x[1].T[None],
        lambda x: x.mT[2, 32:64],
        lambda x: torch.stack([x[2], x[0]]),
        lambda x: torch.cat(x.mT.chunk(2, 2)[::-1], 2),
        lambda x: x.bfloat16().detach().view_as(x),
        lambda x: x[:0],
    ]
    ids = torch.tensor([[5, 0, 5]])
    others = [
        lambda x: x.mT.reshape(-1),
        lambda x: x[:, ::2] * 2,
        lambda x: x.transpose(0, 1),
        lambda x: torch.cat([x, x], 2),
        lambda x: torch.nn.functional.embedding(ids, x[0, 2:60]),
    ]
    with mode():
        for operation in views + others:
            result = operation(weight)
            assert isinstance(result, Quantised) == (operation in views)
            assert_equal(result * 1, operation(plain))
        with pytest.raises(ValueError, match="Quantised weights cannot change"):
            weight.add_(1)
        with pytest.raises(ValueError, match="Quantised weights cannot change"):
            weight.data = plain
        with pytest.raises(IndexError, match="there are 3 embeddings"):
            torch.nn.functional.embedding(ids, weight[0, :3])


def test_codes_that_are_too_few_are_refused():
    with pytest.raises(ValueError, match=r"4 x 64 weights of int4 .* do not fit codes of torch.uint8\[4, 31\]"):
        Part("int4", torch.zeros(4, 31, dtype=torch.uint8), torch.ones(4, 2), (1, 32), range(4), range(64))
