"""Shows a run's progress on standard error: a bar on a terminal, and a line now and then that stays in logs."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from spola.kernels.native import has_instructions
from spola.kernels.quantised.tensor import is_quantised
from spola.train.data.describe import describe_data
from spola.train.data.inputs import Inputs
from spola.train.step.trainer import Trainer

_SECONDS_BETWEEN_LINES = 10
_WIDE_MODEL = 256  # In a narrower one, matrix products are the smaller part of a step.


def introduce(trainer: Trainer, inputs: Inputs, ranks: int, steps: int) -> Iterator[str]:
    """What is about to be trained, and what about that may surprise."""
    settings, objective, parameters = trainer.settings, trainer.objective, list(trainer.model.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    yield (
        f"Training {trained:,} of {sum(parameter.numel() for parameter in parameters):,} parameters "
        f"({inputs.config.model_type}) on {ranks} rank{'s' * (ranks > 1)}: {steps:,} steps of "
        f"{settings.global_batch} x {settings.seq_len} tokens, from {len(inputs.data):,} samples."
    )
    if packed := sum(parameter.numel() for parameter in parameters if is_quantised(parameter)):
        whose = "the first stage's" if trainer.mesh.degrees.pipeline > 1 else "the"
        yield f"Of {whose} frozen ones, {packed:,} are quantised, and mapped from their files."
    yield from describe_data(settings, inputs)
    positions = getattr(inputs.config, "max_position_embeddings", None)
    if positions and settings.seq_len > positions:
        yield f"--seq-len is {settings.seq_len}, but the model was made for {positions} positions."
    if trainer.mesh.device.type == "cpu" and (advice := type_advice(settings.dtype, inputs.config.get_text_config())):
        yield advice
    wants_balance = settings.balance == "global" or (settings.balance == "sequence" and settings.draws_weights)
    if not trainer.layers:
        yield "The model has no experts in transformers' common convention, so every rank holds all of it."
    elif wants_balance and not (objective.balance_coef or settings.bias_rate):
        way = "--bias-rate 0.001 or --balance-coef" if objective.routing.has_biases else "--balance-coef"
        yield f"The balance loss has a weight of 0, so nothing evens out the experts' load. Give {way}."


def type_advice(dtype: str, config: Any) -> str | None:
    is_slow = dtype == "float32" or not has_instructions(getattr(torch, dtype))
    if is_slow and has_instructions(torch.bfloat16) and getattr(config, "hidden_size", 0) >= _WIDE_MODEL:
        return f"This CPU has bfloat16 instructions, so --dtype bfloat16 would train much faster than {dtype}."
    return None


@contextlib.contextmanager
def show_progress(done: int, steps: int, *, visible: bool) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that takes each step's metrics."""
    console = Console(stderr=True, quiet=not visible, markup=False, highlight=False, soft_wrap=True)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    recent: list[Mapping[str, Any]] = []
    due = 0.0

    def show(record: Mapping[str, Any]) -> None:
        nonlocal due
        bar.update(task, completed=record["step"], description=_summary([record]))
        recent.append(record)
        if "initial_eval_loss" in record:
            console.print(f"Before step 1, the held-out loss is {record['initial_eval_loss']:.3f}.")
        if time.monotonic() >= due or record["step"] == steps or "eval_loss" in record:
            held_out = f"  held-out loss {record['eval_loss']:.3f}" if "eval_loss" in record else ""
            console.print(f"step {record['step']:>{len(str(steps))}}/{steps}  {_summary(recent)}{held_out}")
            recent.clear()
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    hidden = not (visible and console.is_terminal)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task("", total=steps, completed=done)
        yield show


def _summary(records: list[Mapping[str, Any]]) -> str:
    loss = statistics.fmean(record["loss"] for record in records)
    rate = sum(record["tokens"] for record in records) / sum(record["seconds"] for record in records)
    return f"loss {loss:.3f}  {rate:,.0f} tokens/s"
