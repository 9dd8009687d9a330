"""QueueDataset on one thread, beside a plain Python parser and a bare read of the file."""

import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np

from spola.bench import options
from spola.bench.runner import Record, Results, extra_mib, time_in_turn
from spola.fleet.dataset import QueueDataset
from spola.fleet.multislot import Slot

# The layout of the Criteo click logs.
_SLOTS = [Slot("label", size=1), Slot("dense", "float32", size=13), *(Slot(f"ids{n}") for n in range(26))]


def _lines(id_bits: int) -> bytes:
    random = np.random.default_rng(0)
    lines = []
    for _ in range(1000):
        words = [1, random.integers(2), 13, *(f"{value:.4g}" for value in random.random(13))]
        for count in random.integers(1, 3, 26):
            words += [count, *random.integers(2**id_bits, size=count, dtype=np.uint64)]
        lines.append(" ".join(map(str, words)) + "\n")
    return "".join(lines).encode()


def _stream(file: Path, batch: int, command: str) -> None:
    dataset = QueueDataset()
    dataset.init(batch_size=batch, use_var=_SLOTS, pipe_command=command)
    dataset.set_filelist([file])
    deque(dataset, maxlen=0)


def _parse_in_python(text: bytes) -> None:
    kinds = [float if slot.name == "dense" else int for slot in _SLOTS]
    for line in text.splitlines():
        words, at, sample = line.split(), 0, []
        for kind in kinds:
            start, at = at + 1, at + 1 + int(words[at])
            sample.append(list(map(kind, words[start:at])))


def _read(file: Path) -> None:
    with file.open("rb") as stream:
        deque(iter(partial(stream.read, 1 << 20), b""), maxlen=0)


def _measure(id_bits: int, megabytes: float, batch: int, rounds: int, folder: Path) -> Record:
    text = _lines(id_bits)
    copies, small, large = max(1, round(megabytes * 1e6 / len(text))), folder / "small", folder / "large"
    for file, count in ((small, copies), (large, 10 * copies)):
        with file.open("wb") as stream:
            stream.writelines([text] * count)
    contenders = {
        "spola": partial(_stream, small, batch, "cat"),
        "piped": partial(_stream, small, batch, "cat -"),
        "python": partial(_parse_in_python, text),
        "read": partial(_read, small),
    }
    peaks = [extra_mib(partial(_stream, file, batch, "cat"), 0) for file in (small, large)]
    seconds = time_in_turn(contenders, rounds=rounds)
    rates = {f"{name}_MB/s": len(text) * (1 if name == "python" else copies) / 1e6 / seconds[name] for name in seconds}
    return {
        "id_bits": id_bits,
        "file_MB": len(text) * copies / 1e6,
        **rates,
        "peak_MiB": peaks[0],
        "peak_10x_MiB": peaks[1],
    }


def run(given: options.Slots) -> Results:
    """Long ids, and short ones, which have more values to the byte."""
    with tempfile.TemporaryDirectory(prefix="spola-bench-") as folder:
        records = [_measure(bits, given.megabytes, given.batch, given.rounds, Path(folder)) for bits in (64, 10)]
    yield "QueueDataset on one thread", records
