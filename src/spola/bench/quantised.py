"""Times a LoRA step over quantised weights, and measures what they cost in loss and save in memory."""

from collections.abc import Callable
from functools import partial

import torch
import transformers

from spola.bench import options
from spola.bench.runner import Contender, Results, take_turns, time_steps
from spola.bench.training import english_tokens, machine, median, share_of
from spola.data.batch import Batch
from spola.kernels.quantised.rounding import Scheme
from spola.models.pretrained.files import read_config
from spola.models.quantised.formats import format_of
from spola.train.settings import Settings
from spola.train.step.trainer import Trainer, make_trainer

_LR = 2e-4


def _trainer(given: options.Quantised, scheme: Scheme | None) -> Trainer:
    settings = Settings(
        model=given.model,
        lora=given.lora,
        quantize=scheme,
        dtype="bfloat16",
        balance="none",
        micro_batch=given.micro_batch,
        recompute=given.recompute,
        device="cpu",
    )
    return make_trainer(settings, read_config(given.model, "--model"))


def _step(given: options.Quantised, scheme: Scheme | None, tokens: torch.Tensor) -> Callable[[], float]:
    trainer = _trainer(given, scheme)
    share = share_of(Batch(tokens, tokens, torch.arange(given.seq_len).expand_as(tokens)), trainer.mesh)
    return lambda: trainer.step(share, _LR).loss


@torch.no_grad()
def _loss(given: options.Quantised, scheme: Scheme | None, tokens: torch.Tensor) -> float:
    """It also fills the cache, so that no timed turn has the memory of quantising."""
    model = _trainer(given, scheme).model.eval()
    losses = (
        torch.nn.functional.cross_entropy(model(input_ids=own[None], use_cache=False).logits[0, :-1], own[1:])
        for own in tokens
    )
    return float(sum(losses) / len(tokens))


def run(given: options.Quantised) -> Results:
    if given.seq_len < 2:
        raise ValueError(f"--seq-len is {given.seq_len}, but it must be at least 2.")
    transformers.logging.disable_progress_bar()
    saved = format_of(read_config(given.model, "--model").to_dict(), given.model)
    schemes: list[Scheme | None] = [None] if saved else [None, "int8", "int4"]
    tokens = english_tokens(given.model, given.global_batch + given.eval_samples, given.seq_len)
    trained, held_out = tokens.split([given.global_batch, given.eval_samples])
    losses = take_turns({one: Contender(partial(_loss, given, one, held_out), 1, "spola") for one in schemes}, 1)
    steps = {one: partial(time_steps, partial(_step, given, one, trained), 1, given.steps) for one in schemes}
    turns = take_turns({one: Contender(turn, given.ranks, "spola") for one, turn in steps.items()}, given.rounds)
    records = [
        {
            "weights": scheme or (saved.name if saved else "as saved"),
            "tokens_per_s": trained.numel() / median(own),
            "share_of_speed": median(turns[None]) / median(own),
            "peak_GiB": max(turn.peak_bytes for turn in own) / 2**30,
            "loss": losses[scheme][0],
            "loss_change_percent": 100 * (losses[scheme][0] / losses[None][0] - 1),
        }
        for scheme, own in turns.items()
    ]
    title = (
        f"{given.model}, LoRA of rank {given.lora} in bfloat16; {given.global_batch} x {given.seq_len} tokens a step"
    )
    yield f"{title}; {machine('cpu')}", records
