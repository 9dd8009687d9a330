import mmap
import os
import resource
import signal
import time
from multiprocessing import active_children, get_context
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

from spola.launch import Devices, choose_devices, launch


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def total_of_ranks(offset):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return total, torch.get_num_threads()


def test_gives_the_result_of_rank_0_and_divides_the_cores():
    assert launch(total_of_ranks, 10, ranks=3) == (33, max(1, len(os.sched_getaffinity(0)) // 3))


def test_ranks_can_use_threads_after_the_caller_has():
    def compute():
        return torch.ones(1 << 20).exp().sum(), torch.get_num_threads()

    assert launch(compute, ranks=1, threads=2) == (pytest.approx(compute()[0]), 2)


def test_ranks_can_start_afresh_as_those_on_gpus_do(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda _: get_context("spawn"))
    assert launch(total_of_ranks, 10, ranks=2, threads=1) == (21, 1)


def test_ranks_meet_without_a_disk_to_write_to(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/full")
    assert launch(total_of_ranks, 10, ranks=2, threads=1) == (21, 1)


def test_cpu_ranks_see_no_gpu():
    assert launch(os.getenv, "CUDA_VISIBLE_DEVICES", ranks=1) == ""


def fail_on_rank_1(failure):
    dist.barrier()  # Gloo prints errors of its own if a rank is lost while the others still connect.
    if dist.get_rank() == 1:
        failure()
    dist.barrier()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (lambda: int("ten"), r"^invalid literal for int\(\) with base 10: 'ten'$"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "^Rank 1 was killed by SIGKILL"),
        (lambda: os._exit(3), "^Rank 1 left with status 3"),
        (lambda: {}["key"], "(?s)^Rank 1 failed.*Traceback.*KeyError"),
    ],
)
def test_a_failure_is_one_message_that_names_its_cause(failure, message, capfd):
    with pytest.raises(SystemExit, match=message):
        launch(fail_on_rank_1, failure, ranks=3)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("ranks", [0, 100_000])
def test_too_few_or_too_many_ranks_are_refused(ranks):
    with pytest.raises(SystemExit, match=f"^ranks is {ranks}, but a host runs at least one rank and at most 1,024"):
        launch(print, ranks=ranks)


def test_more_ranks_than_the_host_can_start_is_one_message_and_leaves_none(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    before = set(active_children())
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 10, hard))
    try:
        with pytest.raises(SystemExit, match=r"^ranks is 500, but this host could start only \d+: Too many open"):
            launch(idle, tmp_path, ranks=500)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert set(active_children()) == before


def allocate_for_a_file():
    try:
        bytearray(1 << 60)
    except MemoryError as error:
        raise ValueError("a.jsonl cannot be read") from error


@pytest.mark.parametrize(
    "failure",
    [lambda: torch.empty(1 << 58), lambda: numpy.empty(1 << 58), lambda: mmap.mmap(-1, 1 << 60), allocate_for_a_file],
)
def test_running_out_of_memory_is_one_line_whoever_allocates(failure):
    with pytest.raises(SystemExit, match=r"^Rank 1 ran out of memory \(.+\)\. Use less\.$"):
        launch(fail_on_rank_1, failure, ranks=2, memory_advice="Use less.")


def test_a_stopped_rank_that_no_peer_waits_for_is_told_of_and_ends_at_the_timeout(monkeypatch, capfd):
    monkeypatch.setattr("spola.launch.local.NOTICE_SECONDS", 1)
    with pytest.raises(SystemExit, match=r"Rank 0 .* has been stopped for 2 s. That is past the timeout"):
        launch(signal.raise_signal, signal.SIGSTOP, ranks=1, timeout=1.5)
    assert "has been stopped for 1 s. `kill -CONT" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("gpus", "device", "ranks", "expected"),
    [
        (0, "auto", None, Devices("cpu", 2)),
        (4, "cpu", 9, Devices("cpu", 9)),
        (4, "auto", None, Devices("cuda", 4)),
        (4, "cuda", 3, Devices("cuda", 3)),
    ],
)
def test_gpus_are_used_if_there_are_some_one_a_rank(gpus, device, ranks, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert choose_devices(device, ranks) == expected


@pytest.mark.parametrize(
    ("gpus", "device", "job", "message"),
    [
        (0, "cuda", {}, "^device is cuda, but torch .* Use device cpu"),
        (2, "auto", {}, "Each of 3 ranks needs a GPU, but this host has 2. Lower ranks"),
        (
            4,
            "auto",
            {"RANK": "0", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "a", "MASTER_PORT": "1"},
            "8 ranks.*has 4.*torchrun",
        ),
    ],
)
def test_more_ranks_than_gpus_is_refused(gpus, device, job, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=message):
        choose_devices(device, 3)


def idle(folder):
    (folder / str(os.getpid())).touch()
    time.sleep(100)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_rank_outlives_the_parent(number, tmp_path, capfd):
    parent = get_context("fork").Process(target=launch, args=(idle, tmp_path), kwargs={"ranks": 2})
    parent.start()
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    os.kill(parent.pid, number)
    parent.join()
    wait_until(lambda: not any(is_running(path.name) for path in tmp_path.iterdir()), seconds=5)
    assert parent.exitcode == (-number if number == signal.SIGKILL else 128 + number)
    assert capfd.readouterr().err == ""
