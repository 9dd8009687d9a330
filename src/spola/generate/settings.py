"""What `spola generate` is asked to do."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from spola.arguments import flag, template_arguments
from spola.limits import LOCAL_RANKS


@dataclass(frozen=True)
class Settings:
    model: str
    """A Hub id or a folder: a transformers model, a PEFT (LoRA) adapter, or the --out of a finished training run."""
    prompt: str | None = None
    """The text to continue, as typed. With neither this nor --prompts, the command is a chat on the terminal."""
    max_new_tokens: int = 128
    """The text ends here, or where the model ends it."""
    chat: bool = False
    """Make the prompt a user's message in the model's chat template, and print the answer."""
    system: str | None = None
    """A system message, with --chat."""
    temperature: float = 0.0
    """0 takes the likeliest token each time (greedy). Above 0, tokens are sampled."""
    top_k: int = 0
    """Sample among this many of the likeliest tokens; 0 is all."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that together have this probability (nucleus sampling)."""
    seed: int = 0
    """For sampling."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type in which the weights are held; auto is the one they were saved in. CPUs compute in float32."""
    ranks: int | None = None
    """Local processes, each with a share of the weights. By default one for all the cores, or one for each of the
    fewest GPUs that hold the model."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes GPUs if there are any."""
    template_args: str | None = None
    """With --chat, variables for the chat template, as a JSON object such as '{"enable_thinking": false}'. It may also
    hold `tools` and `documents`."""
    quantize: Literal["int8", "int4"] | None = None
    """Hold the experts, linear layers and head in this type, with an adapter beside them. Attention and the head get
    at least int8. Weights that are saved quantised stay so without it."""

    prompts: str | None = None
    """A JSON Lines file, or - for standard input, with a `prompt` or `messages` on each line. Each gets a line of JSON
    with the `text` that it would get alone."""
    batch: int = 16
    """How many of --prompts are decoded at once."""

    TOPICS: ClassVar = {
        "Model and input": ("model", "prompt", "prompts", "chat", "system", "template_args"),
        "Decoding": ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "batch"),
        "Hardware": ("dtype", "quantize", "ranks", "device"),
    }

    def check(self) -> None:
        rules = {
            "max_new_tokens": (self.max_new_tokens >= 1, "at least 1"),
            "temperature": (self.temperature == 0 or 1e-6 <= self.temperature < math.inf, "0, or at least 1e-6"),
            "batch": (self.batch >= 1, "at least 1"),
            "ranks": (
                self.ranks is None or 1 <= self.ranks <= LOCAL_RANKS,
                f"at least one rank and at most {LOCAL_RANKS:,}",
            ),
            "top_k": (self.top_k >= 0, "0 or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (0 <= self.seed < 1 << 64, "from 0 to 2**64 - 1"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"{flag(name)} is {getattr(self, name)}, but it must be {rule}.")
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            raise ValueError("--top-k and --top-p shape sampling, but --temperature is 0. Give one such as 0.7.")
        if self.prompt is not None and self.prompts is not None:
            raise ValueError("--prompt and --prompts both give the input. Keep one.")
        is_plain = self.prompt is not None and not self.chat
        if self.system is not None and is_plain:
            raise ValueError("--system is a message of a chat. Add --chat.")
        if self.template_args is not None and is_plain:
            raise ValueError("--template-args go to the chat template. Add --chat.")
        template_arguments(self.template_args)
        for name, text in (("--prompt", self.prompt or ""), ("--system", self.system or "")):
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise ValueError(f"{name} holds bytes that are not UTF-8. Convert the text, for example with iconv.")
