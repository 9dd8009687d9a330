"""Where this process stands in its job, by the variables of torchrun, Slurm's srun or Paddle's launcher."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

_PADDLE_ROLES = ("TRAINER", "PSERVER")
_SLURM_PORTS = range(20000, 30000)  # Below the ports that Linux hands out by itself.


class Role(IntEnum):
    """A worker trains; a server holds a part of each `SparseEmbedding` table."""

    WORKER = 1
    SERVER = 2


@dataclass(frozen=True)
class Place:
    """Where a process stands. The default is the only worker of a job without servers."""

    role: Role = Role.WORKER
    index: int = 0
    """Among the processes of its role."""
    workers: int = 1
    worker_endpoints: tuple[str, ...] = ()
    server_endpoints: tuple[str, ...] = ()
    local_rank: int = 0
    meeting: str | None = None
    """The host:port on which the first server, or else the first worker, listens. None leaves it to torch."""

    @property
    def servers(self) -> int:
        return len(self.server_endpoints)

    @property
    def peers(self) -> int:
        """The number of processes that have its role."""
        return self.workers if self.role == Role.WORKER else self.servers

    @property
    def rank(self) -> int:
        """Among all processes, of which the workers come first."""
        return self.index + (self.workers if self.role == Role.SERVER else 0)


def torchrun_place() -> Place | None:
    return _from_torchrun() if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def is_restarted_on_failure() -> bool:
    """Whether torchrun starts the job again if a rank fails."""
    return _count("TORCHELASTIC_MAX_RESTARTS", default=0) > 0


def launched_place() -> Place | None:
    """This worker's place, or None if no launcher has started it as one of a job's ranks."""
    if place := torchrun_place():
        return place
    if _any_set("PADDLE_TRAINER_ID", "PADDLE_TRAINER_ENDPOINTS"):
        return _from_paddle()
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process. Only srun sets the step's variables.
    return _from_slurm() if _count("SLURM_STEP_NUM_TASKS", default=1, least=1) > 1 else None


def fleet_place(is_collective: bool) -> Place:
    if not is_collective and _any_set("PADDLE_PSERVERS_IP_PORT_LIST", "TRAINING_ROLE"):
        return _from_paddle_servers()
    return _from_torchrun() if _any_set("RANK", "WORLD_SIZE") else launched_place() or Place()


def address(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def _from_torchrun() -> Place:
    size = _count("WORLD_SIZE", least=1)
    rank = _count("RANK", below=size)
    if size > 1:
        _variable("MASTER_ADDR")
        _count("MASTER_PORT", below=65536)
    return Place(index=rank, workers=size, local_rank=_count("LOCAL_RANK", default=0))


def _from_paddle() -> Place:
    workers = read_endpoints("PADDLE_TRAINER_ENDPOINTS", _variable("PADDLE_TRAINER_ENDPOINTS"))
    index = _count("PADDLE_TRAINER_ID", below=len(workers))
    if (current := _variable("PADDLE_CURRENT_ENDPOINT", workers[index])) != workers[index]:
        raise ValueError(
            f"PADDLE_CURRENT_ENDPOINT is {current}, but PADDLE_TRAINER_ID is {index}, and that entry of "
            f"PADDLE_TRAINER_ENDPOINTS is {workers[index]}."
        )
    local = _count("PADDLE_RANK_IN_NODE", default=place_on_host(workers, index))
    return Place(Role.WORKER, index, len(workers), workers, (), local, workers[0])


def _from_paddle_servers() -> Place:
    servers = read_endpoints("PADDLE_PSERVERS_IP_PORT_LIST", _variable("PADDLE_PSERVERS_IP_PORT_LIST"))
    count = _count("PADDLE_TRAINERS_NUM", least=1)
    workers = read_endpoints("PADDLE_TRAINER_ENDPOINTS", _variable("PADDLE_TRAINER_ENDPOINTS", ""))
    if (role := _variable("TRAINING_ROLE")).upper() not in _PADDLE_ROLES:
        raise ValueError(f"TRAINING_ROLE is {role!r}, but it must be {' or '.join(_PADDLE_ROLES)}.")
    if role.upper() == "TRAINER":
        index = _count("PADDLE_TRAINER_ID", below=count)
        local = _count("PADDLE_RANK_IN_NODE", default=place_on_host(workers, index))
        return Place(Role.WORKER, index, count, workers, servers, local, servers[0])
    ours = _variable("POD_IP").strip("[]"), _count("PADDLE_PORT", below=65536)
    if ours not in (addresses := [address(server) for server in servers]):
        raise ValueError(
            f"POD_IP:PADDLE_PORT is {ours[0]}:{ours[1]}, which is not in PADDLE_PSERVERS_IP_PORT_LIST "
            f"({','.join(servers)})."
        )
    return Place(Role.SERVER, addresses.index(ours), count, workers, servers, 0, servers[0])


def _from_slurm() -> Place:
    size = _count("SLURM_STEP_NUM_TASKS", least=1)
    alone = _count("SLURM_STEP_NUM_NODES", default=0) == 1
    host = _variable("MASTER_ADDR", "") or ("127.0.0.1" if alone else _first_node(_variable("SLURM_STEP_NODELIST")))
    # Jobs with neighbouring ids, and the steps of one job, may share a node.
    spread = _count("SLURM_JOB_ID") * 101 + _count("SLURM_STEP_ID", default=0)
    port = _count("MASTER_PORT", default=_SLURM_PORTS[spread % len(_SLURM_PORTS)], below=65536)
    index, local = _count("SLURM_PROCID", below=size), _count("SLURM_LOCALID", default=0)
    return Place(index=index, workers=size, local_rank=local, meeting=f"{host}:{port}")


def _first_node(nodes: str) -> str:
    """Of a list such as rack[1-2]-n[007-012,20],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def place_on_host(endpoints: Sequence[str], index: int) -> int:
    hosts = [address(endpoint)[0] for endpoint in endpoints]
    return hosts[:index].count(hosts[index]) if index < len(hosts) else 0


def _any_set(*names: str) -> bool:
    return any(_variable(name, "") for name in names)


def _variable(name: str, default: str | None = None) -> str:
    value = os.environ.get(name, "").strip() or default
    if value is None:
        raise ValueError(f"The variable {name} is not set, but the launcher's other variables call for it.")
    return value


def _count(name: str, *, default: int | None = None, least: int = 0, below: int | None = None) -> int:
    return read_number(name, _variable(name, None if default is None else str(default)), least=least, below=below)


def read_number(name: str, text: str, *, least: int = 0, below: int | None = None) -> int:
    if not text.isdecimal() or int(text) < least or (below is not None and int(text) >= below):
        span = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise ValueError(f"{name} is {text!r}, but it must be a whole number {span}.")
    return int(text)


def read_endpoints(name: str, given: Sequence[str] | str) -> tuple[str, ...]:
    endpoints = tuple(filter(None, map(str.strip, given.split(",") if isinstance(given, str) else given)))
    if given and not endpoints:
        raise ValueError(f"{name} is {given!r}, but it must list host:port, with commas between.")
    for endpoint in endpoints:
        if not re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):\d+", endpoint) or not 0 < address(endpoint)[1] < 65536:
            raise ValueError(f"{name} holds {endpoint!r}, but each entry must be host:port, such as 10.0.0.1:6170.")
    if len(set(endpoints)) < len(endpoints):
        twice = next(endpoint for endpoint in endpoints if endpoints.count(endpoint) > 1)
        raise ValueError(f"{name} holds {twice} twice, but each process needs an endpoint of its own.")
    return endpoints
