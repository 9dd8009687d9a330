"""Attention and rotary embeddings, in the place of transformers' functions while one model runs.

The model still believes that it uses sdpa, or its eager function if it has sinks. Its masks are `SpanMask`s, which act
as the square ones on any code that looks into them, so a model that changes its mask simply keeps its own kernel.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from spola.compat.tensors import count_of_writes, make_wrapper, tree_map_only, without_torch_function
from spola.kernels.attention import (
    apply_rope,
    apply_rope_reference,
    are_spans,
    fits_rope,
    span_attention,
    span_attention_reference,
    span_mask,
)
from spola.kernels.attention_blocks import block_attention, causal_attention
from spola.kernels.native import autocast_type, is_native, prefers_torch
from spola.models.wrapping import wrap_forward

# Globals of transformers' modelling files.
_FUNCTIONS, _EAGER, _ROPE = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward", "apply_rotary_pos_emb"

_Swap = tuple[MutableMapping[str, Any], str, Callable[..., Any]]
"""A table, a name in it, and the function that goes there. That function's first argument is the one it replaces."""


class SpanMask(Tensor):
    """[B, 1, L, L], held as each query's first key, on the CPU. It is bool, or else what is added to the scores."""

    first_keys: Tensor
    __torch_function__ = without_torch_function

    @staticmethod
    def __new__(
        cls: type["SpanMask"], first_keys: Tensor, dtype: torch.dtype = torch.bool, device: Any = "cpu"
    ) -> "SpanMask":
        samples, length = first_keys.shape
        mask: SpanMask = make_wrapper(cls, (samples, 1, length, length), dtype=dtype, device=device)
        mask.first_keys = first_keys
        return mask

    @cached_property
    def dense(self) -> Tensor:
        seen = span_mask(self.first_keys.to(self.device))
        if self.dtype == torch.bool:
            return seen
        return torch.zeros_like(seen, dtype=self.dtype).masked_fill(~seen, torch.finfo(self.dtype).min)

    @property
    def is_unchanged(self) -> bool:
        return "dense" not in vars(self) or count_of_writes(self) + count_of_writes(self.dense) == 0

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default and args[0].is_unchanged:  # As a checkpoint saves its inputs.
            return SpanMask(args[0].first_keys, args[0].dtype, args[0].device)
        args, kwargs = tree_map_only(SpanMask, lambda mask: mask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def fuse_attention(model: nn.Module) -> None:
    kinds = ("sdpa", "eager") if any(hasattr(module, "sinks") for module in model.modules()) else ("sdpa",)
    wrap_forward(model, _run, [(ALL_MASK_ATTENTION_FUNCTIONS, kind, partial(_make_mask, kind)) for kind in kinds])
    for module in model.modules():
        forward = inspect.unwrap(type(module).forward)
        used, names = forward.__code__.co_names, forward.__globals__
        swaps: list[_Swap] = [(names[_FUNCTIONS], "sdpa", _attend_as_sdpa)] if _FUNCTIONS in used else []
        if _EAGER in used and hasattr(module, "sinks") and _attends_with_sinks(names[_EAGER]):
            swaps.append((names, _EAGER, _attend))
        if _ROPE in used and _ROPE in names and (forms := _rope_forms(names[_ROPE])):
            swaps.append((names, _ROPE, partial(_turn, forms)))
        if swaps:
            wrap_forward(module, _run, swaps)


def _run(forward: Callable[..., Any], swaps: list[_Swap], /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for swap in swaps:
            stack.enter_context(_swapped(*swap))
        return forward(*args, **kwargs)


@contextlib.contextmanager
def _swapped(table: MutableMapping[str, Any], name: str, function: Callable[..., Any]) -> Iterator[None]:
    own = table[name]
    table[name] = partial(function, own)
    try:
        yield
    finally:
        table[name] = own


def _make_mask(kind: str, own: Callable[..., Tensor | None], **call: Any) -> Tensor | None:
    """Finds each query's first key by bisection, if the mask is one of transformers' own over a single pass."""
    length, sees, device = call["q_length"], call["mask_function"], torch.device(call.get("device") or "cpu")
    is_plain = call.get("attention_mask") is None and not call.get("use_vmap") and device.type in ("cpu", "cuda")
    may_skip = kind == "sdpa" and call.get("allow_is_causal_skip", True)
    is_causal = may_skip and length < (call.get("local_size") or length + 1)
    if not is_plain or is_causal or length != call["kv_length"] or call.get("q_offset") or call.get("kv_offset"):
        return own(**call)
    samples, queries = (
        torch.arange(call["batch_size"], device=device)[:, None],
        torch.arange(length, device=device)[None],
    )
    head, shape = queries.new_zeros((1, 1)), (len(samples), length)
    low, high = queries.new_zeros(shape), queries.expand(shape)
    for _ in range(length.bit_length()):
        is_seen = sees(samples, head, queries, middle := (low + high) // 2)
        low, high = torch.where(is_seen, low, middle + 1), torch.where(is_seen, middle, high)
    # The trial: every query with itself and with the next key, and a few queries with all keys.
    faults = [sees(samples, head, queries[:, :-1], queries[:, 1:]), ~sees(samples, head, queries, queries)]
    for query in (queries[:, length // 2, None], queries[:, -1, None]):
        faults.append(sees(samples, head, query, queries) != ((queries >= high[:, query[0]]) & (queries <= query)))
    is_sound = ~torch.stack([fault.any() for fault in faults]).any()
    first_keys = high.where(is_sound, -1).cpu()  # A GPU's one read.
    if not are_spans(first_keys):
        return own(**call)
    return SpanMask(first_keys, torch.bool if kind == "sdpa" else call.get("dtype", torch.float32), device)


def _attends_with_sinks(own: Callable[..., Any]) -> bool:
    generator, first_keys = torch.Generator().manual_seed(0), torch.tensor([[0, 0, 0, 1, 4]])
    query, key, value = (torch.randn(1, heads, 5, 8, generator=generator) for heads in (4, 2, 2))
    module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=torch.randn(4, generator=generator))
    with contextlib.suppress(Exception):  # It needs more of its module, or gives other results.
        found = own(module, query, key, value, SpanMask(first_keys, torch.float32).dense, scaling=0.3)[0]
        expected = span_attention_reference(query, key, value, first_keys, 0.3, module.sinks)
        return bool(torch.allclose(found.transpose(1, 2), expected, 1e-4, 1e-5))
    return False


def _attend_as_sdpa(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return _attend(own, *args, **options) if own is sdpa_attention_forward else own(*args, **options)


def _attend(
    own: Callable[..., Any], module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> Any:
    mask = args[0] if args else options.get("attention_mask")
    (samples, _, length, width), dtype, first_keys = query.shape, autocast_type(query), None
    sinks = None if own is sdpa_attention_forward else getattr(module, "sinks", None)
    if isinstance(mask, SpanMask):
        first_keys = mask.first_keys if mask.is_unchanged and mask.first_keys.shape == (samples, length) else None
    elif mask is None and own is sdpa_attention_forward and length > 1 and not _suits_torch(query, key, dtype):
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        first_keys = torch.zeros(samples, length, dtype=torch.int64) if is_causal else None
    has_more = (
        len(args) > 1 or options.get("dropout") or any(options.get(n) is not None for n in ("position_bias", "softcap"))
    )
    fits = key.shape[::2] == (samples, length) and (query.is_cuda or is_native(query, key, value)) and query.numel()
    if first_keys is None or has_more or not fits:
        return own(module, query, key, value, *args, **options)
    scale = width**-0.5 if options.get("scaling") is None else options["scaling"]
    if query.is_cpu:
        return span_attention(query, key, value, first_keys, scale, dtype, sinks).transpose(1, 2), None
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    if mask is None:
        return causal_attention(query, key, value, scale).transpose(1, 2).contiguous(), None
    return block_attention(query, key, value, first_keys, scale, sinks).transpose(1, 2).contiguous(), None


def _suits_torch(query: Tensor, key: Tensor, dtype: torch.dtype) -> bool:
    """For plain causal attention."""
    return prefers_torch(dtype) if query.is_cpu else dtype.itemsize == 2 or query.shape[1] == key.shape[1]


def _rope_forms(own: Callable[..., Any]) -> set[bool]:
    """Whether it is our rotation where the tables cover a whole head (True), and where they cover a part (False)."""
    generator, forms = torch.Generator().manual_seed(0), set()
    query, key = torch.randn(2, 2, 3, 5, 12, generator=generator)
    for channels in (12, 8):
        cos, sin = torch.randn(2, 2, 5, channels, generator=generator)
        with contextlib.suppress(Exception):  # It takes other arguments, or gives other results.
            expected = tuple(apply_rope_reference(x, cos, sin) for x in (query, key))
            torch.testing.assert_close(own(query, key, cos, sin), expected)
            forms.add(channels == 12)
    return forms


def _turn(forms: set[bool], own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or not all(isinstance(x, Tensor) for x in args) or not is_native(*args):
        return own(*args, **kwargs)
    *pair, cos, sin = args
    if not all(fits_rope(x, cos, sin) and (x.shape[3] == cos.shape[2]) in forms for x in pair):
        return own(*args)
    return tuple(apply_rope(x, cos, sin) for x in pair)
