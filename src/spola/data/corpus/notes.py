"""What reading found besides the samples."""

from collections.abc import Sequence
from dataclasses import dataclass

LISTED = 10


@dataclass(frozen=True)
class Notes:
    """The same from a warm cache as from the first reading.

    `records` were read into these samples. `bad_records` more were left out: `first_bad_records` gives the place and
    the fault of ten, and the text file `bad_records_file` of all. `pinned` names the Hub data sets with their commits.
    """

    records: int = 0
    warnings: tuple[str, ...] = ()
    bad_records: int = 0
    first_bad_records: tuple[str, ...] = ()
    bad_records_file: str | None = None
    pinned: tuple[str, ...] = ()


class BadRecordsError(ValueError):
    """The data has `count` bad records, of which `first` describes the first few."""

    def __init__(self, count: int, first: Sequence[str]) -> None:
        super().__init__(count, first)
        self.count, self.first = count, first

    def __str__(self) -> str:
        if self.count == 1:
            return f"1 record is bad:\n  {self.first[0]}"
        which = f". The first {len(self.first)}" if self.count > len(self.first) else ""
        return f"{self.count:,} records are bad{which}:" + "".join(f"\n  {line}" for line in self.first)
