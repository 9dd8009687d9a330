"""Kills tiny runs at random moments, restarts them until they finish, and compares each with an unbroken run.

    python -m tests.train.kills --kills 1000

Most of a tiny run is start-up, so a moment drawn from its whole length would seldom fall in a save. Each kill therefore
draws a phase, waits until a rank enters it, and falls at a random moment within the time that the phase usually takes.
The table counts the phases that were in fact under way.
"""

import argparse
import contextlib
import logging
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from multiprocessing import get_context
from pathlib import Path

import fsspec
import pytest

from spola.checkpoint import Checkpoints, save
from spola.cli import main
from spola.train import run
from spola.train.output import Output
from spola.train.step.trainer import Trainer
from tests.s3 import s3, s3_server
from tests.test_launch import is_running, wait_until
from tests.train.runs import Runs, children, write_inputs

PHASES = {
    "start": (run._Run, "__init__"),
    "resume": (run._Run, "_resume"),
    "step": (Trainer, "step"),
    "write": (save, "write_tensors"),
    "commit": (save.Save, "_commit"),
    "prune": (Checkpoints, "_prune"),
    "export": (Output, "export"),
}
STEPS = 5
LONGEST_SITTING = 90  # Seconds. A killed run's claim may hold its restart up for a minute.


def kinds(inputs):
    """The flags of each kind of run. Those whose name ends in S3 write to the test server."""
    chats = {"data": inputs / "chats.jsonl", "chat_template": inputs / "template.jinja", "seq_len": 64}
    lora = {"model": inputs / "plain", "from_scratch": None, "lora": 2, "eval_data": inputs / "held-out.jsonl", **chats}
    return {
        "full": {},
        "LoRA": {**lora, "eval_every": 2},
        "sharded": {"sharding": 2, "expert_parallel": 1, "milestones": [2]},
        "full on S3": {},
        "LoRA on S3": lora,
    }


class Phases:
    """Counts, in memory that all forked processes share, how often each phase was entered and left, and its time."""

    def __init__(self, patch):
        # One row for each rank, so that no count needs a lock, which a killed rank would take with it.
        self._counts = get_context("fork").RawArray("d", 2 * len(PHASES) * 3)
        for name, (owner, attribute) in PHASES.items():
            patch.setattr(owner, attribute, self._counted(name, getattr(owner, attribute)))

    def _index(self, rank, name):
        return (rank * len(PHASES) + list(PHASES).index(name)) * 3

    def _counted(self, name, function):
        def counted(*args, **kwargs):
            index, began = self._index(int(os.environ["LOCAL_RANK"]), name), time.perf_counter()
            self._counts[index] += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._counts[index + 1] += 1
                self._counts[index + 2] += time.perf_counter() - began

        return counted

    def clear(self):
        self._counts[:] = [0] * len(self._counts)

    def entered(self, name):
        return int(self._counts[self._index(0, name)])

    def mean_seconds(self, name):
        return self._counts[self._index(0, name) + 2] / self.entered(name)

    def under_way(self):
        """The latest phase, in the order of `PHASES`, that some rank is in."""
        indices = [(name, self._index(rank, name)) for name in reversed(PHASES) for rank in range(2)]
        return next((name for name, index in indices if self._counts[index] > self._counts[index + 1]), "between")


def start(runs, log):
    """The command as a process of its own, which prints to the file `log`."""

    def command():
        sys.stdout = sys.stderr = log.open("a", buffering=1)  # Under pytest they are not descriptors 1 and 2.
        for descriptor in (1, 2):
            os.dup2(sys.stderr.fileno(), descriptor)
        main(runs.words())

    process = get_context("fork").Process(target=command)
    process.start()
    return process


def sit(runs, log, phases, aim=None):
    """Runs the command once. With `aim`, which is (phase, nth, seconds, victims), SIGKILL goes to the `victims` of the
    command and its ranks so many seconds after the nth entry to the phase. Gives the phase that it hit, if any."""
    phases.clear()
    log.write_text("")
    process, hit, ranks = start(runs, log), None, []
    deadline = time.monotonic() + LONGEST_SITTING
    if aim is not None:
        phase, nth, seconds, victims = aim
        while process.is_alive() and phases.entered(phase) < nth and time.monotonic() < deadline:
            time.sleep(0.0005)
        time.sleep(seconds)
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # The run has just finished.
            ranks, hit = children(process.pid), phases.under_way()
            for pid in [process.pid, *ranks][victims]:
                os.kill(pid, signal.SIGKILL)
    process.join(max(0, deadline - time.monotonic()))
    if process.is_alive():
        process.kill()
        raise AssertionError(f"The run on {runs.out} hangs.\n{log.read_text()}")
    wait_until(lambda: not any(map(is_running, ranks)))
    said = log.read_text()
    if process.exitcode == 0:
        assert "damaged" not in said, said
        return None
    assert hit, said
    assert process.exitcode == -signal.SIGKILL or "was killed by SIGKILL" in said, said
    return hit


def stored(runs):
    """The bytes of the model and the adapter, and the run's other files by name. A save's own mark is left out."""
    fs, root = fsspec.url_to_fs(str(runs.out))
    fs.invalidate_cache()
    names = sorted(path.removeprefix(f"{root}/") for path in fs.find(root))
    exported = {name: fs.cat_file(f"{root}/{name}") for name in names if name.startswith(("model", "adapter"))}
    others = [name.rpartition("-")[0] if "/rank-" in name else name for name in names if name not in exported]
    return exported, others


def sweep(folder, endpoint, kills, seed=0, only=None):
    """Makes `kills` kills. Gives their counts by kind of run and phase, and the number of runs."""
    chance, log, hits, finished = random.Random(seed), folder / "said.txt", Counter(), 0
    inputs = write_inputs(folder)
    with pytest.MonkeyPatch.context() as patch, s3(endpoint):
        patch.setenv("SPOLA_CACHE", str(folder / "cache"))
        phases = Phases(patch)
        chosen = {kind: flags for kind, flags in kinds(inputs).items() if only is None or kind in only}
        shares = {kind: 1 if kind.endswith("S3") else 2 for kind in chosen}  # The test server is slow.
        for number, (kind, flags) in enumerate(chosen.items(), 1):
            due = kills * sum(list(shares.values())[:number]) / sum(shares.values())
            root = f"s3://bucket/{folder.name}" if kind.endswith("S3") else folder
            whole = Runs(inputs, f"{root}/{number}", steps=STEPS, save_every=1, keep=2, stats_every=1, **flags)
            sit(whole, log, phases)
            usual = {phase: phases.mean_seconds(phase) for phase in PHASES}
            while hits.total() < due:
                runs = whole.elsewhere(f"{root}/{number}-{finished}")
                while hit := sit(runs, log, phases, draw_aim(chance, usual) if hits.total() < due else None):
                    hits[kind, hit] += 1
                runs.assert_same_as(whole)
                assert [line["expert_rows"] for line in runs.metrics("exchange")] == [
                    line["expert_rows"] for line in whole.metrics("exchange")
                ], runs.out
                assert stored(runs) == stored(whole), (stored(runs)[1], stored(whole)[1])
                finished += 1
    return hits, finished


def draw_aim(chance, usual):
    phase = chance.choice(list(PHASES))
    nth = 1 if phase in ("start", "resume", "export") else chance.choice([1, 2])
    victims = chance.choice([slice(0, 1), slice(1, 2), slice(2, 3), slice(0, 3)])
    return phase, nth, chance.uniform(0, usual[phase]), victims


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=kinds(Path()), help="kinds of run")
    options = parser.parse_args()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="spola-kills-") as temporary, s3_server() as address:
        counts, total = sweep(Path(temporary), address, options.kills, options.seed, options.only)
    columns = [*PHASES, "between"]
    print(f"{'':12}", *(f"{phase:>8}" for phase in columns))
    for row in dict.fromkeys(kind for kind, _ in counts):
        print(f"{row:12}", *(f"{counts[row, phase]:8}" for phase in columns))
    print(f"{counts.total():,} kills in {total:,} runs, each of which ended bit for bit like the unbroken one.")
