import json
import os
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from spola.fleet import job
from spola.fleet.host_collectives import barrier_worker, util
from spola.fleet.job import PaddleCloudRoleMaker, UserDefinedRoleMaker
from spola.group.join import meet, own_gpu
from spola.group.launchers import Place, Role
from tests.fleet.jobs import free_ports, launched, server_variables

SLURM = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 3, "SLURM_LOCALID": 1, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}
PADDLE = {"PADDLE_TRAINER_ID": 2, "PADDLE_TRAINER_ENDPOINTS": "a:1, b:1,b:2,\r"}
TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "MASTER_ADDR": "a", "MASTER_PORT": 5}
WORKER, SERVER = server_variables(1, 2, [7, 8]), server_variables(3, 2, [7, 8])
ENDPOINTS = ("127.0.0.1:7", "127.0.0.1:8")


def place_from(variables):
    with launched(variables):
        return PaddleCloudRoleMaker()._place()


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, Place()),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, Place()),
        (SLURM | {"SLURM_STEP_NODELIST": "r[1-2]n[007-9,12],x"}, Place(Role.WORKER, 3, 4, (), (), 1, "r1n007:20707")),
        (SLURM | {"SLURM_STEP_NUM_NODES": 1}, Place(Role.WORKER, 3, 4, (), (), 1, "127.0.0.1:20707")),
        (SLURM | {"MASTER_ADDR": "head", "MASTER_PORT": 9}, Place(Role.WORKER, 3, 4, (), (), 1, "head:9")),
        (SLURM | TORCHRUN, Place(Role.WORKER, 1, 2, (), (), 1, None)),
        (SLURM | PADDLE, Place(Role.WORKER, 2, 3, ("a:1", "b:1", "b:2"), (), 1, "a:1")),
        (WORKER, Place(Role.WORKER, 1, 2, (), ENDPOINTS, 0, ENDPOINTS[0])),
        (SERVER, Place(Role.SERVER, 1, 2, (), ENDPOINTS, 0, ENDPOINTS[0])),
    ],
)
def test_each_launchers_variables_give_the_place(variables, place):
    assert place_from(variables) == place


@pytest.mark.parametrize("variables", [TORCHRUN, PADDLE, WORKER, SERVER, SLURM | {"SLURM_STEP_NODELIST": "n1"}])
def test_a_missing_or_malformed_variable_is_named(variables):
    for name in variables.keys() - {"LOCAL_RANK", "SLURM_LOCALID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"}:
        with pytest.raises(ValueError, match=f"{name} is not set"):
            place_from({other: value for other, value in variables.items() if other != name})
    for name in variables.keys() - {"MASTER_ADDR", "SLURM_STEP_NODELIST"}:
        with pytest.raises(ValueError, match=f"{name}.*-1"):
            place_from(variables | {name: -1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"current_id": 2, "worker_endpoints": ["a:1", "a:2"]}, "current_id is '2'.*0 to 1"),
        ({"current_id": 0, "worker_num": 2}, "nowhere to meet"),
        ({"current_id": 0}, "number of workers is unknown"),
        ({"current_id": 0, "worker_num": 3, "worker_endpoints": ["a:1"]}, "worker_num is 3"),
        ({"current_id": 0, "worker_num": 1, "role": Role.SERVER}, "server_endpoints is empty"),
        ({"current_id": 0, "worker_num": 1, "role": "server"}, "Role.WORKER or Role.SERVER"),
        ({"current_id": 0, "worker_num": 1, "server_endpoints": ["a:1", "a:1"]}, "a:1 twice"),
        ({"current_id": 0, "worker_num": 1, "server_endpoints": ["a:1 a:2"]}, "must be host:port"),
    ],
)
def test_a_user_defined_role_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        UserDefinedRoleMaker(**arguments)


def test_without_variables_the_process_is_a_world_of_one():
    with launched({}):
        with pytest.raises(RuntimeError, match=r"call fleet.init\(\) first"):
            job.worker_num()
        job.enter()
        barrier_worker()
        assert (job.worker_num(), job.is_first_worker(), dist.is_initialized()) == (1, True, False)
        assert util.all_reduce([1, 2], comm_world="all").tolist() == [1, 2]
        assert util.all_gather("only") == ["only"]


def test_each_worker_gets_a_gpu_of_its_own_or_an_error():
    with launched({}):
        assert [own_gpu(3, count) for count in (1, 4)] == [0, 3]
        with pytest.raises(ValueError, match="local rank 3 has none: this host has 2"):
            own_gpu(3, 2)
    with launched({"LOCAL_WORLD_SIZE": 2}), pytest.raises(ValueError, match="local rank 1 has none"):
        own_gpu(1, 1)


def test_file_shards_are_paddles(monkeypatch):
    for case in json.loads((Path(__file__).parent / "samples/get_file_shard.json").read_text())["cases"]:
        for index, shard in enumerate(case["shards"]):
            monkeypatch.setattr(job, "_job", job.Job(Place(index=index, workers=case["workers"]), None))
            assert util.get_file_shard(case["files"]) == shard


@pytest.fixture
def ports():
    return free_ports(4)


@pytest.mark.ranks(4, backend=None)
@pytest.mark.parametrize("launcher", ["torchrun", "paddle", "slurm", "user"])
def test_workers_meet_under_each_launcher(launcher, ports):
    rank, endpoints = int(os.environ["RANK"]), [f"127.0.0.1:{port}" for port in ports]
    variables = {
        "torchrun": {"RANK": rank, "WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ports[0]},
        "paddle": {"PADDLE_TRAINER_ID": rank, "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)},
        "slurm": SLURM | {"SLURM_PROCID": rank, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": ports[0]},
        "user": {},
    }[launcher]
    with launched(variables):
        if launcher == "torchrun":  # Its agent holds the store.
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            listener = socket.create_server(("127.0.0.1", ports[0])).detach() if rank == 0 else None
            _agent = dist.TCPStore("127.0.0.1", ports[0], None, rank == 0, master_listen_fd=listener)
        job.enter(UserDefinedRoleMaker(current_id=rank, worker_endpoints=endpoints) if launcher == "user" else None)
        assert (job.worker_index(), job.worker_num(), dist.get_rank(), dist.get_backend()) == (rank, 4, rank, "spola")
        assert job.worker_endpoints(to_string=True) == (",".join(endpoints) if launcher in ("paddle", "user") else "")
        listening = [line.split()[1:4:2] for line in Path("/proc/net/tcp").read_text().splitlines()]
        assert [f"0100007F:{ports[0]:04X}", "0A"] in listening
        assert util.all_gather(rank) == [0, 1, 2, 3]


@pytest.mark.ranks(4, backend=None)
def test_util_spans_workers_servers_or_all(ports):
    rank = int(os.environ["RANK"])
    with launched(server_variables(rank, 2, ports[:2])):
        job.enter()
        ours, theirs = ("worker", "server") if rank < 2 else ("server", "worker")
        assert (job.is_server(), job.server_num(), dist.get_world_size()) == (rank >= 2, 2, 2)
        assert util.all_reduce(rank, comm_world=ours) == (1 if rank < 2 else 5)
        assert util.all_gather(rank, comm_world="all") == [0, 1, 2, 3]
        with pytest.raises(ValueError, match=f"this process is a {ours}"):
            util.barrier(theirs)


@pytest.mark.parametrize(("changes", "message"), [({}, "Two processes .* worker 1"), ({"workers": 3}, "counts 3")])
def test_processes_that_contradict_each_other_are_told(changes, message, ports):
    with launched({}):
        _stores = [meet(Place(index=index, workers=2, meeting=f"127.0.0.1:{ports[0]}")) for index in (0, 1)]
        with pytest.raises(ValueError, match=message):
            meet(Place(**{"index": 1, "workers": 2} | changes, meeting=f"127.0.0.1:{ports[0]}"))


@pytest.mark.ranks(3)
@pytest.mark.ranks(3, backend="spola")
def test_util_communicates_on_the_users_own_group():
    job.enter()
    rank = job.worker_index()
    values = np.arange(6, dtype=np.float32).reshape(2, 3).T * (rank - 1.5)
    everyone = np.stack([np.arange(6, dtype=np.float32).reshape(2, 3).T * (peer - 1.5) for peer in range(3)])
    for mode in ("sum", "min", "max"):
        np.testing.assert_array_equal(util.all_reduce(values, mode), getattr(everyone, mode)(0), strict=True)
    np.testing.assert_array_equal(values, everyone[rank])
    assert util.all_reduce([0, 0.25, torch.tensor(0.5, requires_grad=True)][rank]) == 0.75
    assert util.all_reduce(rank > 0) == 2
    assert [part.tolist() for part in util.all_gather(list(range(rank)))] == [[], [0], [0, 1]]
    with pytest.raises(ValueError, match=r"shape \[1\], sum\), but rank 2 called util.barrier"):
        util.all_reduce([1]) if rank < 2 else util.barrier()
    with pytest.raises(ValueError, match="process group says rank"):
        job.enter(UserDefinedRoleMaker(current_id=0, worker_num=1))
