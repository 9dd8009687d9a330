"""Fleet's role makers: a process's place in its job, from its launcher's variables or from the user."""

from collections.abc import Sequence

from spola.group.launchers import (
    Place,
    Role,
    any_set,
    from_paddle_servers,
    from_torchrun,
    launched_place,
    place_on_host,
    read_endpoints,
    read_number,
)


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
        if not self._is_collective and any_set("PADDLE_PSERVERS_IP_PORT_LIST", "TRAINING_ROLE"):
            return from_paddle_servers()
        return from_torchrun() if any_set("RANK", "WORLD_SIZE") else launched_place() or Place()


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
