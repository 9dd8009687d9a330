"""The saved model that a run started from. A checkpoint may name it in place of holding its frozen weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spola.arguments import argument


def locate(name: str) -> str:
    """A Hub id as it is, and a folder so that it is found from any other."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def describe_base(name: str) -> dict[str, str]:
    """The manifest's entry for a folder or Hub id. That of a Hub model has the commit that its weights came from."""
    from spola.models.pretrained.files import weights_fingerprint
    from spola.models.pretrained.hub import (
        split_revision,  # Here, as these import transformers.
        weight_files,
    )

    repository, _ = split_revision(name)
    entry = {"name": locate(repository), "weights": weights_fingerprint(name)}
    if not Path(repository).exists():
        entry["revision"] = Path(weight_files(name)[0]).parent.name  # The Hub's cache has snapshots/COMMIT/FILE.
    return entry


def name_base(entry: Mapping[str, Any], name: str | None = None) -> tuple[str, str | None]:
    """The folder or repository of the base that `entry` describes, and its revision. It may have moved to `name`.

    The run's own Hub id with no revision means the commit that the run read, whatever has been pushed since.
    """
    from spola.models.pretrained.hub import split_revision

    repository, revision = split_revision(name) if name else (entry["name"], None)
    if repository == entry.get("name"):
        revision = revision or entry.get("revision")
    return locate(repository), revision


def base_files(entry: Mapping[str, Any], name: str | None) -> list[str]:
    """The weight files of the base that `entry` describes, once they are known to be the right ones."""
    from spola.models.pretrained.files import weights_fingerprint
    from spola.models.pretrained.hub import pin, weight_files

    name = pin(*name_base(entry, name))
    try:
        found = weights_fingerprint(name)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The checkpoint takes its frozen weights from {name}, which cannot be read: {error} "
            f"Say where that model is now with {argument('base')}."
        ) from error
    if found != entry["weights"]:
        raise ValueError(
            f"The checkpoint was trained on the weights {entry['weights']} of "
            f"{pin(entry['name'], entry.get('revision'))}, but {name} has the weights {found}. "
            f"Say where the right model is with {argument('base')}."
        )
    return weight_files(name)
