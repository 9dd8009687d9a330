"""Continues prompts on every rank, while rank 0 prints the texts."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
import transformers
from torch import Tensor
from transformers import PreTrainedModel, StopStringCriteria, TextStreamer
from transformers.generation.streamers import BaseStreamer

from spola.generate.continuation import Continuation
from spola.generate.decoding import Decoder
from spola.generate.model import load
from spola.generate.native import NativeCache
from spola.generate.prompts import Prompt
from spola.generate.settings import Settings
from spola.generate.source import ModelFiles
from spola.tracing import traced

_AS_WRITTEN: dict[str, Any] = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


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


class Writer:
    """One rank's model, and the settings by which it continues prompts. Collective."""

    def __init__(self, source: ModelFiles, settings: Settings) -> None:
        self.leads, self._source, self._settings = dist.get_rank() == 0, source, settings
        if not (self.leads and sys.stderr.isatty()):
            transformers.logging.disable_progress_bar()
        if not self.leads:
            transformers.logging.set_verbosity_error()
        self._model = load(source, settings.dtype, settings.device, settings.quantize)
        self._decoder = Decoder(self._model)
        sampling = {name: getattr(settings, name) for name in ("temperature", "top_k", "top_p") if settings.temperature}
        self._options = {"do_sample": bool(sampling), "stop_strings": None, **sampling}
        if stops := self._model.generation_config.stop_strings:  # transformers passes no tokenizer on to our own.
            self._options["stopping_criteria"] = [StopStringCriteria(source.tokenizer, stops)]

    def text(self, done: Continuation) -> str:
        return str(self._source.tokenizer.decode(done.tokens, **_AS_WRITTEN))

    def write(self, prompts: Iterable[Prompt]) -> Iterator[Continuation]:
        return self._decoder.decode(map(self._begin, prompts), self._settings.batch)

    @traced("generate")
    def stream(self, prompt: Prompt, cache: NativeCache | None = None) -> tuple[Continuation, Clock]:
        """Prints the text as it comes."""
        clock = Clock(_Printer(self._source.tokenizer, skip_prompt=True, **_AS_WRITTEN) if self.leads else None)
        (done,) = self._decoder.decode([self._begin(prompt, clock)], 1, cache)
        return done, clock

    def _begin(self, prompt: Prompt, streamer: BaseStreamer | None = None) -> Continuation:
        length = min(self._settings.max_new_tokens, self._source.positions - len(prompt.tokens))
        return Continuation(self._model, prompt.tokens, streamer, prompt.seed, max_new_tokens=length, **self._options)


def print_text(source: ModelFiles, prompt: Prompt, settings: Settings) -> str:
    """Gives a line about the speed."""
    done, clock = Writer(source, settings).stream(prompt)
    count, (start, first, *_), last = len(done.tokens), clock.times, clock.times[-1]
    speed = f" at {(count - 1) / (last - first):,.1f} tokens/s" if count > 1 else ""
    is_full = done.is_cut and count < settings.max_new_tokens
    full = f" The model has no more than {source.positions} positions." if is_full else ""
    return f"Read {len(prompt.tokens)} tokens in {first - start:.2f} s, and wrote {count}{speed}.{full}"


def print_lines(source: ModelFiles, prompts: list[Prompt], settings: Settings) -> str:
    """A line of JSON for each prompt. Gives a line about the speed."""
    writer, count = Writer(source, settings), 0
    start = time.perf_counter()
    for prompt, done in zip(prompts, writer.write(prompts), strict=True):
        count += len(done.tokens)
        if writer.leads:
            ending = {"tokens": len(done.tokens), "finish_reason": "length" if done.is_cut else "stop"}
            print(json.dumps(prompt.labels | {"text": writer.text(done)} | ending), flush=True)
    seconds, read = time.perf_counter() - start, sum(len(prompt.tokens) for prompt in prompts)
    return f"Read {read:,} tokens of {len(prompts):,} prompts, and wrote {count:,}, in {seconds:,.1f} s."


def texts(source: ModelFiles, prompts: list[Prompt], settings: Settings) -> list[str]:
    writer = Writer(source, settings)
    return list(map(writer.text, writer.write(prompts)))


@traced("generate")
def continue_tokens(model: PreTrainedModel, prompt: list[int], streamer: BaseStreamer, **options: Any) -> list[int]:
    """The tokens that follow `prompt`, by a model that `load` gave. `options` are transformers'. Collective."""
    (done,) = Decoder(model).decode([Continuation(model, prompt, streamer, **options)], 1)
    return done.tokens
