"""Decode steps in the C++ core (csrc/decode/decode.hpp), for the architectures whose layers it knows.

A rank runs its own heads and its own experts, and one all-reduce follows each. The prompt still goes through
transformers' modules, which share their weights with this.
"""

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


class NativeSteps:
    """One sequence: `start` with its prompt, then call with each token. Both give the next token's logits, [1, V].

    Collective over the default group.
    """

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        self._layers = [_Layer(layer, config) for layer in model.model.layers]
        granite = config.model_type == "granitemoe"
        self._embedding_scale = config.embedding_multiplier if granite else 1
        self._logits_divisor = config.logits_scaling if granite else 1
        self._length = 0
        self._group: Any = dist.group.WORLD

    def start(self, prompt: Tensor) -> Tensor:
        outputs = self._model(input_ids=prompt, use_cache=True, logits_to_keep=1)
        self._length = prompt.shape[1]
        for layer in reversed(self._layers):
            filled = outputs.cache.layers.pop()  # One at a time, so that the cache is never held twice.
            layer.keep(torch.cat([filled.keys, filled.values]))
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def __call__(self, token: Tensor) -> Tensor:
        body, group, length, threads = self._model.model, self._group, self._length, torch.get_num_threads()
        hidden = body.embed_tokens(token.view(1)) * self._embedding_scale
        rope = torch.cat(body.rotary_emb(hidden, torch.tensor([[length]])))
        address, rope_address = hidden.data_ptr(), rope.data_ptr()
        for layer in self._layers:
            if length == layer.capacity:
                layer.keep(layer.cache)
            layer.attention.step(address, rope_address, layer.keys, layer.values, layer.capacity, length, threads)
            all_reduce(hidden, group)
            layer.mixture.step(address, threads)
            all_reduce(hidden, group)
        self._length += 1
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

    def keep(self, filled: Tensor) -> None:
        """Takes keys and values, [2, heads, positions, head size], into a cache with room to grow."""
        _, heads, length, size = filled.shape
        self.capacity = length + length // 8 + _SPARE_POSITIONS
        self.cache = torch.empty(2, heads, self.capacity, size, dtype=torch.float32)
        self.cache[:, :, :length] = filled
        self.keys, self.values = (half.data_ptr() for half in self.cache)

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
