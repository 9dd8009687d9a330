"""Tells whether an exported model or adapter is still whole, without reading its weights."""

import json
from collections.abc import Iterator

from spola.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from spola.checkpoint.export import CONFIG, INDEX, SINGLE_FILE
from spola.checkpoint.reader import Reader
from spola.checkpoint.tensorfile import stated_size
from spola.storage import DamageError, Folder, PathLike


def require_whole_export(checkpoint: PathLike, out: PathLike, *, is_adapter: bool) -> None:
    """Raises DamageError if a file that the export of `checkpoint` wrote to `out` is missing or cut.

    A config or template that was edited since is no damage.
    """
    folder, written = Folder(out), Reader(Folder(checkpoint)).files()
    if is_adapter:
        written.pop(CONFIG, None)
        written[ADAPTER_CONFIG] = b""
    for name, original in written.items():
        if name.endswith(".json"):
            _read_json(folder, name)
        elif len(data := folder.read(name)) < len(original.rstrip()) and original.startswith(data):
            raise DamageError(f"{folder.address(name)} is cut short.")
    for name in [ADAPTER_WEIGHTS] if is_adapter else _weight_files(folder):
        if (size := folder.size(name)) != (stated := stated_size(folder, name)):
            raise DamageError(f"{folder.address(name)} has {size:,} bytes, but its header says {stated:,}.")


def _weight_files(folder: Folder) -> Iterator[str]:
    if not folder.has(INDEX):
        yield SINGLE_FILE
        return
    match _read_json(folder, INDEX):
        case {"weight_map": dict(homes)}:
            yield from sorted(set(map(str, homes.values())))
        case _:
            raise DamageError(f"{folder.address(INDEX)} has no weight_map.")


def _read_json(folder: Folder, name: str) -> object:
    try:
        return json.loads(folder.read(name))
    except ValueError as error:
        raise DamageError(f"{folder.address(name)} is not whole JSON ({error}).") from error
