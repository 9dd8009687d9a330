"""Samples as a model takes them."""

from dataclasses import dataclass

import torch
from torch import Tensor

IGNORED = -100


def sample_number(sample: int, count: int) -> int:
    """The number of one of `count` samples. A negative id counts from the end."""
    if not -count <= sample < count:
        raise IndexError(f"There is no sample {sample}: the ids are 0 to {count - 1}.")
    return int(sample) % count


@dataclass(frozen=True)
class Batch:
    """B samples of S tokens; B may be 0. All three tensors are int64 [B, S].

    `labels` is a token's own id where the model is to predict that token from those before it, and IGNORED elsewhere.
    `positions` counts from 0 in each example of a sample, and is -1 on padding, which comes last.

    Example:
        from spola.data import Batch

        batch = Batch.of(torch.tensor([[5, 6, 7]]))
        assert batch.labels.tolist() == [[-100, 6, 7]]
    """

    tokens: Tensor
    labels: Tensor
    positions: Tensor

    @staticmethod
    def of(tokens: Tensor, labels: Tensor | None = None) -> "Batch":
        """Samples that are one example each, with no padding."""
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return Batch(tokens, (tokens if labels is None else labels).masked_fill(positions == 0, IGNORED), positions)

    @staticmethod
    def padding(samples: int, seq_len: int) -> "Batch":
        return Batch(*(torch.full((samples, seq_len), value) for value in (0, IGNORED, -1)))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, samples: slice) -> "Batch":
        return Batch(self.tokens[samples], self.labels[samples], self.positions[samples])

    def put(self, samples: list[int], other: "Batch") -> None:
        """Overwrites some samples with those of `other`."""
        self.tokens[samples] = other.tokens
        self.labels[samples] = other.labels
        self.positions[samples] = other.positions

    def trimmed(self, multiple: int = 1) -> "Batch":
        """Without the padding that all samples have, down to two tokens, and to the next `multiple` if that fits."""
        width = -(-max(2, int(self.positions.ge(0).any(0).sum())) // multiple) * multiple
        return Batch(self.tokens[:, :width], self.labels[:, :width], self.positions[:, :width])

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.tokens.to(device), self.labels.to(device), self.positions.to(device))
