"""Finds out whether tensors overlap."""

from bisect import bisect_left, bisect_right


class Ranges:
    """A set of addresses. Each range goes from `start` up to `end`, which is not in it."""

    def __init__(self) -> None:
        self._bounds: list[int] = []  # Ascending; starts and ends alternate.

    def add(self, start: int, end: int) -> None:
        if start >= end:
            return
        first, last = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        # At an odd position a bound falls within a range, which then swallows it.
        self._bounds[first:last] = [bound for bound, position in ((start, first), (end, last)) if position % 2 == 0]

    def overlaps(self, start: int, end: int) -> bool:
        if start >= end:
            return False
        position = bisect_right(self._bounds, start)
        return position % 2 == 1 or (position < len(self._bounds) and self._bounds[position] < end)
