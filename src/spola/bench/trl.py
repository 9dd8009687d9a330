"""Times TRL's SFTTrainer with LoRA, with `experts_implementation="spola"` and without."""

import itertools
import os
import statistics
import tempfile
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from resource import RUSAGE_SELF, getrusage
from typing import Any

import datasets
import transformers

from spola.bench import options
from spola.bench.finetune import peft_config
from spola.bench.runner import Contender, Results, Steps, take_turns
from spola.bench.training import SPOLA, english_tokens, machine, median, peer_types


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **_others: Any) -> None:
        self.times.append(time.perf_counter())


def _turn(given: options.Trl, experts: str, dtype: str, recomputes: bool) -> Steps:
    os.environ["CI"] = "1"  # TRL then reports nothing to the Hub.
    del os.environ["LOCAL_RANK"]  # Or accelerate would put DDP around the model.
    trl = import_module("trl")
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype, experts_implementation=experts)
    rows = english_tokens(given.model, (given.steps + 1) * given.global_batch, given.seq_len).tolist()
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            max_steps=given.steps + 1,
            per_device_train_batch_size=given.global_batch,
            gradient_checkpointing=recomputes,
            bf16=dtype == "bfloat16",
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data, clock = datasets.Dataset.from_dict({"input_ids": rows}), _Clock()
        adapter = peft_config(model, given.lora)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, peft_config=adapter, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    seconds = [end - start for start, end in itertools.pairwise(clock.times)]
    return Steps(seconds, losses, 1024 * getrusage(RUSAGE_SELF).ru_maxrss)


def run(given: options.Trl) -> Results:
    if not find_spec("trl"):
        raise ValueError("This benchmark needs a package: pip install trl")
    # Under PEFT, eager experts take over twice as long as grouped_mm: each makes a gradient of the whole weight.
    set_ups = itertools.product((SPOLA, "grouped_mm"), peer_types("cpu"), (True, False))
    turns = take_turns({set_up: Contender(partial(_turn, given, *set_up)) for set_up in set_ups}, given.rounds)
    records = []
    for (experts, dtype, recomputes), own in turns.items():
        best = min(median(theirs) for key, theirs in turns.items() if key[0] != SPOLA and key[2] == recomputes)
        records.append(
            {
                "experts": experts,
                "dtype": dtype,
                "checkpointing": recomputes,
                "tokens_per_s": given.global_batch * given.seq_len / median(own),
                "speedup": best / median(own),
                "peak_GiB": max(turn.peak_bytes for turn in own) / 2**30,
                "last_loss": statistics.median(turn.results[-1] for turn in own),
            }
        )
    title = (
        f"SFTTrainer on {given.model}, LoRA of rank {given.lora}; {given.global_batch} x {given.seq_len} tokens a step"
    )
    yield f"{title}; {machine('cpu')}", records
