"""Times the decoding of many prompts at once, beside one alone and transformers' batched `generate`."""

import statistics
from functools import partial
from typing import Any

import torch
import transformers

from spola.bench import options
from spola.bench.runner import Contender, Results, take_turns
from spola.bench.training import SPOLA, english_tokens, machine, peer_types
from spola.generate.continuation import Continuation
from spola.generate.decoding import Decoder
from spola.generate.model import load
from spola.generate.run import Clock
from spola.generate.source import find_source

_APART = 1000  # Tokens between the starts of two prompts.

Turn = tuple[float, list[list[int]]]
"""Seconds for a decode step, and each prompt's tokens."""


def _greedy(given: options.Prompts) -> dict[str, Any]:
    return {"max_new_tokens": given.new_tokens + 1, "do_sample": False, "eos_token_id": None}


def _step_seconds(clock: Clock) -> float:
    return (clock.times[-1] - clock.times[1]) / (len(clock.times) - 2)


def _spola(given: options.Prompts, prompts: torch.Tensor) -> Turn:
    transformers.logging.disable_progress_bar()
    model, clock = load(find_source(given.model)), Clock()
    # The last prompt's clock starts once all have been read.
    begun = [Continuation(model, row, None, **_greedy(given)) for row in prompts[:-1].tolist()]
    begun.append(Continuation(model, prompts[-1].tolist(), clock, **_greedy(given)))
    tokens = [done.tokens for done in Decoder(model).decode(begun, len(begun))]
    return _step_seconds(clock), tokens


def _transformers(given: options.Prompts, prompts: torch.Tensor, dtype: str, experts: str) -> Turn:
    transformers.logging.disable_progress_bar()
    loading: dict[str, Any] = {"dtype": dtype, "experts_implementation": experts, "use_safetensors": True}
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(given.model, **loading)
    tokens = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), streamer=(clock := Clock()), **_greedy(given)
    )
    return _step_seconds(clock), tokens[:, prompts.shape[1] :].tolist()


def run(given: options.Prompts) -> Results:
    prompts = english_tokens(given.model, given.batch, max(_APART, given.prompt_tokens))[:, : given.prompt_tokens]
    contenders = {
        (SPOLA, 1): Contender(partial(_spola, given, prompts[:1]), backend="spola"),
        (SPOLA, given.batch): Contender(partial(_spola, given, prompts), backend="spola"),
    }
    for dtype in peer_types("cpu", asked=True):
        for experts in ("grouped_mm", "eager"):
            turn = partial(_transformers, given, prompts, dtype, experts)
            contenders[f"transformers, {experts}, {dtype}", given.batch] = Contender(turn)
    turns = take_turns(contenders, given.rounds)
    rates = {key: key[1] / statistics.median(seconds for seconds, _ in own) for key, own in turns.items()}
    ours = turns[SPOLA, given.batch][0][1]
    records = [
        {
            "contender": name,
            "prompts": count,
            "decode_tokens_per_s": rate,
            "speedup": rate / rates[SPOLA, 1],
            "same_texts": sum(map(list.__eq__, ours, turns[name, count][0][1])),
        }
        for (name, count), rate in rates.items()
    ]
    yield f"{given.model} on {machine('cpu')}: {given.prompt_tokens} tokens in, {given.new_tokens} out.", records
