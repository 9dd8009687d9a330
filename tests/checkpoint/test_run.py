"""A run's folder: background saves, retention, going back, and what failures cost."""

import errno
import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from spola.checkpoint import (
    CheckpointError,
    Checkpoints,
    load_checkpoint,
    save as save_module,
    save_checkpoint,
    snapshot,
)
from spola.checkpoint.manifest import read_manifest, write_manifest
from spola.storage import Folder
from tests.checkpoint.models import assert_same, flip, on_first_rank, step, trained
from tests.ranks import Ranks


def run(folder, steps, layout="plain", **options):
    """Goes on to step `steps`, saving each one."""
    model, optimizer = trained(0, layout)
    with Checkpoints(folder, **options) as checkpoints:
        resumed = checkpoints.resume(model, optimizer)
        for index in range(resumed.step if resumed else 0, steps):
            step(model, optimizer, index)
            checkpoints.poll()
            checkpoints.save(index + 1, model, optimizer, {"steps": index + 1})


def resume(folder, layout="plain", **options):
    """The step that a new run goes on from, checked against an unbroken run, and what it said."""
    ours, said = trained(0, layout, seed=1), []
    resumed = Checkpoints(folder, notify=said.append).resume(*ours, **options)
    if resumed:
        assert resumed.state == {"steps": resumed.step}
        assert_same(ours, trained(resumed.step), atol=1e-6)
    return resumed.step if resumed else 0, "\n".join(said)


def poll_to_the_end(checkpoints):
    while not checkpoints.poll():
        time.sleep(0.002)


def test_the_last_few_and_the_milestones_are_kept(tmp_path):
    assert resume(tmp_path / "new") == (0, "")
    for steps in (4, 5, 9, 9):
        run(tmp_path, steps, keep=2, milestones=range(0, 100, 3))
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"step-0000000{n}" for n in (3, 6, 8, 9)]
    assert resume(tmp_path) == (9, "")


def test_going_back_sets_the_later_steps_aside(tmp_path):
    for _ in range(2):
        run(tmp_path, 3)
        assert resume(tmp_path, step=2)[0] == 2
        assert resume(tmp_path) == (2, "")
    for name in ("step-00000003", "step-00000003.1"):
        assert load_checkpoint(tmp_path / "set-aside" / name, *trained(0)) == {"steps": 3}
    with pytest.raises(ValueError, match="has no checkpoint of step 3, only of steps 1, 2"):
        resume(tmp_path, step=3)
    with pytest.raises(ValueError, match=r"The step to save is 1, but .* is at step 2\. Call resume"):
        Checkpoints(tmp_path).save(1, *trained(1))


def test_a_refusal_or_a_newer_format_is_no_reason_to_go_back(tmp_path):
    def refuse(state):
        raise ValueError(f"refused {state}")

    run(tmp_path, 2)
    with pytest.raises(ValueError, match=r"refused \{'steps': 2\}"):
        resume(tmp_path, check=refuse)
    newest = Folder(tmp_path / "step-00000002")
    write_manifest(newest, read_manifest(newest) | {"version": 7})
    with pytest.raises(CheckpointError, match="has format version 7, but this Spola reads up to version 1"):
        resume(tmp_path)
    assert Checkpoints(tmp_path).steps() == [1, 2]


@pytest.mark.parametrize("digit", "03597")
def test_a_changed_version_is_damage(tmp_path, digit):
    run(tmp_path, 2)
    manifest = tmp_path / "step-00000002/manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', f'"version": {digit}'))
    found, said = resume(tmp_path)
    assert found == 1
    assert f"{manifest} is damaged" in said


def test_an_outage_is_no_reason_to_go_back(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    run(tmp_path, 2)
    monkeypatch.setattr(Path, "open", fail)
    with pytest.raises(CheckpointError, match=r"Cannot read .*step-00000002/rank-00000.*: Input/output error"):
        resume(tmp_path)


HARMS = {
    "missing": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "a bit changed": lambda path: flip(path, -20),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", ["rank-00001-*", "manifest.json"])
def test_damage_is_named_and_the_run_goes_on_from_before_it_but_never_starts_over(tmp_path, pattern, harm):
    run(tmp_path, 2, "experts")
    [first], [second] = (list(tmp_path.glob(f"step-0000000{n}/{pattern}")) for n in (1, 2))
    on_first_rank(HARMS[harm], second)
    with pytest.raises(CheckpointError, match=str(second)):
        resume(tmp_path, "columns", step=2)
    found, said = resume(tmp_path, "columns")
    assert found == 1
    assert (f"{second} is " in said and "Going on from step 1." in said) if dist.get_rank() == 0 else not said
    on_first_rank(HARMS[harm], first)
    with pytest.raises(CheckpointError, match=f"No checkpoint .* can be loaded.*{first} is "):
        resume(tmp_path, "columns")


@pytest.mark.ranks(3)
def test_training_goes_on_while_a_snapshot_is_written(tmp_path):
    release, write = threading.Event(), save_module.write_tensors
    model, optimizer = trained(0, "experts")
    with pytest.MonkeyPatch.context() as patch, Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(0, model, optimizer)
        checkpoints.wait()
        if dist.get_rank() == 2:
            patch.setattr(save_module, "write_tensors", lambda *args: release.wait(60) and write(*args))
        step(model, optimizer, 0)
        checkpoints.save(1, model, optimizer, state := {"steps": 1})
        for index in range(1, 4):
            step(model, optimizer, index)
            state["steps"] += 1
            dist.all_reduce(total := torch.tensor(index))
            assert total == 3 * index
            assert not checkpoints.poll()
            assert checkpoints.steps() == [0]
        release.set()
        while checkpoints.steps() != [1]:  # The threads need no poll to finish.
            time.sleep(0.002)
        poll_to_the_end(checkpoints)
    assert resume(tmp_path) == (1, "")


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("full", "limit", "file"), [(1, 1000, "rank-00001"), (0, 50_000, "manifest.json")])
def test_a_full_disk_on_one_rank_is_raised_on_all_and_loses_only_that_save(tmp_path, full, limit, file):
    """The kernel's limit on a file's size fails a write half way, as a full disk does."""
    run(tmp_path, 1, "experts", keep=1)
    before, state = resource.getrlimit(resource.RLIMIT_FSIZE), {"long": "x" * 50_000}
    if dist.get_rank() == full:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        checkpoints = Checkpoints(tmp_path, keep=1)
        checkpoints.save(2, *trained(2, "experts"), state)
        with pytest.raises(CheckpointError, match=f"On rank {full}: Cannot write .*{file}.*: File too large"):
            poll_to_the_end(checkpoints)
        with pytest.raises(CheckpointError, match="File too large"):
            save_checkpoint(tmp_path / "step-00000001", *trained(5, "experts"), state)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    dist.barrier()
    assert len(list(tmp_path.rglob("*.safetensors*"))) == 3
    assert resume(tmp_path)[0] == 1
    run(tmp_path, 2, "experts", keep=1)
    assert resume(tmp_path) == (2, "")


def save_and_end_the_main_thread(folder):
    """As a script does that forgets to wait. The second rank's writer is gone, so its record never comes."""
    save_module._PATIENCE_AT_EXIT = 0.05
    if dist.get_rank() == 1:
        save_module.write_tensors = None
    Checkpoints(folder).save(1, *trained(1))
    threading._shutdown()


def test_a_save_that_nobody_waits_for_does_not_hang_the_exit(tmp_path):
    with Ranks(2) as ranks:
        ranks.start(save_and_end_the_main_thread, tmp_path)
        assert ranks.outcomes(deadline=30) == [None, None]
    assert resume(tmp_path) == (
        0,
        f"The save of {tmp_path}/step-00000001 was cut short before its manifest.json. Starting from the beginning.",
    )


def run_until_killed(folder, moment):
    """Saves three steps in a child, which kills itself before its `moment`-th change to the disk. Gives its status."""
    changes = itertools.count()

    def die(event, args):
        changing = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") or (event == "open" and args[1] == "w")
        if changing and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def main():
        sys.addaudithook(die)
        run(folder, 3, keep=1)

    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    child.join()
    return child.exitcode


def check_after_a_kill(folder):
    """No checkpoint that was complete is lost, none looks damaged, and the run can be finished."""
    complete = [int(path.parent.name[5:]) for path in folder.glob("step-*/manifest.json")]
    for number in complete:
        assert load_checkpoint(folder / f"step-{number:08d}", *trained(0)) == {"steps": number}
    found, said = resume(folder)
    assert found == max(complete, default=0)
    assert "damaged" not in said
    assert "missing" not in said
    run(folder, 4, keep=1)
    assert [path.name for path in folder.iterdir()] == ["step-00000004"]
    return found


def kill_at_each_moment(folder):
    run(folder / "warm", 1)
    reached = []
    while status := run_until_killed(folder / str(len(reached)), len(reached)):
        assert status == -signal.SIGKILL
        reached.append(check_after_a_kill(folder / str(len(reached))))
    return reached


@pytest.mark.long
def test_sigkill_before_each_change_to_the_disk_loses_only_the_save_in_flight(tmp_path):
    with Ranks(1, backend=None) as ranks:  # A process with no threads, which may fork.
        [reached] = ranks.run(kill_at_each_moment, tmp_path)
    assert reached == sorted(reached)
    assert set(reached) == {0, 1, 2, 3}


def run_for_ever(folder):
    run(folder, 10**6, "experts", keep=1, notify=len)


@pytest.mark.long
def test_sigkill_of_either_rank_at_seeded_moments_loses_only_the_save_in_flight(tmp_path):
    draw, reached = random.Random(0), 0
    for _ in range(6):
        with Ranks(2) as ranks:
            ranks.start(run_for_ever, tmp_path)
            while not (tmp_path / f"step-{reached + 2:08d}").exists():
                assert not any(pipe.poll(0.001) for pipe in ranks.pipes)
            time.sleep(draw.uniform(0, 0.03))
            ranks.processes[draw.randrange(2)].kill()
            assert all(outcome.kind is not TimeoutError for outcome in ranks.outcomes(deadline=30))
        found, said = resume(tmp_path)
        assert found > reached
        assert "damaged" not in said
        reached = found


def test_the_first_save_uses_the_reserved_memory_and_a_waiting_one_needs_none(tmp_path, monkeypatch):
    allocations, allocate = [], snapshot._allocate
    monkeypatch.setattr(
        snapshot, "_allocate", lambda *args, **kwargs: allocations.append(0) or allocate(*args, **kwargs)
    )
    model = torch.nn.Linear(512, 512)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model, wait=True)
        assert (checkpoints.steps(), len(allocations)) == ([1], 0)
        checkpoints.reserve(model)
        assert len(allocations) == 1
        checkpoints.save(2, model)
        saved = model.weight.detach().clone()
        model.weight.data.zero_()
        checkpoints.resume(model)
    assert len(allocations) == 1
    assert torch.equal(model.weight, saved)


def test_a_checkpoint_counts_only_once_what_must_come_first_is_done_in_the_background(tmp_path):
    model, go = torch.nn.Linear(2, 2), threading.Event()
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model, first=lambda: go.wait(60))
        assert checkpoints.steps() == []
        go.set()
        checkpoints.save(2, model, first=(tmp_path / "absent").read_text)
        with pytest.raises(CheckpointError, match="absent"):
            checkpoints.wait()
        assert checkpoints.steps() == [1]
