"""The job that this process has joined: its role, its process groups, and who is who."""

import atexit
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from spola.backend.group import Group
from spola.group.join import ON_CPUS, ON_GPUS, join, meet, team_from_store
from spola.group.launchers import Place, Role, fleet_place, place_on_host, read_endpoints, read_number


class PaddleCloudRoleMaker:
    """Reads the role from the environment when `fleet.init` runs.

    Paddle's server variables come first, unless `is_collective` is set; then torchrun's, Paddle's collective ones and
    those of Slurm's srun. With none of them, the process is a world of one.

    Example:
        from spola import fleet

        fleet.init(fleet.PaddleCloudRoleMaker(is_collective=True))
        print(f"worker {fleet.worker_index()} of {fleet.worker_num()}")
    """

    def __init__(self, is_collective: bool = False) -> None:
        self._is_collective = is_collective

    def _place(self) -> Place:
        return fleet_place(self._is_collective)


class UserDefinedRoleMaker:
    """A role given in code. Every process gives the same counts and endpoints (host:port), and its own id.

    The processes meet at the first server's endpoint, or without servers at the first worker's.

    Example:
        from spola import fleet

        role = fleet.UserDefinedRoleMaker(
            is_collective=True, current_id=dist.get_rank(), worker_endpoints=["127.0.0.1:6170", "127.0.0.1:6171"]
        )
        fleet.init(role)
    """

    def __init__(
        self,
        is_collective: bool = False,
        *,
        current_id: int,
        role: Role = Role.WORKER,
        worker_num: int | None = None,
        server_endpoints: Sequence[str] | str = (),
        worker_endpoints: Sequence[str] | str = (),
    ) -> None:
        servers = read_endpoints("server_endpoints", server_endpoints)
        workers = read_endpoints("worker_endpoints", worker_endpoints)
        if role not in tuple(Role):
            raise ValueError(f"role is {role!r}, but it must be Role.WORKER or Role.SERVER.")
        if is_collective and servers:
            raise ValueError("A collective job has no servers: leave out is_collective or server_endpoints.")
        if role == Role.SERVER and not servers:
            raise ValueError("The role is Role.SERVER, but server_endpoints is empty: list every server's host:port.")
        if worker_num is None and not workers:
            raise ValueError("Neither worker_num nor worker_endpoints is given, so the number of workers is unknown.")
        count = len(workers) if worker_num is None else read_number("worker_num", str(worker_num), least=1)
        if workers and count != len(workers):
            raise ValueError(f"worker_num is {count}, but worker_endpoints lists {len(workers)}: make them agree.")
        if count > 1 and not servers and not workers:
            raise ValueError(f"The {count} workers have nowhere to meet: list their host:port in worker_endpoints.")
        index = read_number("current_id", str(current_id), below=len(servers) if role == Role.SERVER else count)
        local = place_on_host(workers, index) if role == Role.WORKER else 0
        self._given = Place(Role(role), index, count, workers, servers, local, next(iter(servers + workers), None))

    def _place(self) -> Place:
        return self._given


RoleMaker = PaddleCloudRoleMaker | UserDefinedRoleMaker


@dataclass(frozen=True)
class Job:
    """The default process group holds the processes of this one's role. A job of one process has none."""

    place: Place
    group: dist.ProcessGroup | None
    everyone: Group | None = None
    """Workers, then servers. None without servers."""


_job: Job | None = None


def enter(role_maker: RoleMaker | None = None, is_collective: bool = False) -> None:
    """Collective: meets the other processes, and makes the default process group unless there is one."""
    global _job
    if role_maker is not None and not isinstance(role_maker, RoleMaker):
        raise ValueError(
            f"role_maker is {role_maker!r}, but it must be a PaddleCloudRoleMaker or UserDefinedRoleMaker."
        )
    role_maker = role_maker or PaddleCloudRoleMaker(is_collective)
    if _job is not None and _job.everyone is not None and _job.group is dist.group.WORLD:
        return
    if dist.is_initialized():
        _job = Job(_place_in_group(role_maker), dist.group.WORLD)
        return
    place, everyone = role_maker._place(), None
    store = meet(place) if place.workers + place.servers > 1 else None
    if store is not None and place.servers:
        ranks, seconds = range(place.workers + place.servers), dist.default_pg_timeout.total_seconds()
        everyone = Group(team_from_store(dist.PrefixStore("everyone", store), place.rank, ranks, seconds))
    join(place, store, ON_GPUS if place.role == Role.WORKER and torch.cuda.is_available() else ON_CPUS)
    if everyone is not None:
        everyone.barrier().wait()  # The store must outlast everybody's use of it.
    _job = Job(place, dist.group.WORLD, everyone)
    if store is not None and everyone is None and torch.cuda.is_available():
        # A thread of Gloo's that has yet to let go of its last tensors would abort the exit. Destroying the group here
        # could wait for ever for NCCL.
        atexit.register(time.sleep, 0.1)


def leave() -> None:
    """Ends the process groups of the job, so that the process can join another."""
    global _job
    job, _job = _job, None
    if job is not None and job.everyone is not None:
        job.everyone.shutdown()
    if dist.is_initialized():
        dist.destroy_process_group()


def current() -> Job:
    if _job is None:
        raise RuntimeError("This process has no role yet: call fleet.init() first.")
    return _job


def _place_in_group(role_maker: RoleMaker) -> Place:
    """The group that the user made has the last word on ranks, whatever the environment says or lacks."""
    rank, size = dist.get_rank(), dist.get_world_size()
    try:
        place = role_maker._place()
    except ValueError:
        place = Place()
    if place.servers:
        raise ValueError("A job with servers makes its own process groups: leave out init_process_group.")
    if (place.index, place.workers) == (rank, size):
        return place
    if not isinstance(role_maker, PaddleCloudRoleMaker):
        raise ValueError(
            f"The role maker says worker {place.index} of {place.workers}, but the process group says rank {rank} of "
            f"{size}. Make them agree, or leave one out."
        )
    local = os.environ.get("LOCAL_RANK", "")
    return Place(index=rank, workers=size, local_rank=int(local) if local.isdecimal() else 0)


def has_servers() -> bool:
    return current().place.servers > 0


def is_worker() -> bool:
    """Whether this process trains."""
    return current().place.role == Role.WORKER


def is_server() -> bool:
    """Whether this process holds tables."""
    return current().place.role == Role.SERVER


def is_first_worker() -> bool:
    """Whether this is worker 0."""
    return is_worker() and worker_index() == 0


def worker_index() -> int:
    """This worker's number, from 0, which is also its rank in the default group. On a server, the server's."""
    return current().place.index


def server_index() -> int:
    """This server's number, from 0. On a worker, the worker's."""
    return current().place.index


def worker_num() -> int:
    """The number of workers."""
    return current().place.workers


def server_num() -> int:
    """The number of servers."""
    return current().place.servers


def local_rank() -> int:
    """This worker's number among those of its host."""
    return current().place.local_rank


def worker_endpoints(to_string: bool = False) -> list[str] | str:
    """Each worker's host:port, with `to_string` joined by commas. Empty under torchrun and Slurm, which give none."""
    return _listed(current().place.worker_endpoints, to_string)


def server_endpoints(to_string: bool = False) -> list[str] | str:
    """Each server's host:port, with `to_string` joined by commas."""
    return _listed(current().place.server_endpoints, to_string)


def _listed(endpoints: tuple[str, ...], to_string: bool) -> list[str] | str:
    return ",".join(endpoints) if to_string else list(endpoints)
