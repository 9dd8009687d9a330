"""Continues a prompt on every rank, while rank 0 prints the text."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, StopStringCriteria, TextStreamer
from transformers.generation.streamers import BaseStreamer

from spola.generate.model import load
from spola.generate.native import NativeSteps, is_native
from spola.generate.settings import Settings
from spola.generate.source import ModelFiles
from spola.tracing import traced

# A model's generation_config.json may set these. They shape sampling, ask for another search, or go by a rank's clock.
_UNUSED = (
    *("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("penalty_alpha", "dola_layers", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "max_time"),
)


class Clock(BaseStreamer):
    """Notes when the prompt and each token pass, and hands them on."""

    def __init__(self, printer: BaseStreamer | None = None) -> None:
        self.times: list[float] = []
        self._printer = printer

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self._printer:
            self._printer.put(value)

    def end(self) -> None:
        if self._printer:
            self._printer.end()


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if sys.stdout.isatty():  # Control characters from a model must not command a terminal.
            text = "".join("\ufffd" if (c < " " or "\x7f" <= c < "\xa0") and c not in "\n\t" else c for c in text)
        super().on_finalized_text(text, stream_end)


def generate(source: ModelFiles, prompt: list[int], settings: Settings) -> str:
    """One rank of `spola generate`. Gives a line about the speed."""
    leads = dist.get_rank() == 0
    if not (leads and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()
    if not leads:
        transformers.logging.set_verbosity_error()
    model = load(source, settings.dtype, settings.device, settings.quantize)
    as_written = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    clock = Clock(_Printer(source.tokenizer, skip_prompt=True, **as_written) if leads else None)
    positions = getattr(source.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    length = min(settings.max_new_tokens, positions - len(prompt))
    sampling = {name: getattr(settings, name) for name in ("temperature", "top_k", "top_p") if settings.temperature}
    torch.manual_seed(settings.seed)  # The ranks get the same logits, so they draw the same tokens.
    options = {"max_new_tokens": length, "do_sample": bool(sampling), "stop_strings": None, **sampling}
    if stops := model.generation_config.stop_strings:  # transformers passes no tokenizer on to a decoder of ours.
        options["stopping_criteria"] = [StopStringCriteria(source.tokenizer, stops)]
    count = len(continue_tokens(model, prompt, clock, **options))
    start, first, last = clock.times[0], clock.times[1], clock.times[-1]
    speed = f" at {(count - 1) / (last - first):,.1f} tokens/s" if count > 1 else ""
    full = f" The model has no more than {positions} positions." if count == length < settings.max_new_tokens else ""
    return f"Read {len(prompt)} tokens in {first - start:.2f} s, and wrote {count}{speed}.{full}"


@traced("generate")
def continue_tokens(model: PreTrainedModel, prompt: list[int], streamer: BaseStreamer, **options: Any) -> list[int]:
    """The tokens that follow `prompt`, by a model that `load` gave. `options` are transformers'. Collective."""
    ids = torch.tensor([prompt], device=model.device)
    # A model's own generation_config.json may ask for beams, or for a cache that holds all heads.
    options |= {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "return_dict_in_generate": False}
    options |= {"cache_implementation": None, "attention_mask": torch.ones_like(ids), "streamer": streamer}
    options = dict.fromkeys(_UNUSED) | options
    if is_native(model):
        options["custom_generate"] = partial(_decode, NativeSteps(model), streamer)
    with torch.inference_mode():
        tokens: list[int] = model.generate(ids, **options)[0, len(prompt) :].tolist()  # type: ignore[operator]
    return tokens


def _decode(
    steps: NativeSteps,
    streamer: BaseStreamer,
    _model: PreTrainedModel,
    ids: Tensor,
    logits_processor: Callable[[Tensor, Tensor], Tensor],
    stopping_criteria: Callable[[Tensor, Tensor], Tensor],
    generation_config: GenerationConfig,
    **_inputs: Any,
) -> Tensor:
    """transformers has turned the options, and the model's own, into processors and criteria."""
    logits = steps.start(ids)
    while True:
        scores = logits_processor(ids, logits)
        token = scores.softmax(-1).multinomial(1)[0] if generation_config.do_sample else scores.argmax(-1)
        ids = torch.cat([ids, token[None]], 1)
        streamer.put(token)
        if stopping_criteria(ids, scores):
            streamer.end()
            return ids
        logits = steps(token)
