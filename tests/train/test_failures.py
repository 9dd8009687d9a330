import contextlib
import os
import random
import re
import resource
import signal
import statistics
import time
from datetime import timedelta
from multiprocessing import get_context

import pytest
import torch
import torch.distributed as dist
import torch.distributed.run as torchrun

from tests.test_launch import is_running, wait_until
from tests.train.runs import BATCH, STEPS, Runs, children


def kill_soon(runs, chance, seconds_a_step):
    """Starts a sitting and kills one of its processes: while it loads, or in a step or save that is new to the run."""
    logged, process = runs.steps_logged(), runs.start()
    wait_until(lambda: children(process.pid))
    if chance.random() < 0.8:
        wait_until(lambda: runs.steps_logged() > logged)
    time.sleep(chance.uniform(0, 2 * seconds_a_step))
    ranks = children(process.pid)
    with contextlib.suppress(ProcessLookupError):
        os.kill(chance.choice([process.pid, *ranks]), signal.SIGKILL)
    process.join()
    wait_until(lambda: not any(map(is_running, ranks)))


@pytest.mark.long
def test_sigkill_at_any_moment_loses_only_the_steps_since_the_last_checkpoint(inputs, tmp_path, capfd):
    whole, killed = (Runs(inputs, tmp_path / name, steps=24, save_every=1, keep=2) for name in ("whole", "killed"))
    whole.train()
    seconds_a_step = BATCH * 8 / statistics.median(whole.column("tokens_per_s"))
    chance, saved, torn_saves = random.Random(0), 0, 0
    while killed.steps_logged() < 24:
        capfd.readouterr()
        kill_soon(killed, chance, seconds_a_step)
        said = capfd.readouterr().err
        assert re.findall(r"Resumed from step (\d+)", said) in ([], [str(saved)])
        assert not (saved and "starts at step 1" in said)
        before, saved = saved, max(killed.saved_steps(), default=0)
        assert saved >= max(before, killed.steps_logged() - 2)  # One save may be in flight, and one step not yet in it.
        torn_saves += len(list(killed.out.glob("checkpoints/*/"))) > len(killed.saved_steps())
    killed.train().assert_same_as(whole)
    assert torn_saves, "some kill must have landed in a save"


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.long
def test_a_full_disk_on_one_rank_stops_the_run_and_spoils_nothing(runs, unbroken, before_step, rank):
    def fill_disk(trainer):
        if trainer.mesh.data_rank == rank:
            # Less than a rank's part of a checkpoint. Unlike a full disk, it also limits the store, which is in memory.
            resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 10, 64 << 10))

    runs.train(stop_after=2)
    undo = before_step(1, fill_disk)
    with pytest.raises(SystemExit, match="File too large") as failure:
        runs.train(save_every=2, keep=1)
    assert "Traceback" not in str(failure.value)
    assert runs.saved_steps() == [2]
    undo()
    runs.train().assert_same_as(unbroken)


def hold(runs, before_step, nth):
    """Starts a run whose ranks pause before a step. Gives it, and a function that lets them go on."""
    gate = runs.out.with_name("gate")
    undo = before_step(nth, lambda _: wait_until(gate.exists))
    process = runs.start()
    undo()
    wait_until(lambda: runs.steps_logged() == nth - 1)
    return process, gate.touch


@pytest.mark.parametrize(
    ("number", "whom"), [(signal.SIGTERM, slice(0, 1)), (signal.SIGTERM, slice(2, 3)), (signal.SIGINT, slice(0, 3))]
)
@pytest.mark.long
def test_on_a_signal_the_ranks_agree_on_a_last_step_and_save_it(runs, unbroken, before_step, capfd, number, whom):
    """The signal reaches the command, one rank alone, or all of them as Ctrl-C does."""
    process, release = hold(runs, before_step, 3)
    for pid in [process.pid, *children(process.pid)][whom]:
        os.kill(pid, number)
    time.sleep(0.1)
    release()
    process.join()
    assert process.exitcode == 128 + number
    assert runs.saved_steps() == [runs.steps_logged()] < [STEPS]
    assert "Traceback" not in capfd.readouterr().err
    runs.train().assert_same_as(unbroken)


def test_a_second_live_run_on_the_same_folder_is_refused(runs, unbroken, before_step):
    process, release = hold(runs, before_step, 3)
    with pytest.raises(SystemExit, match=f"in use by another run .process {children(process.pid)[0]} "):
        runs.train()
    release()
    process.join()
    runs.assert_same_as(unbroken)


def test_nothing_is_saved_after_a_peer_has_died(runs, before_step):
    def die(trainer):
        os.kill(os.getpid(), signal.SIGKILL if trainer.mesh.data_rank == 1 else signal.SIGTERM)

    before_step(3, die)
    with pytest.raises(SystemExit, match="Rank 1 was killed by SIGKILL"):
        runs.train()
    assert runs.saved_steps() == []


@pytest.mark.parametrize("what", ["loss", "norm"])
def test_a_step_that_is_not_finite_stops_the_run_unsaved_and_names_its_samples(runs, unbroken, before_step, what):
    def spoil(trainer):
        weight = trainer.model.model.layers[0].mlp.gate.weight
        if trainer.mesh.data_rank == 1 and what == "loss":
            weight.data.fill_(float("nan"))
        elif trainer.mesh.data_rank == 1:
            weight.register_hook(lambda gradient: gradient / 0)

    before_step(3, spoil)
    with pytest.raises(SystemExit, match="Step 3 is not finite") as failure:
        runs.train(save_every=1)
    assert str(unbroken.column("samples")[2]) in str(failure.value)
    assert runs.saved_steps() == runs.column("step") == [1, 2]


@pytest.mark.long
@pytest.mark.parametrize(
    ("stall", "why", "layout"),
    [
        (lambda: signal.raise_signal(signal.SIGSTOP), "does not answer", {}),
        (lambda: time.sleep(100), "is still in tests.train.test_failures.<lambda>", {"ranks": 3, "expert_parallel": 1}),
    ],
)
def test_a_late_rank_is_named_early_and_ends_the_run_at_the_timeout(
    runs, before_step, monkeypatch, capfd, stall, why, layout
):
    def stall_rank_1(trainer):
        for group in {dist.group.WORLD, trainer.mesh.data, *trainer.mesh.experts.get_all_groups()}:
            assert group.timeout == 100
            group.set_timeout(timedelta(seconds=3))  # Starting may take longer than that on a busy machine.
        if trainer.mesh.data_rank == 1:
            stall()

    monkeypatch.setattr("spola.launch.local.NOTICE_SECONDS", 1)
    before_step(2, stall_rank_1)
    with pytest.raises(SystemExit, match=r"timed out after 3 s .*rank 1 is late"):
        runs.train(timeout=100, **layout)
    assert re.search(rf"waiting for 1 s in step 2:\n  rank 1 \(process \d+ on .*\) {why}.*\nA", capfd.readouterr().err)


def test_a_step_that_is_slow_on_every_rank_is_no_stall(runs, before_step, monkeypatch, capfd):
    monkeypatch.setattr("spola.launch.local.NOTICE_SECONDS", 1)
    before_step(2, lambda _: time.sleep(1.6))
    runs.train(steps=2)
    assert "in step 2" not in capfd.readouterr().err


def test_running_out_of_memory_names_the_flags_that_help(runs, before_step):
    before_step(1, lambda _: torch.empty(1 << 58))
    with pytest.raises(SystemExit, match=r"^Rank . ran out of memory .*--micro-batch.*--recompute.*--dry-run.*$"):
        runs.train()


def under_torchrun(words, folder, restarts):
    """torchrun itself, told to fork its ranks so that they need not import anything."""
    (folder / "script.py").write_text("from spola.cli import main\nmain()\n")
    options = f"--nproc-per-node=2 --max-restarts={restarts} --start-method=fork --local-addr=127.0.0.1"
    options += " --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --run-path"

    def agent():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        torchrun.main([*options.split(), str(folder / "script.py"), *words])

    process = get_context("fork").Process(target=agent)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.long
def test_under_torchrun_a_job_that_loses_a_rank_goes_on_by_itself(runs, unbroken, before_step, tmp_path, capfd):
    def die_once(trainer):
        if trainer.mesh.data_rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)

    before_step(6, die_once)
    assert under_torchrun(runs.words(save_every=2), tmp_path, restarts=1) == 0
    runs.assert_same_as(unbroken)
    printed = capfd.readouterr()
    assert "Resumed from step" in printed.err
    assert printed.out.count("Finished") == 1


def test_under_torchrun_bad_input_is_one_message(runs, tmp_path, capfd):
    assert under_torchrun(runs.words(expert_parallel=3), tmp_path, restarts=0) != 0
    assert capfd.readouterr().err.count("must divide the 2 ranks") == 1
