"""The interface of PaddlePaddle's Fleet, for PyTorch models."""

import inspect

from spola.fleet.dataset import QueueDataset as QueueDataset
from spola.fleet.embedding import SparseEmbedding as SparseEmbedding
from spola.fleet.fs import FileSystem as FileSystem, HDFSClient as HDFSClient, LocalFS as LocalFS
from spola.fleet.host_collectives import barrier_worker as barrier_worker, util as util
from spola.fleet.job import (
    PaddleCloudRoleMaker as PaddleCloudRoleMaker,
    UserDefinedRoleMaker as UserDefinedRoleMaker,
    is_first_worker as is_first_worker,
    is_server as is_server,
    is_worker as is_worker,
    local_rank as local_rank,
    server_endpoints as server_endpoints,
    server_index as server_index,
    server_num as server_num,
    worker_endpoints as worker_endpoints,
    worker_index as worker_index,
    worker_num as worker_num,
)
from spola.fleet.micro_batches import forward_backward as forward_backward, own_parameters as own_parameters
from spola.fleet.model import distributed_model as distributed_model, load_model as load_model
from spola.fleet.multislot import Bags as Bags, Slot as Slot
from spola.fleet.optimizer import (
    DistributedOptimizer as DistributedOptimizer,
    distributed_optimizer as distributed_optimizer,
)
from spola.fleet.servers import (
    init_server as init_server,
    init_worker as init_worker,
    run_server as run_server,
    save_tables as save_tables,
    stop_worker as stop_worker,
)
from spola.fleet.state import (
    data_index as data_index,
    data_num as data_num,
    device as device,
    full_tensor as full_tensor,
    init as init,
    loss_scale as loss_scale,
)
from spola.group.launchers import Role as Role
from spola.strategy.strategy import DistributedStrategy as DistributedStrategy

__all__ = [name for name, value in globals().items() if not (name.startswith("_") or inspect.ismodule(value))]
