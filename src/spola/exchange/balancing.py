"""A placement for measured loads. Pure."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from spola.exchange.checks import is_integer
from spola.exchange.placement import Held

_FREE = -1


def balance(loads: Sequence[float] | torch.Tensor, ranks: int, spare: int = 0) -> Held:
    """A `placement` for `Exchange` that copies the busiest experts and evens out the ranks' loads.

    `loads` has a number for each expert, such as the sum of the ranks' `exchange.stats().rows`. `spare` is the number
    of places, on all ranks together, for further copies. No rank gets more than its share of the places, rounded up.
    Equal arguments give equal results, so each rank can work it out alone.

    Example:
        placement = spola.balance([90, 10, 10, 10], ranks=2, spare=1)
        assert all(0 in experts for experts in placement)
    """
    weights = torch.as_tensor(loads, dtype=torch.float64).detach().cpu().numpy()
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"loads has the shape {list(weights.shape)}, but it must be one number for each expert.")
    if (expert := next(iter(np.flatnonzero(~np.isfinite(weights) | (weights < 0))), None)) is not None:
        raise ValueError(f"The load of expert {expert} is {weights[expert]}, but it must be finite and not negative.")
    for name, value, least in (("ranks", ranks, 1), ("spare", spare, 0)):
        if not is_integer(value) or value < least:
            raise ValueError(f"{name} is {value!r}, but it must be an integer of at least {least}.")

    copies = _copies(weights, ranks, spare)
    shares = np.append(weights / copies, 0)  # The last is that of a free place.
    places = _deal(shares, copies, ranks)
    for _ in range(8 * ranks):
        if not _relieve_busiest(places, shares):
            break
    return [sorted(row[row != _FREE].tolist()) for row in places]


def _copies(loads: NDArray[np.float64], ranks: int, spare: int) -> NDArray[np.int64]:
    """Each spare place goes to the expert whose copies are the busiest."""
    copies = np.ones(len(loads), dtype=np.int64)
    queue = sorted((-load, expert) for expert, load in enumerate(loads) if load > 0 and ranks > 1)
    while queue and spare:
        _, expert = heapq.heappop(queue)
        copies[expert] += 1
        spare -= 1
        if copies[expert] < ranks:
            heapq.heappush(queue, (-loads[expert] / copies[expert], expert))
    return copies


def _deal(shares: NDArray[np.float64], copies: NDArray[np.int64], ranks: int) -> NDArray[np.int64]:
    """[ranks, places]. In each round every rank takes one copy, and the least busy rank the heaviest."""
    order = np.argsort(-shares[:-1], kind="stable")
    experts = order.repeat(copies[order])
    rounds = np.pad(experts, (0, -len(experts) % ranks), constant_values=_FREE).reshape(-1, ranks)
    places, totals = np.full_like(rounds, _FREE), np.zeros(ranks)
    for number, batch in enumerate(rounds):
        takers = np.argsort(totals, kind="stable")
        # Only a round's first expert can have copies in the round before. They go to ranks that lack it.
        lacking = takers[places[number - 1, takers] != batch[0]][: np.sum(batch == batch[0])]
        places[number, np.concatenate([lacking, takers[~np.isin(takers, lacking)]])] = batch
        totals += shares[places[number]]
    return places.T.copy()


def _relieve_busiest(places: NDArray[np.int64], shares: NDArray[np.float64]) -> bool:
    """Makes the best swap between the busiest rank and the least busy one that can help. False if none can."""
    totals = shares[places].sum(1)
    *others, busiest = np.argsort(totals, kind="stable")
    for other in others:
        ours, theirs, gap = places[busiest], places[other], totals[busiest] - totals[other]
        gives = np.flatnonzero(~np.isin(ours, theirs))
        takes = np.flatnonzero(~np.isin(theirs, ours) | (theirs == _FREE))
        if not (len(gives) and len(takes)):
            continue
        takes = takes[np.argsort(shares[theirs[takes]], kind="stable")]
        # The ideal swap moves half the gap. For each copy that we can give, try the two that come nearest to that.
        above = np.searchsorted(shares[theirs[takes]], shares[ours[gives]] - gap / 2)
        gives, takes = np.tile(gives, 2), takes.take(np.concatenate([above - 1, above]), mode="clip")
        misses = abs(shares[ours[gives]] - shares[theirs[takes]] - gap / 2)
        best = misses.argmin()
        if misses[best] < gap / 2 - 1e-9 * totals[busiest]:
            ours[gives[best]], theirs[takes[best]] = theirs[takes[best]], ours[gives[best]]
            return True
    return False
