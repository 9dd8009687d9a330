"""What `spola generate` is asked to do."""

import math
from dataclasses import dataclass
from typing import Literal

from spola.arguments import flag, template_arguments


@dataclass(frozen=True)
class Settings:
    model: str
    """A Hub id or a folder: a transformers model, a PEFT (LoRA) adapter, or the --out of a finished training run."""
    prompt: str
    """The text to continue, as typed."""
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
    """Local processes, each with a share of the weights. By default one for each GPU, or one for all the cores."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes GPUs if there are any."""
    template_args: str | None = None
    """With --chat, variables for the chat template, as a JSON object such as '{"enable_thinking": false}'. It may also
    hold `tools` and `documents`."""
    quantize: Literal["int8", "int4"] | None = None
    """Hold the experts, linear layers and head in this type, with an adapter beside them. Attention and the head get
    at least int8. Weights that are saved quantised stay so without it."""

    def check(self) -> None:
        rules = {
            "max_new_tokens": (self.max_new_tokens >= 1, "at least 1"),
            "temperature": (self.temperature == 0 or 1e-6 <= self.temperature < math.inf, "0, or at least 1e-6"),
            "top_k": (self.top_k >= 0, "0 or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (0 <= self.seed < 1 << 64, "from 0 to 2**64 - 1"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"{flag(name)} is {getattr(self, name)}, but it must be {rule}.")
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            raise ValueError("--top-k and --top-p shape sampling, but --temperature is 0. Give one such as 0.7.")
        if self.system is not None and not self.chat:
            raise ValueError("--system is a message of a chat. Add --chat.")
        if self.template_args is not None and not self.chat:
            raise ValueError("--template-args go to the chat template. Add --chat.")
        template_arguments(self.template_args)
        for name, text in (("--prompt", self.prompt), ("--system", self.system or "")):
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise ValueError(f"{name} holds bytes that are not UTF-8. Convert the text, for example with iconv.")
