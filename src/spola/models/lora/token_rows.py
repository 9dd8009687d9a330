"""Trains single tokens' rows of the frozen embeddings and head beside LoRA, as PEFT's trainable tokens do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from spola.compat.dtensor import whole
from spola.compat.tensors import with_parameters
from spola.models.absent import Absent, absent
from spola.models.pretrained.vocabulary import mean_row

TOKEN_ROWS, TOKEN_IDS = "lora_token_rows", "lora_token_ids"
"""An embedding's or head's trained rows [N, H], and the tokens [N] whose frozen rows they replace."""


def add_token_rows(model: Any, ids: Sequence[int], saved_vocabulary: int) -> None:
    """Gives the tokens `ids` (ascending) float32 rows that stand in for the frozen ones. Collective.

    A row starts as the saved model has it, or as the mean row for a token past `saved_vocabulary`. Tied layers share
    theirs. Tensor parallelism leaves the rows whole, as it does any parameter that its plan does not know.
    """
    embedding: Any = model.get_input_embeddings()
    head: Any = model.get_output_embeddings()
    index = torch.tensor(ids, device=embedding.weight.device)
    rows = _first_rows(embedding.weight, index, saved_vocabulary)
    _attach(embedding, index, rows)
    embedding.register_forward_hook(_embed)
    if isinstance(head, nn.Linear):
        _attach(
            head, index, rows if head.weight is embedding.weight else _first_rows(head.weight, index, saved_vocabulary)
        )
        head.register_buffer("token_bias", None if head.bias is None else whole(head.bias)[index], persistent=False)
        head.register_forward_hook(_score)
    elif ids[-1] >= saved_vocabulary:  # The head has an adapter, which trains its spare rows along with all others.
        raise ValueError(
            "The head gains rows for the tokenizer's added tokens, and PEFT cannot load those beside an adapter on it. "
            "Give the head no adapter."
        )


def _first_rows(weight: Tensor, index: Tensor, saved_vocabulary: int) -> nn.Parameter:
    if isinstance(weight, Absent):
        return absent((len(index), weight.shape[1]), torch.float32, weight.device)
    rows = whole(weight)
    is_saved = index[:, None] < saved_vocabulary
    return nn.Parameter(torch.where(is_saved, rows[index].float(), mean_row(rows[:saved_vocabulary]).float()))


def _attach(layer: nn.Module, index: Tensor, rows: nn.Parameter) -> None:
    layer.register_parameter(TOKEN_ROWS, rows)
    layer.register_buffer(TOKEN_IDS, index)


def _embed(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    tokens, index = inputs[0].contiguous(), getattr(layer, TOKEN_IDS)
    places = torch.searchsorted(index, tokens).clamp(max=len(index) - 1)
    # Through the layer's own forward, which may scale what it looks up.
    narrow = with_parameters(layer, weight=getattr(layer, TOKEN_ROWS).to(layer.weight.dtype))
    narrow.padding_idx = None
    return torch.where((index[places] == tokens)[..., None], type(layer).forward(narrow, places), output)


def _score(layer: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    own = functional.linear(inputs[0], getattr(layer, TOKEN_ROWS), layer.token_bias)
    return logits.index_copy(-1, getattr(layer, TOKEN_IDS), own.to(logits.dtype))


@torch.no_grad()
def set_token_rows(layer: Any, ids: Sequence[int], rows: Tensor) -> None:
    """Gives some of a layer's trained rows saved values."""
    own = getattr(layer, TOKEN_ROWS)
    if not (own.is_meta or isinstance(own, Absent)):
        index = getattr(layer, TOKEN_IDS)
        own[torch.searchsorted(index, index.new_tensor(ids))] = rows.to(own)
