"""Decode steps in the C++ core (csrc/decode/decode.hpp), for the architectures whose layers it knows.

A rank runs its own heads and its own experts, and one all-reduce follows each. The prompt still goes through
transformers' modules, which share their weights with this.
"""

from itertools import takewhile
from operator import eq
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import DynamicCache

from spola import _core
from spola.generate.tensor_parallel import RowParallel, all_reduce
from spola.kernels.grouped.projection import Projection
from spola.kernels.native import NATIVE_TYPES
from spola.kernels.quantised.tensor import Quantised, widened
from spola.memory.tensors import TYPES
from spola.models.expert_layer import expert_layer

# For each model type, where a layer keeps its mixture, and that its router.
_MODULE_NAMES = {"granitemoe": ("block_sparse_moe", "router"), "mixtral": ("mlp", "gate"), "qwen3_moe": ("mlp", "gate")}
_SPARE_POSITIONS = 64


def is_native(model: Any) -> bool:
    """Whether `NativeSteps` can run a model that `load` gave."""
    config = model.config
    return (
        config.model_type in _MODULE_NAMES
        and model.device.type == "cpu"
        and model.dtype in NATIVE_TYPES
        and not config.is_heterogeneous
        and config.hidden_act == "silu"
        and getattr(config, "sliding_window", None) is None
        and not any(DynamicCache(config=config).is_sliding)  # Other options too make a cache forget positions.
        and all(
            any(map(expert_layer, getattr(layer, _MODULE_NAMES[config.model_type][0]).children()))
            and (dist.get_world_size() == 1 or isinstance(layer.self_attn.o_proj, RowParallel))
            for layer in model.model.layers
        )
    )


class NativeCache:
    """One sequence's keys and values: for each layer [2, heads, capacity, head size], filled for its `tokens`."""

    def __init__(self) -> None:
        self.layers: list[Tensor] = []
        self.tokens: list[int] = []

    def keep(self, number: int, filled: Tensor) -> None:
        """Takes a layer's, with room to grow."""
        _, heads, length, size = filled.shape
        room = torch.empty(2, heads, length + length // 8 + _SPARE_POSITIONS, size, dtype=torch.float32)
        room[:, :, :length] = filled
        self.layers[number : number + 1] = [room]

    def for_step(self, number: int) -> tuple[int, int, int, int]:
        """As the core takes it."""
        if len(self.tokens) == self.layers[number].shape[2]:
            self.keep(number, self.layers[number])
        both = self.layers[number]
        return both.data_ptr(), both.data_ptr() + both.nbytes // 2, both.shape[2], len(self.tokens)


class NativeSteps:
    """`start` each sequence with its prompt, then call with a token for each. Both give the next logits, [B, V].

    A sequence's logits do not depend on the others in a call. Collective over the default group.
    """

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        self._layers = [_Layer(layer, config) for layer in model.model.layers]
        granite = config.model_type == "granitemoe"
        self._embedding_scale = config.embedding_multiplier if granite else 1
        self._logits_divisor = config.logits_scaling if granite else 1
        self._group: Any = dist.group.WORLD
        model.lm_head.always_streams = True

    def start(self, prompt: list[int], cache: NativeCache) -> Tensor:
        """What the cache has of the prompt's start, as from a chat's earlier turns, is not read again."""
        shared = sum(takewhile(bool, map(eq, cache.tokens, prompt[:-1])))
        past = DynamicCache(config=self._model.config)
        for number in range(len(cache.layers)) if shared else ():
            past.update(*cache.layers.pop(0)[:, None, :, :shared], number)
        cache.layers, cache.tokens = [], list(prompt)
        outputs = self._model(input_ids=torch.tensor([prompt[shared:]]), cache=past, use_cache=True, logits_to_keep=1)
        for number in range(len(self._layers)):
            filled: Any = past.layers.pop(0)  # One at a time, so that the cache is never held twice.
            cache.keep(number, torch.cat([filled.keys, filled.values]))
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def __call__(self, tokens: list[int], caches: list[NativeCache]) -> Tensor:
        body, group, threads = self._model.model, self._group, torch.get_num_threads()
        hidden = body.embed_tokens(torch.tensor(tokens)) * self._embedding_scale
        # One by one, as some kinds of rotary embedding go by the largest position that they are given.
        rope = torch.cat(
            [half for one in caches for half in body.rotary_emb(hidden, torch.tensor([[len(one.tokens)]]))]
        )
        address, rope_address = hidden.data_ptr(), rope.data_ptr()
        for number, layer in enumerate(self._layers):
            layer.attention.step(address, rope_address, [cache.for_step(number) for cache in caches], threads)
            all_reduce(hidden, group)
            layer.mixture.step(address, len(tokens), threads)
            all_reduce(hidden, group)
        for token, cache in zip(tokens, caches, strict=True):
            cache.tokens.append(token)
        logits: Tensor = self._model.lm_head(body.norm(hidden)) / self._logits_divisor
        return logits


class _Layer:
    def __init__(self, layer: Any, config: Any) -> None:
        block_name, router_name = _MODULE_NAMES[config.model_type]
        attention, block = layer.self_attn, getattr(layer, block_name)
        router, experts = getattr(block, router_name), block.experts.expert_layer
        self._tensors: list[Tensor] = []

        def residual(norm: Any) -> _core.Residual:
            scale = getattr(layer, "residual_multiplier", 1)
            return _core.Residual(self._floats(norm.weight), norm.variance_epsilon, scale, dist.get_rank() == 0)

        query, key, value, output = (self._matrix(getattr(attention, f"{letter}_proj").projection) for letter in "qkvo")
        query_norm, key_norm = (getattr(attention, f"{letter}_norm", None) for letter in "qk")
        self.attention = _core.Attention(
            residual(layer.input_layernorm),
            query,
            key,
            value,
            output,
            self._floats(query_norm and query_norm.weight),
            self._floats(key_norm and key_norm.weight),
            attention.head_dim,
            attention.scaling,
        )
        first, second = (self._matrix(experts.projection(name)) for name in experts.projections)
        self.mixture = _core.Mixture(
            residual(layer.post_attention_layernorm),
            self._matrix(Projection(router.weight.T[None])),
            first,
            second,
            min(experts.held, default=0),
            len(experts.held),
            router.top_k,
            getattr(router, "norm_topk_prob", True),
        )

    def _floats(self, tensor: Tensor | None) -> int:
        return 0 if tensor is None else self._address(tensor.float())

    def _matrix(self, projection: Projection) -> _core.Matrix:
        weight, (inputs, outputs), bias = (
            projection.weight.mT,
            projection.weight.shape[1:],
            self._floats(projection.bias),
        )
        if isinstance(weight, Quantised) and not weight.is_transposed:
            self._tensors.append(weight)
            matrix = _core.Matrix(weight.native(), outputs, inputs, bias)
        else:
            matrix = _core.Matrix(self._address(widened(weight)), TYPES[weight.dtype], outputs, inputs, bias)
        if adapters := projection.adapters:
            a, b = torch.cat([a * scale for a, _, scale in adapters], 1), torch.cat([b for _, b, _ in adapters], 2)
            matrix.adapt(self._floats(a), self._floats(b), a.shape[1])
        return matrix

    def _address(self, tensor: Tensor) -> int:
        """Valid for as long as this layer lives."""
        self._tensors.append(tensor.contiguous())
        return self._tensors[-1].data_ptr()
