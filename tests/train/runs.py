"""Runs `spola train` as typed. Its ranks fork from the test's process, so a run pays for no imports."""

import copy
import json
import random
from multiprocessing import get_context
from pathlib import Path

import fsspec
import torch
from safetensors.torch import load
from transformers import AutoModelForCausalLM

import spola.train.run  # noqa: F401  (imported once, before any fork)
from spola.cli import main
from spola.launch.local import end_openmp_threads
from tests.data.chats import TEMPLATE, chat, write_records
from tests.parallel.models import tiny_config

SAMPLES, BATCH, STEPS = 15, 5, 8  # Three steps an epoch.


def write_inputs(folder):
    (folder / "text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=SAMPLES * 8 + 3)))
    tiny_config(attention_dropout=0.3).save_pretrained(folder / "dropout")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config()).save_pretrained(folder / "plain")
    (folder / "template.jinja").write_text(TEMPLATE)
    for name, numbers in {"chats": range(17), "held-out": range(20, 27)}.items():
        records = [{"messages": chat(str(number), "ab"[number % 2] * (number % 5))} for number in numbers]
        write_records(folder / f"{name}.jsonl", records)
    return folder


class Runs:
    """Sittings on one --out. Keywords are flags, and None leaves a flag out."""

    def __init__(self, inputs, out, **flags):
        self.out = out
        self.flags = {
            "model": inputs / "dropout",
            "from_scratch": True,
            "data": inputs / "text.txt",
            "seq_len": 8,
            "global_batch": BATCH,
            "steps": STEPS,
            "lr": 0.01,
            "device": "cpu",
            "out": out,
            **flags,
        }

    def elsewhere(self, out):
        other = copy.copy(self)
        other.out, other.flags = out, self.flags | {"out": out}
        return other

    def words(self, **flags):
        words = ["train"]
        for name, value in {**self.flags, **flags}.items():
            if value is not None:
                values = [] if value is True else value if isinstance(value, list) else [value]
                words += [f"--{name.replace('_', '-')}", *map(str, values)]
        return words

    def train(self, **flags):
        main(self.words(**flags))
        return self

    def start(self, **flags):
        """The command as a process of its own."""
        end_openmp_threads()
        process = get_context("fork").Process(target=main, args=(self.words(**flags),))
        process.start()
        return process

    def read(self, name):
        with fsspec.open(f"{self.out}/{name}") as file:
            return file.read()

    def metrics(self, name="metrics"):
        return [json.loads(line) for line in self.read(f"{name}.jsonl").splitlines()]

    def column(self, name):
        return [line.get(name) for line in self.metrics()]

    def steps_logged(self):
        path = self.out / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def saved_steps(self):
        return sorted(
            int(path.parent.name.removeprefix("step-")) for path in self.out.glob("checkpoints/*/manifest.json")
        )

    def weights(self):
        with fsspec.open_files(f"{self.out}/model/*.safetensors") as files:
            return {name: tensor for file in files for name, tensor in load(file.read()).items()}

    def assert_same_as(self, other):
        """Bit for bit."""
        for name in ("step", "samples", "consumed_samples", "lr", "loss", "balance_loss", "grad_norm", "eval_loss"):
            assert self.column(name) == other.column(name), name
        assert self.weights()
        torch.testing.assert_close(self.weights(), other.weights(), rtol=0, atol=0)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
