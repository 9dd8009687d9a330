"""Rounds plain weights to int8 or int4, with a bfloat16 scale for each run of 32 in a row."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from spola import _core
from spola.kernels.native import address, readable, stack
from spola.kernels.quantised.codes import BITS, RUN, Part

Scheme = Literal["int8", "int4"]


def shapes_of(rows: int, columns: int, scheme: Scheme) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of the codes and of the scales. A row is padded to whole runs."""
    runs = -(-columns // RUN)
    return (rows, runs * RUN * BITS[scheme] // 8), (rows, runs)


def as_part(codes: Tensor, scales: Tensor, columns: int, scheme: Scheme) -> Part:
    return Part(scheme, codes, scales, (1, RUN), range(len(codes)), range(columns))


def quantise(weight: Tensor, scheme: Scheme) -> Part:
    """Of a matrix on the CPU or the meta device. A run's result depends on its own weights alone."""
    of_codes, of_scales = shapes_of(weight.shape[0], weight.shape[1], scheme)
    codes, scales = weight.new_empty(of_codes, dtype=torch.uint8), weight.new_empty(of_scales, dtype=torch.bfloat16)
    if not weight.is_meta:
        weight = readable(weight)
        _core.quantise(address(codes), address(scales), _core.Code[scheme], stack(weight), torch.get_num_threads())
    return as_part(codes, scales, weight.shape[1], scheme)


def quantise_reference(weight: Tensor, scheme: Scheme) -> Part:
    runs = functional.pad(weight.float().contiguous(), (0, -weight.shape[1] % RUN)).unflatten(1, (-1, RUN))
    extreme = torch.where(runs.amax(-1) > -runs.amin(-1), runs.amax(-1), runs.amin(-1))
    scales = extreme / 127 if scheme == "int8" else _int4_scales(runs / extreme[..., None]) * extreme
    scales, most = scales.masked_fill(extreme == 0, 0).bfloat16(), 127 if scheme == "int8" else 7
    whole = (
        (runs / scales.float().masked_fill(scales == 0, 1)[..., None]).clamp(-most - 1, most).round().flatten(1).int()
    )
    codes = whole if scheme == "int8" else (whole[:, ::2] + 8) | (whole[:, 1::2] + 8) << 4
    return as_part(codes.to(torch.uint8), scales, weight.shape[1], scheme)


def _int4_scales(shares: Tensor) -> Tensor:
    """For runs whose extreme weight is 1. Each trial takes that to another place near -8, and fits a scale."""
    places = -6.75 - 0.1875 * torch.arange(16)
    products, squares = torch.zeros(2, *shares.shape[:-1], len(places))
    for share in shares[..., None].unbind(-2):  # In the core's order.
        codes = (share * places).clamp(-8, 7).round()
        products, squares = products + codes * share, squares + codes * codes
    best = (products * products / squares).argmax(-1, keepdim=True)
    return torch.gather(products / squares, -1, best)[..., 0]
