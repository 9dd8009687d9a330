"""The interface of PaddlePaddle's Fleet, for PyTorch models."""

from spola.fleet.dataset import QueueDataset
from spola.fleet.embedding import SparseEmbedding
from spola.fleet.fs import FileSystem, HDFSClient, LocalFS
from spola.fleet.host_collectives import barrier_worker, util
from spola.fleet.job import (
    PaddleCloudRoleMaker,
    UserDefinedRoleMaker,
    is_first_worker,
    is_server,
    is_worker,
    local_rank,
    server_endpoints,
    server_index,
    server_num,
    worker_endpoints,
    worker_index,
    worker_num,
)
from spola.fleet.model import distributed_model, load_model
from spola.fleet.multislot import Bags, Slot
from spola.fleet.optimizer import DistributedOptimizer, distributed_optimizer
from spola.fleet.servers import init_server, init_worker, run_server, save_tables, stop_worker
from spola.fleet.state import data_index, data_num, device, init, loss_scale
from spola.group.launchers import Role
from spola.strategy.strategy import DistributedStrategy

__all__ = [
    "Bags",
    "DistributedOptimizer",
    "DistributedStrategy",
    "FileSystem",
    "HDFSClient",
    "LocalFS",
    "PaddleCloudRoleMaker",
    "QueueDataset",
    "Role",
    "Slot",
    "SparseEmbedding",
    "UserDefinedRoleMaker",
    "barrier_worker",
    "data_index",
    "data_num",
    "device",
    "distributed_model",
    "distributed_optimizer",
    "init",
    "init_server",
    "init_worker",
    "is_first_worker",
    "is_server",
    "is_worker",
    "load_model",
    "local_rank",
    "loss_scale",
    "run_server",
    "save_tables",
    "server_endpoints",
    "server_index",
    "server_num",
    "stop_worker",
    "util",
    "worker_endpoints",
    "worker_index",
    "worker_num",
]
