"""The lines of exchange.jsonl: each expert's load and who waited for whom, at a size that no run outgrows."""

from typing import Any

import torch
import torch.distributed as dist

from spola.train.step.trainer import Trainer

_LARGEST_SIDE = 32  # Of the table of waits. Beyond it, neighbouring ranks share a row and a column.
_COUNTS_A_LINE = 16_384  # A model with more experts in all its layers gets fewer lines.
_SLOWEST = 8


class ExchangeLog:
    """Sums the figures of steps until a line is due."""

    def __init__(self, trainer: Trainer) -> None:
        self._objective, self._device = trainer.objective, trainer.mesh.device
        self._exchanges = trainer.exchanges
        self._peers = list(self._exchanges[0].team.names) if self._exchanges else [dist.get_rank()]
        self._every = trainer.settings.stats_every * -(-self._objective.counts.numel() // _COUNTS_A_LINE)
        self._rows, self._waited = torch.zeros_like(self._objective.counts), torch.zeros(len(self._peers)).double()
        self._steps = 0

    def keep_waits(self) -> None:
        """Takes in the waits so far, as those of training."""
        for exchange in self._exchanges:
            self._waited += exchange.stats(reset=True).waited

    def drop_waits(self) -> None:
        """Forgets the waits since they were last kept, such as an evaluation's."""
        for exchange in self._exchanges:
            exchange.stats(reset=True)

    def after_step(self, step: int, *, is_last: bool) -> dict[str, Any] | None:
        """The line, if one is due. Collective."""
        if not (self._every and self._objective.routing.names):
            return None
        # The objective's counts are the exchanges' rows summed over the ranks, less those of recomputed layers.
        self._rows += self._objective.counts
        self._steps += 1
        if step % self._every and not is_last:
            return None
        self.keep_waits()
        routing = self._objective.routing
        line = {
            "step": step,
            "steps": self._steps,
            "layers": routing.names,
            "expert_rows": [rows[:size] for rows, size in zip(self._rows.tolist(), routing.sizes, strict=True)],
            **summarise_waits(self._waited, self._peers, self._device),
        }
        self._rows, self._waited, self._steps = torch.zeros_like(self._rows), torch.zeros_like(self._waited), 0
        return line


def summarise_waits(waited: torch.Tensor, peers: list[int], device: torch.device) -> dict[str, Any]:
    """From the seconds that this rank waited for each of `peers`, itself among them. Collective over all ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    together = -(-ranks // _LARGEST_SIDE)
    side = -(-ranks // together)
    sums = torch.zeros(2, side * side + ranks, dtype=torch.float64)  # Seconds, and the pairs of ranks behind them.
    others = torch.tensor(peers) != rank
    awaited, figures = torch.tensor(peers)[others], torch.stack([waited, torch.ones_like(waited)])[:, others]
    sums.index_add_(1, rank // together * side + awaited // together, figures)
    sums.index_add_(1, side * side + awaited, figures)
    dist.all_reduce(sums := sums.to(device))
    table, caused = (sums[0] / sums[1].clamp(min=1)).round(decimals=6).split([side * side, ranks])
    seconds, slowest = caused.topk(min(_SLOWEST, ranks))
    return {
        "ranks": ranks,
        "rank_group": together,
        "waited": table.view(side, side).tolist(),
        "slowest": [list(pair) for pair in zip(slowest.tolist(), seconds.tolist(), strict=True)],
    }
