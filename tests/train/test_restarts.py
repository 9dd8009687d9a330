"""Runs that go on by themselves."""

import os
import signal
import socket
import time
from multiprocessing import get_context
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.run as torchrun

from spola.train import layouts, output
from spola.train.output import Output
from spola.train.step.trainer import Trainer
from tests.fleet.jobs import free_ports, launched
from tests.test_launch import wait_until
from tests.train.runs import Runs, children


@pytest.mark.long
def test_local_ranks_start_again_from_the_last_checkpoint(runs, unbroken, before_step, capfd):
    before_step(4, lambda trainer: trainer.mesh.data_rank and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(SystemExit, match="Rank 1 was killed"):
        runs.train(save_every=0, max_restarts=1)
    assert capfd.readouterr().err.count("Restart 1 of 1.") == 1
    runs.train(save_every=1, max_restarts=9).assert_same_as(unbroken)
    assert "Restart 2 of 9." in capfd.readouterr().err


def test_what_would_only_fail_again_is_not_restarted(runs, capfd):
    with pytest.raises(SystemExit, match="must divide"):
        runs.train(max_restarts=3, expert_parallel=3)
    assert "Restart" not in capfd.readouterr().err
    with pytest.raises(SystemExit, match="would go back to that step again"):
        runs.train(max_restarts=3, resume_from=1)
    with launched({"RANK": 0, "WORLD_SIZE": 1}), pytest.raises(SystemExit, match="Give it to torchrun"):
        runs.train(max_restarts=3)


def as_ranks(runs, count, variables=(), **flags):
    """As a launcher's processes. Gives the time at which each has ended."""
    (port,), (reader, writer) = free_ports(1), get_context("fork").Pipe(duplex=False)

    def run(rank):
        step = {"SLURM_STEP_NUM_TASKS": count, "SLURM_STEP_NUM_NODES": 1, "SLURM_JOB_ID": 7, "MASTER_PORT": port}
        with launched(step | {"SLURM_PROCID": rank} | dict(variables)):
            torch.set_num_threads(1)
            runs.train(**flags)
        writer.send(time.time())

    processes = [get_context("fork").Process(target=run, args=(rank,)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * count
    return [reader.recv() for _ in processes]


def test_no_rank_ends_before_the_export_has(runs, monkeypatch):
    export = Output.export
    monkeypatch.setattr(Output, "export", lambda *args: (time.sleep(1.5), export(*args)))
    assert min(as_ranks(runs, 2, steps=1)) >= (runs.out / "model.step").stat().st_mtime


@pytest.mark.parametrize("flags", [{}, {"expert_parallel": 2}])
def test_a_job_that_restarts_takes_a_layout_that_fits_unless_flags_fix_it(runs, capfd, flags):
    def holds(_, foreseen):
        return foreseen.degrees.sharding == 2

    with mock.patch.object(layouts.Cluster, "holds", holds):
        as_ranks(runs, 2, {"TORCHELASTIC_MAX_RESTARTS": 1}, steps=1, **flags)
    said = capfd.readouterr().err
    assert ("so the run takes --sharding 2" in said) == (not flags)


@pytest.mark.long
def test_under_torchrun_a_run_goes_on_when_a_host_dies_and_grows_when_one_joins(inputs, tmp_path, monkeypatch):
    flags = {"model": inputs / "plain", "from_scratch": None, "optimizer": "sgd", "steps": 200, "save_every": 2}
    unbroken = Runs(inputs, tmp_path / "unbroken", **flags).train(ranks=1, save_every=0)
    runs, step = Runs(inputs, tmp_path / "out", **flags), Trainer.step

    def slow_step(*args):
        (tmp_path / f"rank-{dist.get_rank()}").write_text(os.environ["SPOLA_HOST_ID"])
        time.sleep(0 if (tmp_path / "hurry").exists() else 0.5)
        return step(*args)

    monkeypatch.setattr(Trainer, "step", slow_step)
    monkeypatch.setattr(output, "_BRIEF_CLAIM", 3.0)
    (tmp_path / "script.py").write_text("from spola.cli import main\nmain()\n")
    (port,), hosts = free_ports(1), {}
    options = (
        f"--nnodes=1:2 --max-restarts=3 --start-method=fork --local-addr=127.0.0.1 --rdzv-endpoint=127.0.0.1:{port}"
    )
    options += " --run-path --rdzv-backend=c10d"
    options += " --rdzv-conf=is_host=0,last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=20"

    def serve():
        listener = socket.create_server(("127.0.0.1", port)).detach()
        _store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener)
        signal.pause()

    def agent(name):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", SPOLA_HOST_ID=name, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        torch.set_num_threads(1)
        torchrun.main([*options.split(), str(tmp_path / "script.py"), *runs.words()])

    def start(name, target=agent):
        hosts[name] = get_context("fork").Process(target=target, args=(name,) * (target is agent))
        hosts[name].start()

    def kill(name):
        if (process := hosts.pop(name)).is_alive():
            for pid in [process.pid, *children(process.pid)]:
                os.kill(pid, signal.SIGKILL)
        process.join()

    def await_ranks(count):
        wait_until(lambda: runs.steps_logged() > 3 and runs.column("ranks")[-3:] == [count] * 3, 90)

    try:
        start("store", serve)
        start("a")
        start("b")
        await_ranks(2)
        kill((tmp_path / "rank-0").read_text())
        await_ranks(1)
        (survivor,) = (hosts[name].pid for name in hosts.keys() - {"store"})
        os.kill(survivor, signal.SIGSTOP)  # As on a busy machine. An agent that torchrun drops never hears of a joiner.
        time.sleep(4)
        os.kill(survivor, signal.SIGCONT)
        start("c")
        await_ranks(2)
        (tmp_path / "hurry").touch()
        for name in hosts.keys() - {"store"}:
            hosts[name].join(100)
            assert hosts[name].exitcode == 0
    finally:
        for name in list(hosts):
            kill(name)
    assert runs.column("samples") == unbroken.column("samples")
    assert runs.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-3)
    torch.testing.assert_close(runs.weights(), unbroken.weights(), rtol=0, atol=1e-3)
