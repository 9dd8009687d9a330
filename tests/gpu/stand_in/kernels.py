"""The kernels whose rules or memory on a GPU differ from those of the CPU's, and Triton's."""

import importlib
import os
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from spola.exchange.transports import choice
from spola.kernels.rows import reference

attended = []
"""The shapes of each attention's queries and keys, and whether cuDNN might have planned for them."""
_library = torch.library.Library("aten", "IMPL")


def on_host(value):
    return torch.ops.stand_in.on_host(value.detach()) if isinstance(value, torch.Tensor) else value


def in_float32(function, *tensors):
    """On the host, where nothing is counted."""
    with torch.autocast("cpu", enabled=False), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return function(*(None if one is None else on_host(one).float() for one in tensors))


class FusedAttention(torch.autograd.Function):
    """Keeps what CUDA's fused kernels keep: the inputs, the result, and the mask in the queries' type."""

    @staticmethod
    def forward(ctx, query, key, value, mask, options):
        result = in_float32(
            lambda *inputs: functional.scaled_dot_product_attention(*inputs, **options), query, key, value, mask
        )
        ctx.options, result = options, result.to(query)
        ctx.save_for_backward(query, key, value, mask, result)
        return result

    @staticmethod
    def backward(ctx, grad):
        def gradients(query, key, value, mask, _result, grad):
            inputs = [one.requires_grad_() for one in (query, key, value)]
            with torch.enable_grad():
                result = functional.scaled_dot_product_attention(*inputs, mask, **ctx.options)
            return torch.autograd.grad(result, inputs, grad)

        return *(one.to(grad) for one in in_float32(gradients, *ctx.saved_tensors, grad)), None, None


def attend(query, key, value, mask=None, dropout=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    attended.append((tuple(query.shape), tuple(key.shape), torch.backends.cuda.cudnn_sdp_enabled()))
    assert query.dtype == key.dtype == value.dtype
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros(mask.shape, dtype=query.dtype, device=mask.device).masked_fill_(~mask, -torch.inf)
    # Only flash attention takes grouped queries, and it takes neither float32 nor a mask.
    is_grouped = enable_gqa and query.shape[1] != key.shape[1]
    if dropout or (is_grouped and (query.dtype == torch.float32 or mask is not None)):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return torch.ops.aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout, is_causal, **options
        )[0]
    return FusedAttention.apply(
        query, key, value, mask, {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    )


def by_groups(left, right, counts):
    """[R, K] with [L, K, N], or [K, R] with [R, N]."""

    def multiply(left, right):
        if right.ndim == 3:
            products = (rows @ weight for rows, weight in zip(left.split(counts), right, strict=True))
            return torch.cat([left.new_empty(0, right.shape[2]), *products])
        products = ((a @ b)[None] for a, b in zip(left.split(counts, 1), right.split(counts), strict=True))
        return torch.cat([left.new_empty(0, len(left), right.shape[1]), *products])

    return in_float32(multiply, left, right).to(left)


def grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    assert (offs.dtype, bias, out_dtype) == (torch.int32, None, None)
    if left.dtype == torch.bfloat16:  # torch's rules for strides.
        torch._grouped_mm(
            *(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (left, right, offs))
        )
    return by_groups(left, right, functional.pad(on_host(offs), (1, 0)).diff().tolist())


def softmax(function, x, dim, half_to_float):
    return in_float32(lambda wide: function(wide, dim), x).to(x.device, torch.float32 if half_to_float else x.dtype)


def softmax_backward(function, grad, result, dim, dtype):
    return in_float32(lambda *wide: function(*wide, dim, torch.float32), grad, result).to(grad.device, dtype)


def install():
    for name in ("softmax", "log_softmax"):  # Only CUDA's widen as they go.
        _library.impl(f"_{name}", partial(softmax, getattr(torch, name)), "CUDA")
        backward = f"_{name}_backward_data"
        _library.impl(backward, partial(softmax_backward, getattr(torch, backward)), "CUDA")
    _library.impl("mm.dtype", lambda a, b, dtype: in_float32(torch.mm, a, b).to(a.device, dtype), "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", attend, key)
    _library.impl("_grouped_mm", grouped_mm, "CUDA")
    grouped = importlib.import_module("spola.kernels.grouped.triton")
    rows = [
        importlib.import_module(f"spola.kernels.rows.triton.{name}") for name in ("movement", "quantise", "sorting")
    ]
    launch, products, outer_products, choose = (
        grouped.launch,
        grouped.products,
        grouped.outer_products,
        choice._choose_kernels,
    )

    def launch_on_host(kernel, programs, *arguments, **options):
        assert len({one.device for one in arguments if isinstance(one, torch.Tensor)}) == 1
        launch(kernel, programs, *map(on_host, arguments), **options)

    def quick_products(rows, counts, weight, bias=None):
        result = by_groups(rows, weight.to(rows.dtype), on_host(counts).tolist())
        return result if bias is None else result + bias.repeat_interleave(counts, 0, output_size=len(rows)).to(result)

    def quick_outer_products(lefts, rights, counts, out=None):
        result = by_groups(lefts.T, rights, on_host(counts).tolist())
        return result if out is None else out.copy_(result)

    def unless_interpreted(quick, real):
        """Triton's interpreter is slow, so a test has to ask for it."""
        return lambda *args: (real if os.environ.get("SPOLA_TEST_INTERPRET") else quick)(*args)

    for module in (grouped, *rows):
        module.launch = launch_on_host
    grouped.products = unless_interpreted(quick_products, products)
    grouped.outer_products = unless_interpreted(quick_outer_products, outer_products)
    choice._choose_kernels = unless_interpreted(
        lambda name, on: reference if on.type == "cuda" else choose(name, on), choose
    )
