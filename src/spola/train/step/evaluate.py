"""Forward passes that train nothing: the held-out loss and the finished model's sample."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from spola.data import Mixture
from spola.data.batch import IGNORED
from spola.train.recipe import micro_batch_of
from spola.train.step.trainer import Trainer

_SAMPLE_TOKENS = 300


@contextlib.contextmanager
def evaluating(trainer: Trainer) -> Iterator[None]:
    trainer.model.eval()
    with torch.no_grad():
        yield
    trainer.model.train()


def evaluate(trainer: Trainer, data: Mixture) -> dict[str, Any]:
    """The mean loss over the labelled tokens of `data`, and of each corpus if there are several. Collective.

    Every sample is run by exactly one data rank; a rank that has none left runs padding.
    """
    settings, mesh = trainer.settings, trainer.mesh
    micro_batch = micro_batch_of(settings, trainer.recipe, -(-settings.global_batch // mesh.data_size))
    sums = torch.zeros(len(data.corpora), 3, dtype=torch.float64, device=mesh.device)
    with evaluating(trainer):
        for corpus, own in zip(data.corpora, sums, strict=True):
            count = min(len(corpus), settings.eval_samples or len(corpus))
            for start in range(0, count, micro_batch * mesh.data_size):
                places = range(start, min(count, start + micro_batch * mesh.data_size))[
                    mesh.data_rank :: mesh.data_size
                ]
                batch = corpus.batch([place * len(corpus) // count for place in places])
                own[0] += trainer.objective.summed_token_loss(batch)
                own[1] += int((batch.labels != IGNORED).sum())
                own[2] += len(batch)
    loss, tokens, samples = mesh.sum(sums).sum(0).tolist()
    figures: dict[str, Any] = {"eval_loss": loss / tokens, "eval_tokens": int(tokens), "eval_samples": int(samples)}
    if len(sums) > 1:
        figures["eval_losses"] = (sums[:, 0] / sums[:, 1]).tolist()
    return figures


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
