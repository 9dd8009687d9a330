"""The job that this process has joined: its process groups, and who is who."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from spola.backend.group import Group
from spola.fleet.roles import PaddleCloudRoleMaker, RoleMaker
from spola.group.join import ON_CPUS, ON_GPUS, join, meet
from spola.group.launchers import Place, Role
from spola.group.rendezvous import team_from_store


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
