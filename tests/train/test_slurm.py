"""`srun spola train`, by the variables that srun gives its tasks."""

from multiprocessing import get_context
from unittest import mock

import pytest
import torch

from spola.group import join
from spola.group.launchers import launched_place
from spola.launch import choose_devices
from tests.fleet.jobs import free_ports, launched


def task(rank, tasks, port=1):
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": 1, "SLURM_JOB_ID": 7, "MASTER_PORT": port}
    return launched(step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})


def test_sruns_tasks_are_the_ranks_of_one_run(runs, tmp_path):
    def run(rank):
        torch.set_num_threads(1)  # As if srun had bound the task to one core. The number of threads orders the sums.
        with task(rank, 3, port):
            runs.train(steps=3)

    (port,) = free_ports(1)
    processes = [get_context("fork").Process(target=run, args=(rank,)) for rank in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert runs.column("ranks") == [3, 3, 3]
    with mock.patch("os.sched_getaffinity", return_value={0, 1, 2}):
        runs.assert_same_as(runs.elsewhere(tmp_path / "local").train(steps=3, ranks=3))


@pytest.mark.parametrize(("visible", "expected"), [(1, 0), (4, 3)])
def test_a_task_takes_the_one_gpu_that_it_is_shown_or_that_of_its_local_rank(visible, expected):
    with task(3, 4), mock.patch.multiple(torch.cuda, device_count=lambda: visible, set_device=mock.DEFAULT) as cuda:
        devices = choose_devices("auto", None)
        join.join(devices.place, None, devices.backend)
    assert (devices.type, devices.ranks, devices.place.index) == ("cuda", 4, 3)
    cuda["set_device"].assert_called_once_with(expected)


def test_a_single_task_starts_its_own_ranks():
    with task(0, 1):
        assert (launched_place(), choose_devices("cpu", 3).ranks) == (None, 3)
