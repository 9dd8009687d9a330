"""One live process holds a folder, whatever hosts the others are on."""

import os
import signal
import time
from multiprocessing import get_context

import pytest

from spola.storage import CheckpointError, Claim, Folder, claim
from tests.test_launch import wait_until

FORK = get_context("fork")
EXPIRY = 2.0


@pytest.fixture(autouse=True)
def short_expiry(monkeypatch):
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", EXPIRY)


@pytest.fixture
def start():
    """Runs a function in a process on a host of the given name, and kills it in the end."""
    processes = []

    def started(host, function):
        def serve():
            os.environ["SPOLA_HOST_ID"] = host
            function()

        processes.append(FORK.Process(target=serve))
        processes[-1].start()
        return processes[-1]

    yield started
    for process in processes:
        process.kill()
        process.join()


def holder(start, root, host):
    """A process that holds `root`, and a pipe on which it writes a file when asked and says how that went."""
    ours, theirs = FORK.Pipe()

    def hold():
        with Claim(Folder(root), print) as held:
            theirs.send("held")
            try:
                Folder(root, held.require).write(theirs.recv(), b"")
                theirs.send("written")
            except CheckpointError as error:
                theirs.send(str(error))

    process = start(host, hold)
    assert ours.recv() == "held"
    return process, ours


@pytest.mark.parametrize("host", ["", "other"])
def test_a_second_claim_is_refused_and_the_first_goes_on(root, start, host):
    process, pipe = holder(start, root, host)
    with pytest.raises(ValueError, match=rf"in use by another run \(process {process.pid} on "):
        Claim(Folder(root), print).__enter__()
    pipe.send("file")
    assert pipe.recv() == "written"
    process.join()
    assert Folder(root).names() == ["file"]


@pytest.mark.long
@pytest.mark.parametrize("host", ["", "other"])
def test_a_killed_holder_is_waited_for_only_on_another_host(root, start, host):
    process, _ = holder(start, root, host)
    process.kill()
    process.join()
    said, began = [], time.monotonic()
    with Claim(Folder(root), said.append) as held:
        assert Folder(root).names() == [held.name]
    assert len(said) == bool(host)
    assert not host or time.monotonic() - began > EXPIRY


@pytest.mark.parametrize("is_usurped", [True, False])
@pytest.mark.long
def test_a_holder_that_stood_still_writes_again_only_if_nobody_came(root, start, is_usurped):
    process, pipe = holder(start, root, "other")
    os.kill(process.pid, signal.SIGSTOP)
    if is_usurped:
        with Claim(Folder(root), print):
            pass
    else:
        time.sleep(EXPIRY)
    pipe.send("file")
    os.kill(process.pid, signal.SIGCONT)
    assert ("has lost its claim" if is_usurped else "written") in pipe.recv()
    process.join()
    assert Folder(root).names() == ([] if is_usurped else ["file"])


@pytest.mark.long
def test_of_claims_that_start_together_exactly_one_stands(root, start, monkeypatch):
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 6.0)
    barrier, outcomes = FORK.Barrier(4), FORK.RawArray("i", 4)

    def contend(number):
        (folder := Folder(root)).names()
        barrier.wait()
        try:
            with Claim(folder, print):
                outcomes[number] = 1
                signal.pause()
        except ValueError:
            outcomes[number] = -1

    for number in range(4):
        start(f"host-{number % 3}", lambda number=number: contend(number))
    wait_until(lambda: all(outcomes))
    assert sorted(outcomes) == [-1, -1, -1, 1]


def test_a_dead_holder_is_waited_for_only_as_long_as_its_claim_says(tmp_path, start, monkeypatch):
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 10.0)
    start("other", lambda: Claim(Folder(tmp_path), print, 0.5).__enter__()).join()
    began, said = time.monotonic(), []
    with Claim(Folder(tmp_path), said.append):
        assert 0.5 < time.monotonic() - began < 10
    assert "Waiting up to 0.5 s" in said[0]
