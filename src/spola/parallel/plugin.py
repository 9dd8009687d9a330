"""`DistributedConfig(ep_implementation="spola")`, for transformers' own loader. `import spola` registers it."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from spola.exchange import Exchange
from spola.models.expert_layer import holds_experts
from spola.parallel.experts import ParallelExperts


def implementation(experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> ParallelExperts:
    """transformers calls this for each experts module, once it has sharded its weights. Collective.

    The ranks of `tp_mesh` hold the same batch.
    """
    if not holds_experts(experts) or experts.down_proj.dtype.itemsize < 2:
        raise ValueError(
            f"ep_implementation is 'spola', but {type(experts).__name__} is quantised or has a forward of its own. "
            "Use the model's bfloat16 release, or ep_implementation='all_to_all'."
        )
    exchange = Exchange(len(experts.down_proj), ep_mesh.get_group())
    experts.parallel_forward = ParallelExperts(experts, exchange, tp_mesh.get_group())
    forward: ParallelExperts = experts.parallel_forward
    return forward
