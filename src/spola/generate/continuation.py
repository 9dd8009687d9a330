"""One prompt on its way to a text: it turns logits into tokens by itself, whatever runs beside it."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

# A model's generation_config.json may set these. They shape sampling, ask for another search, or go by a rank's clock.
_UNUSED = (
    *("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("penalty_alpha", "dola_layers", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "max_time"),
)
# Or it may ask for beams, or for a cache that holds all heads.
_PLAIN = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "cache_implementation": None}


class Continuation:
    """`options` are transformers', which turns them and the model's own into processors and criteria.

    Without a `seed` it draws from torch's own generator. All ranks get the same logits, and so take the same tokens.
    """

    def __init__(
        self,
        model: Any,
        prompt: list[int],
        streamer: BaseStreamer | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        self.prompt, self.limit = prompt, int(options["max_new_tokens"])
        self.tokens: list[int] = []
        self.is_done = self.is_cut = False
        """It is cut if only its length has ended it."""
        self._ids, self._streamer = torch.tensor([prompt], device=model.device), streamer
        self._generator = None if seed is None else torch.Generator(model.device).manual_seed(seed)
        options = dict.fromkeys(_UNUSED) | options | _PLAIN | {"attention_mask": torch.ones_like(self._ids)}
        self._process, self._stops, self._samples = model.generate(self._ids, custom_generate=_rules, **options)
        if streamer is not None:
            streamer.put(self._ids.cpu())

    def take(self, logits: Tensor) -> int:
        """The next token, from its logits [V]."""
        scores = self._process(self._ids, logits[None].to(torch.float32, copy=True))
        token = scores.softmax(-1).multinomial(1, generator=self._generator)[0] if self._samples else scores.argmax(-1)
        self._ids = torch.cat([self._ids, token[None]], 1)
        self.tokens.append(int(token))
        reasons = [stop for stop in self._stops if stop(self._ids, scores)]
        self.is_done, self.is_cut = bool(reasons), len(reasons) == 1 and hasattr(reasons[0], "max_length")
        if self._streamer is not None:
            self._streamer.put(token.cpu())
            if self.is_done:
                self._streamer.end()
        return self.tokens[-1]


def _rules(
    _model: object, _ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **_inputs: Any
) -> tuple[Any, Any, bool]:
    return logits_processor, stopping_criteria, generation_config.do_sample
