"""The "spola" backend of torch.distributed, for CPU tensors.

Example:
    import spola

    dist.init_process_group("spola")  # in place of "gloo"
    total = torch.ones(4)
    dist.all_reduce(total)
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Importing torch calls `register`, which must exist by then.
    from torch.distributed import ProcessGroup


def _create(options: Any, _backend_options: object) -> "ProcessGroup":
    import torch.distributed as dist

    from spola.backend.group import Group
    from spola.group.join import team_from_store

    names = options.global_ranks_in_group or list(range(options.group_size))
    arguments = options.store, options.group_rank, names, options.timeout.total_seconds()
    world = dist.group.WORLD  # It knows who has died, which the store does not.
    return Group(team_from_store(*arguments, world.fault) if isinstance(world, Group) else team_from_store(*arguments))


def register() -> None:
    """Makes `init_process_group("spola")` work. `import spola` calls this."""
    from torch.distributed import Backend

    Backend.register_backend("spola", _create, extended_api=True, devices=["cpu"])
