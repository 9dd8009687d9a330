"""Gives a saved model's embeddings and head rows for more tokens."""

import copy
from typing import Any

import torch
from torch import Tensor

_ROWS_AT_ONCE = 4096


def with_vocabulary(config: Any, size: int) -> Any:
    """A copy of `config` that holds at least `size` tokens."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.vocab_size = max(text.vocab_size, size)
    return config


def growing_parameters(saved: Any, grown: Any) -> set[str]:
    """The names of the parameters in which two models on the meta device differ, whose vocabularies do."""
    before = saved.state_dict()
    names = {name for name, tensor in grown.state_dict().items() if tensor.shape != before[name].shape}
    layers = grown.get_input_embeddings(), grown.get_output_embeddings()
    if others := [name for name in names if grown.get_submodule(name.rpartition(".")[0]) not in layers]:
        raise ValueError(
            f"{type(grown).__name__} cannot take added tokens: beside its embeddings and head, {min(others)} has an "
            "entry for each token. Use the model's own tokenizer."
        )
    return names


def mean_row(rows: Tensor) -> Tensor:
    """Where a new token starts. Its logit is then the mean of the others, and so takes next to nothing from them.

    The sum is in float64, so that its order, which follows the number of threads, is rounded away.
    """
    return torch.stack([part.double().sum(0) for part in rows.split(_ROWS_AT_ONCE)]).sum(0) / len(rows)


def grow(rows: Tensor, size: int, *, zeros: bool = False) -> Tensor:
    """A whole weight or bias with new rows at its end, up to `size`. They are the mean row, or `zeros`."""
    row = rows.new_zeros(()) if zeros else mean_row(rows).to(rows.dtype)
    return torch.cat([rows, row.expand(size - len(rows), *rows.shape[1:])])
