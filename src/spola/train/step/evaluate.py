"""Forward passes that train nothing: the held-out loss and the finished model's sample."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from spola.data import Mixture
from spola.data.batch import IGNORED
from spola.kernels.attention_blocks import without_plans
from spola.train.recipe import micro_batch_of
from spola.train.step.trainer import Trainer

_SAMPLE_TOKENS, _TEMPERATURE, _TOP_K = 300, 0.6, 50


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
    stride = micro_batch_of(settings, trainer.recipe, -(-settings.global_batch // mesh.data_size)) * mesh.data_size
    sums = torch.zeros(len(data.corpora), 3, dtype=torch.float64, device=mesh.device)

    def add_up(corpus: Any, own: Tensor, count: int, index: int) -> None:
        places = range(index * stride, min(count, (index + 1) * stride))[mesh.data_rank :: mesh.data_size]
        batch = corpus.batch([place * len(corpus) // count for place in places])
        if (summed := trainer.objective.summed_token_loss(batch)) is not None:
            own[0] += summed
            own[1] += int((batch.labels != IGNORED).sum())
            own[2] += len(batch)

    with evaluating(trainer):
        for corpus, own in zip(data.corpora, sums, strict=True):
            count = min(len(corpus), settings.eval_samples or len(corpus))
            trainer.pipeline.run(-(-count // stride), partial(add_up, corpus, own, count))
    loss, tokens, samples = mesh.sum_stages(mesh.sum(sums)).sum(0).tolist()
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
    if trainer.mesh.degrees.pipeline > 1:
        return str(tokenizer.decode(_sample_in_stages(trainer, tokens, length)[0], skip_special_tokens=True))
    model: Any = trainer.model.eval()
    lengths = {"min_new_tokens": length, "max_new_tokens": length}  # Every rank must call the model equally often.
    options = {"do_sample": True, "temperature": _TEMPERATURE, "output_router_logits": False}
    with without_plans():
        tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), **lengths, **options)
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))


def _sample_in_stages(trainer: Trainer, tokens: Tensor, length: int) -> Tensor:
    """transformers' `generate` needs the logits and a cache on every rank. This reads the whole text for each token."""
    with evaluating(trainer), without_plans():
        for _ in range(length):
            chosen = tokens.new_zeros(1, 1)
            if (logits := trainer.logits(input_ids=tokens, use_cache=False, logits_to_keep=1)) is not None:
                scores, words = logits[:, -1].float().topk(min(_TOP_K, logits.shape[-1]))
                chosen = words.gather(1, (scores / _TEMPERATURE).softmax(-1).multinomial(1))
            tokens = torch.cat([tokens, trainer.mesh.sum_stages(chosen)], 1)
    return tokens
