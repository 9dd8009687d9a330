"""Attention over spans on GPUs, by torch's fused kernels, in memory that grows only with the length.

A mask of all queries by all keys would be kept for backward in every layer, and with grouped queries in float32 torch
would keep the scores too. So queries go a block at a time, against the keys that the block sees, and backward makes
each block's mask anew.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from spola.kernels.attention import span_mask

BLOCK = 512
_CHANNELS = 8  # The fused kernels take heads in multiples of this.


def without_plans() -> AbstractContextManager[object]:
    """For shapes that seldom repeat, since cuDNN's attention takes about a second to plan for each."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """With a head of keys for each head of queries, which is what float32's fused kernel needs."""
    key, value = _for_each(query, key, value)
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """As `span_attention`. `first_keys` is on the CPU, and the other tensors have one type."""
    on_device, results = first_keys.to(query.device, non_blocking=True), []
    starts = first_keys[:, ::BLOCK].amin(0).tolist()
    for number, (queries, firsts) in enumerate(zip(query.split(BLOCK, 2), on_device.split(BLOCK, 1), strict=True)):
        seen = slice(start := starts[number] // _CHANNELS * _CHANNELS, (number + 1) * BLOCK)
        inputs = queries, key[:, :, seen], value[:, :, seen], firsts - start, scale, sinks
        results.append(checkpoint(_attend, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(results, 2)


def _for_each(query: Tensor, *shared: Tensor) -> list[Tensor]:
    groups = query.shape[1] // shared[0].shape[1]
    return [tensor if groups == 1 else tensor.repeat_interleave(groups, 1) for tensor in shared]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """The queries are the last of the keys' tokens."""
    mask, width = span_mask(first_keys, key.shape[2]), value.shape[3]
    key, value = _for_each(query, key, value)
    if sinks is not None:  # One more key, with no value, which scores on channels of its own. Two keep its digits.
        high = (sinks.float() / scale).to(key.dtype)
        low = (sinks.float() / scale - high.detach().float()).detach().to(key.dtype)
        sink = functional.pad(torch.stack([high, low], 1), (key.shape[3], _CHANNELS - 2))
        key = torch.cat([functional.pad(key, (0, _CHANNELS)), sink[None, :, None].expand(len(key), -1, -1, -1)], 2)
        query, value = functional.pad(query, (0, _CHANNELS), value=1), functional.pad(value, (0, _CHANNELS, 0, 1))
        mask = functional.pad(mask, (0, 1), value=True)
    with without_plans():
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)[..., :width]
