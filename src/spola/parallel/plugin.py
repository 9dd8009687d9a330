"""`DistributedConfig(ep_implementation="spola")`, for transformers' own loader. `import spola` registers it."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from spola.exchange import Exchange
from spola.models.expert_layer import ExpertLayer, expert_layer


def implementation(experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> ExpertLayer:
    """transformers calls this for each experts module, once it has cut its weights, and wraps the result. Collective.

    The ranks of `tp_mesh` hold the same batch.
    """
    if (layer := expert_layer(experts)) is None or any(weight.itemsize < 2 for weight in experts.parameters()):
        raise ValueError(
            f"ep_implementation is 'spola', but {type(experts).__name__} is quantised or has a forward of its own. "
            "Use the model's bfloat16 release, or ep_implementation='all_to_all'."
        )
    layer.connect(Exchange(layer.num_experts, ep_mesh.get_group()), ep_mesh, tp_mesh.get_group())
    return layer
