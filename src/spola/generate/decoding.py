"""Decodes several prompts at once, so that one read of a weight serves them all."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from spola.generate.continuation import Continuation
from spola.generate.native import NativeCache, NativeSteps, is_native
from spola.kernels.attention_blocks import without_plans
from spola.memory.heap import keep_freed_memory

_BATCHES_SORTED = 8  # So many are sorted by length together, to save padding.


class Decoder:
    """For a model that `load` gave. Collective, with the same continuations on all ranks."""

    def __init__(self, model: Any) -> None:
        self._model, self._steps = model, NativeSteps(model) if is_native(model) else None
        keep_freed_memory()

    def decode(
        self, waiting: Iterable[Continuation], batch: int, cache: NativeCache | None = None
    ) -> Iterator[Continuation]:
        """Gives them back finished, in their order. A chat keeps a `cache` for its one continuation a turn."""
        return (
            self._in_core(self._steps, iter(waiting), batch, cache)
            if self._steps
            else self._padded(iter(waiting), batch)
        )

    @torch.inference_mode()
    def _in_core(
        self, steps: NativeSteps, waiting: Iterator[Continuation], batch: int, kept: NativeCache | None
    ) -> Iterator[Continuation]:
        """Each prompt is read alone, and one that ends gives its place to the next (continuous batching)."""
        begun: deque[Continuation] = deque()
        running: dict[Continuation, NativeCache] = {}
        while True:
            if len(running) < batch and (new := next(waiting, None)):
                begun.append(new)
                running[new] = kept or NativeCache()
                new.take(steps.start(new.prompt, running[new])[0])
            elif running:
                for one, logits in zip(
                    running, steps([one.tokens[-1] for one in running], [*running.values()]), strict=True
                ):
                    one.take(logits)
            else:
                return
            running = {one: cache for one, cache in running.items() if not one.is_done}
            while begun and begun[0].is_done:
                yield begun.popleft()

    @torch.inference_mode()
    def _padded(self, waiting: Iterator[Continuation], batch: int) -> Iterator[Continuation]:
        while some := list(itertools.islice(waiting, batch * _BATCHES_SORTED)):
            by_length = sorted(some, key=_length)
            mixes = batch > 1 and _length(by_length[0]) < _length(by_length[-1]) and self._ignores_padding
            for group in [by_length] if mixes else [list(same) for _, same in itertools.groupby(by_length, _length)]:
                for start in range(0, len(group), batch):
                    self._finish(group[start : start + batch])
            yield from some

    def _finish(self, rows: Sequence[Continuation]) -> None:
        def choose(logits: Tensor) -> list[int]:
            return [0 if row.is_done else row.take(own) for row, own in zip(rows, logits, strict=True)]

        self._run(
            [row.prompt for row in rows], max(row.limit for row in rows), choose, lambda: all(r.is_done for r in rows)
        )

    def _run(
        self, prompts: list[list[int]], limit: int, choose: Callable[[Tensor], list[int]], is_over: Callable[[], bool]
    ) -> None:
        """By the model's own `generate`, which knows its cache and its positions, but with none of its rules."""
        model, width = self._model, max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        mask = torch.arange(width, 0, -1, device=model.device) <= ids.new_tensor(list(map(len, prompts)))[:, None]

        def process(_ids: Tensor, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, ids.new_tensor(choose(logits))[:, None], 1)

        def stop(*_: object, **_options: object) -> Tensor:
            return torch.full((len(ids),), is_over(), device=ids.device)

        own, model.generation_config = model.generation_config, GenerationConfig()
        try:
            options = {"logits_processor": [process], "stopping_criteria": [stop], "use_cache": True}
            with without_plans():
                model.generate(ids, attention_mask=mask.long(), max_new_tokens=limit, **options)
        finally:
            model.generation_config = own

    @cached_property
    def _ignores_padding(self) -> bool:
        """Otherwise only prompts of one length share a batch. Recurrent layers and n-grams may look past the mask."""
        config = self._model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds - {"linear_attention", "conv"} or "longrope" in str(getattr(config, "rope_parameters", "")):
            return False  # These go by a token's place in the batch only past some length, which no short trial shows.
        alone, padded = (self._first_logits(prompts) for prompts in ([[5, 6, 7]], [[5, 6, 7], list(range(1, 9))]))
        tolerance = 1e-4 if alone.is_cpu else 8 * torch.finfo(self._model.dtype).eps + 1e-4
        return bool((alone - padded).abs().max() <= tolerance * alone.abs().max())

    def _first_logits(self, prompts: list[list[int]]) -> Tensor:
        seen: list[Tensor] = []

        def choose(logits: Tensor) -> list[int]:
            seen.append(logits[0].clone())
            return [8] * len(logits)

        self._run(prompts, 2, choose, lambda: False)
        return torch.stack(seen).nan_to_num(0, 0, 0)


def _length(one: Continuation) -> int:
    return len(one.prompt)
