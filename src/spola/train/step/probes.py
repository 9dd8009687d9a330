"""Trials of a built model before its first step: what may a token's logits depend on?

A trial runs two samples, and then the same two with one part of their tokens swapped. The swapped tokens visit no
expert, so both passes multiply the same rows in the same places, and the other tokens keep their very bits unless they
see the swapped ones.
"""

import contextlib
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from spola.compat.dtensor import values
from spola.data import Batch
from spola.models.absent import Absent
from spola.train.step.evaluate import evaluating
from spola.train.step.trainer import Trainer

_WATCHED = 8  # Tokens of each sample.
_LONGEST_EXAMPLE = 136  # Some layers pool 128 tokens before they let a later one see them.


def require_causal(trainer: Trainer) -> None:
    """Refuses a model whose tokens see later ones, since it would learn to copy them. Collective."""
    positions = torch.arange(2 * _WATCHED)
    try:
        changes = _changes(trainer, positions, swapped=positions >= _WATCHED)
    except RuntimeError as error:
        if trainer.mesh.degrees.tensor == 1 or not re.search(r"\b(size|shape)s?\b", str(error)):
            raise
        raise ValueError(
            f"{type(trainer.model).__name__} does not run when it is split by its own tensor plan ({error}). "
            "Train it without --tensor-parallel."
        ) from error
    # The median, with room for rounding: a layer may scale a whole chunk, and a near tie then goes to another expert.
    if changes.median(1).values.max() > max(1e-4, 8 * torch.finfo(getattr(torch, trainer.settings.dtype)).eps):
        raise ValueError(
            f"In {type(trainer.model).__name__} a token's logits depend on later tokens or on other samples, so it is "
            "no causal language model, and its steps would change with the layout."
        )


def packing_leak(trainer: Trainer) -> str | None:
    """Says so if a packed example sees the one before it, even once the model is told their boundaries. Collective."""
    first = max(1, min(_LONGEST_EXAMPLE, trainer.settings.seq_len - _WATCHED))
    positions, objective = torch.cat([torch.arange(first), torch.arange(_WATCHED)]), trainer.objective
    leak = f"{type(trainer.model).__name__} lets a packed example see the one before it"

    def leaks() -> bool:
        return bool(_changes(trainer, positions, swapped=torch.arange(len(positions)) < first).nan_to_num(0).any())

    with _without_zeros(trainer):
        if not leaks():
            return None
        objective.joins_samples = True
        try:
            if not leaks():
                return None
        except (TypeError, ValueError) as error:  # It takes no boundaries, or only with a package for GPUs.
            getattr(trainer.model, "reset_iter_state", lambda: None)()  # FSDP2's.
            leak += f" ({str(error).rstrip('.')})" if isinstance(error, ValueError) else ""
    objective.joins_samples = False
    return leak


def _changes(trainer: Trainer, positions: Tensor, swapped: Tensor) -> Tensor:
    """[2, _WATCHED]: how far the logits of the tokens that stay move, over their size. The same on all ranks."""
    objective, device = trainer.objective, trainer.mesh.device
    ids = min(199, trainer.model.config.get_text_config().vocab_size - 1)
    tokens = 7 * torch.arange(2 * len(positions)).view(2, -1) % ids + 1
    objective.routing.padding, results = swapped.repeat(2).to(device), []
    try:
        with evaluating(trainer):
            for own in (tokens, torch.where(swapped, tokens.flip(0), tokens)):
                logits = trainer.logits(**objective.inputs(Batch(own, own, positions.expand(2, -1))))
                logits = torch.ones(*own.shape, 1, device=device) if logits is None else logits
                results.append(logits.reshape(2, len(positions), -1)[:, ~swapped].float().nan_to_num(neginf=0))
    finally:
        objective.routing.padding = None
    changes = (results[0] - results[1]).norm(dim=-1) / results[0].norm(dim=-1).clamp(min=1e-30)
    return trainer.mesh.sum_world(changes) / trainer.mesh.degrees.ranks


@contextlib.contextmanager
def _without_zeros(trainer: Trainer) -> Iterator[None]:
    """A new model may have zeros that shut a way which training will open, as in a convolution's kernel."""
    trained = (p for p in trainer.model.parameters() if p.requires_grad and trainer.settings.draws_weights)
    parts = [values(p.detach()) for p in trained if not isinstance(p, Absent)]
    zeros = [(part, mask) for part in parts if (mask := part == 0).any()]
    for part, mask in zeros:
        part.masked_fill_(mask, 0.05)
    try:
        yield
    finally:
        for part, mask in zeros:
            part.masked_fill_(mask, 0)
