"""What went wrong in dispatches with a `capacity`, kept on the device until someone asks."""

from collections.abc import Sequence

import torch
from torch import Tensor


def bad_id(value: int, rank: int, experts: int) -> str:
    return (
        f"expert_ids holds {value} on rank {rank}, but there are {experts} experts "
        f"(ids 0 to {experts - 1}, or -1 for an empty slot)."
    )


class Faults:
    """For each rank, how far its ids fell below and rose above their range, how many rows did not fit, and whether its
    call was another. Every rank sees the same figures. They change in place, so a CUDA graph's replays count too."""

    def __init__(self, names: Sequence[int], experts: int, device: torch.device) -> None:
        self._names, self._experts = names, experts
        self._worst = torch.zeros((len(names), 4), dtype=torch.int64, device=device)

    def excess_of(self, ids: Tensor) -> Tensor:
        """[2]: the first two figures, which are positive for a bad id."""
        lowest, highest = (ids if ids.numel() else ids.new_zeros(1)).aminmax()
        return torch.stack([~lowest, highest - (self._experts - 1)])

    def note(self, excess: Tensor, overflow: Tensor, differs: Tensor) -> Tensor:
        """Takes [ranks, 2], [ranks] and [ranks]. Gives whether there is a fault in them."""
        figures = torch.column_stack([excess, overflow, differs.long()])
        torch.maximum(self._worst, figures, out=self._worst)
        return figures.max() > 0

    def check(self) -> None:
        worst = self._worst.tolist()
        self._worst.zero_()
        for rank, (below, above, overflow, differs) in zip(self._names, worst, strict=True):
            if differs:
                problem = f"Rank {rank} gave dispatch other arguments than rank {self._names[0]}."
            elif below or above:
                problem = bad_id(~below if below else above + self._experts - 1, rank, self._experts)
            elif overflow:
                problem = f"Rank {rank} got up to {overflow} more rows than its capacity; raise capacity by that much."
            else:
                continue
            raise ValueError(f"{problem} The results of that exchange are NaN.")
