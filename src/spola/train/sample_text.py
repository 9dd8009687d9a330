"""The text that a run's finished model writes."""

from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from spola.train.step.trainer import Trainer

_SAMPLE_TOKENS = 300


def write_sample(trainer: Trainer, tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    """The continuation of --sample, if there is one. Collective."""
    settings = trainer.settings
    prompt = settings.sample or (None if settings.model or settings.data else "def ")
    if prompt is None or tokenizer is None:
        return None
    tokens = tokenizer(prompt, return_tensors="pt").input_ids.to(trainer.mesh.device)
    length = max(1, min(_SAMPLE_TOKENS, settings.seq_len - tokens.shape[1]))
    trainer.reseed("sample")
    model: Any = trainer.model.eval()
    lengths = {"min_new_tokens": length, "max_new_tokens": length}  # Every rank must call the model equally often.
    options = {"do_sample": True, "temperature": 0.6, "output_router_logits": False}
    tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), **lengths, **options)
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))
