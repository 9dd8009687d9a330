"""What a rank remembers of the plans that send nothing, which ranks compare only once so that slicing stays local."""

from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from spola.resharding.planner.route import Route


class Record:
    """Later runs of such a plan are noted, and ranks compare their notes when they next compare a call.

    Without that, a rank that slices while the others send would pair its next call with their last.
    """

    def __init__(self) -> None:
        # The keys of routes. All ranks of a route must remember the same, so none is ever dropped.
        self.known: set[int] = set()
        # For each team of ranks: how many repeats, a hash of them all in order, and the last.
        self._repeats: dict[tuple[int, ...], tuple[int, int, Route, torch.dtype]] = {}

    def repeat(self, route: Route, dtype: torch.dtype) -> None:
        count, chain, *_ = self._repeats.get(route.ranks, (0, 0))
        # Unlike that of a string, the hash of integers is the same in every process.
        self._repeats[route.ranks] = count + 1, hash((chain, route.key, dtype.itemsize)), route, dtype

    def take_repeats(self, ranks: tuple[int, ...]) -> str:
        """Describes the repeats among `ranks`, and forgets them."""
        if ranks not in self._repeats:
            return "none"
        count, chain, route, dtype = self._repeats.pop(ranks)
        shape, source, target = route.terms.values()
        return f"{count} (#{chain % 2**32:08x}), the last {shape} of {dtype} from {source} to {target}"


_RECORDS: WeakKeyDictionary[dist.ProcessGroup, Record] = WeakKeyDictionary()


def record_of(group: dist.ProcessGroup) -> Record:
    return _RECORDS.get(group) or _RECORDS.setdefault(group, Record())
