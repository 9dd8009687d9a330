"""Data sets on the Hugging Face Hub, each read at one commit."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from spola.data.cache import Record
from spola.data.formats.readers import Reading
from spola.data.formats.records import Found

_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::([\w.-]*))?(?::(\w+))?")
_REVISION = re.compile(r"@(\w[\w./-]*)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FILE_NAME = re.compile(r"\.(txt|md|py|jsonl?|ndjson|[ct]sv|parquet|npy|bin|gz|bz2|xz|zst|zip|tar|tgz)$", re.IGNORECASE)


@dataclass(frozen=True)
class HubDataset:
    """One split of a data set. `name` is as it was typed, and `resolve_commit` fills in the `commit`."""

    name: str
    repository: str
    revision: str | None
    config: str | None
    split: str
    commit: str = ""
    warning: str = ""
    size: int = 0

    @property
    def key(self) -> tuple[str, ...]:
        return (self.pinned,)

    @property
    def pinned(self) -> str:
        """The name that stands for this very content."""
        rest = f":{self.config or ''}:{self.split}".removesuffix(":train").removesuffix(":")
        return f"{self.repository}@{self.commit}{rest}"

    def items(self, reading: Reading) -> Iterator[Found]:
        import datasets

        from spola.data.formats.arrow_records import ROWS_AT_ONCE, read_arrow

        rows = datasets.load_dataset(
            self.repository, self.config, split=self.split, revision=self.commit, streaming=True
        )
        # As Arrow, since only the types tell the nulls that were filled in from the data's own.
        yield from read_arrow(lambda: rows.with_format("arrow").iter(ROWS_AT_ONCE), self.name, reading.column)


def parse_hub_name(source: str) -> HubDataset | None:
    """The data set `owner/name[@revision][:config[:split]]`. None if this is a path, or more likely one."""
    revision = _REVISION.search(source)
    name = _NAME.fullmatch(_REVISION.sub("", source, count=1))
    if not name or Path(source.partition("/")[0]).exists() or _FILE_NAME.search(source):
        return None
    return HubDataset(source, f"{name[1]}/{name[2]}", revision and revision[1], name[3] or None, name[4] or "train")


def _last_commit(source: HubDataset, folder: Path, method: object) -> Record:
    return Record(folder, ["commit", source.repository, source.revision, source.config, source.split, method])


def resolve_commit(source: HubDataset, folder: Path, method: object) -> HubDataset:
    """Asks the Hub. If that fails, takes the commit that this `method` last tokenised into the cache `folder`."""
    import huggingface_hub

    if source.revision and _COMMIT.fullmatch(source.revision):
        return replace(source, commit=source.revision)
    try:
        commit = huggingface_hub.dataset_info(source.repository, revision=source.revision, timeout=30).sha
    except Exception as error:  # The client has errors of its own for each cause.
        reason = str(error).partition("\n")[0]
        if (commit := _last_commit(source, folder, method).read()) is None:
            raise ValueError(
                f"{source.name} is no file or folder here, and the Hub gave no such data set: {reason}"
            ) from error
        warning = f"{source.name} is taken from the cache, at commit {commit}, since the Hub did not give it: {reason}"
        return replace(source, commit=commit, warning=warning)
    return replace(source, commit=str(commit))


def remember_commit(source: HubDataset, folder: Path, method: object) -> None:
    record = _last_commit(source, folder, method)
    if record.read() != source.commit:
        with contextlib.suppress(OSError):  # A cache that can only be read still serves.
            record.write(source.commit)
