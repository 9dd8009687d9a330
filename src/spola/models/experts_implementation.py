"""`experts_implementation="spola"`: the fused experts in one process. `import spola` registers it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from spola.compat.transformers_models import experts_implementation_of, has_remote_experts
from spola.models.expert_layer import expert_layer, kept_layer
from spola.models.lora.adapters import PeftFactors


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    layer = kept_layer(experts)
    if has_remote_experts(experts):  # transformers' own expert parallelism gives their slots the id past the last.
        top_k_index = top_k_index.masked_fill(top_k_index >= layer.num_experts, -1)
    return layer.compute(hidden_states, top_k_index, top_k_weights)


@contextlib.contextmanager
def adapting(merged: Callable[[], contextlib.AbstractContextManager[None]], wrapper: Any) -> Iterator[None]:
    """Within it, one of PEFT's wrappers acts on its weight. `merged` is PEFT's way, which forms the adapted weight."""
    module = wrapper.get_base_layer()
    is_ours = expert_layer(module) and (
        experts_implementation_of(module) == "spola" or hasattr(module, "calls_its_layer")
    )
    if not is_ours or wrapper.parameter_name not in (layer := kept_layer(module)).projections:
        with merged():
            yield
        return
    layer.adapters.append(PeftFactors(wrapper, wrapper.parameter_name))
    try:
        yield
    finally:
        layer.adapters.pop()
