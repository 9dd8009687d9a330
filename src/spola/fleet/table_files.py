"""Saved tables: a safetensors file from each server, and `tables.json`, which is written last and lists them."""

import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spola.checkpoint.tensorfile import bytes_of, check_file, checksum, read_chunks, write_tensors
from spola.memory import pool
from spola.sparse.table import Spec, Tables
from spola.storage import CheckpointError, DamageError, Folder, PathLike

_MANIFEST = "tables.json"
_FORMAT = 1
_BLOCK_BYTES = 16 << 20  # Rows are written and read in blocks, so that neither needs a second copy of a table.
_PART = re.compile(r"server-\d+-[0-9a-f]{8}\.safetensors")


def save(dirname: PathLike, ask_servers: Callable[[str], list[str]]) -> None:
    """What the folder held before stays whole until the new tables are."""
    folder = Folder(dirname)
    where = os.path.abspath(os.path.expanduser(dirname)) if "://" not in str(folder) else str(folder)  # noqa: PTH100, PTH111
    parts = [json.loads(reply) for reply in ask_servers(where)]
    for server, part in enumerate(parts):
        if "error" in part:
            raise CheckpointError(f"Server {server} could not save. {part['error']}")
    names = folder.names()
    for server, part in enumerate(parts):
        if part["file"] not in names:
            raise CheckpointError(
                f"Server {server} wrote {where}/{part['file']}, which this worker cannot see. "
                "Save to storage that all share."
            )
    folder.write(_MANIFEST, json.dumps({"format": _FORMAT, "checksum": _checksum(parts), "parts": parts}).encode())
    folder.remove_partials(_PART.fullmatch)
    for stale in set(filter(_PART.fullmatch, names)) - {part["file"] for part in parts}:
        folder.remove(stale)


def write_part(server: int, tables: Tables, dirname: str) -> str:
    """A server's share of `save`. A failure is only reported, since the tables would end with the server."""
    name = f"server-{server:05d}-{secrets.token_hex(4)}.safetensors"
    counts, shapes = {}, {}
    for table in tables.values():
        step = max(2, _BLOCK_BYTES // (8 * table.spec.width) * 2)
        counts[table.spec.name] = [min(step, len(table) - start) for start in range(0, len(table), step)]
        for block, count in enumerate(counts[table.spec.name]):
            shapes.update(_block(table.spec, block, count, partial(torch.empty, device="meta")))

    def tensors() -> Iterator[tuple[str, Tensor]]:
        keys = iter(shapes)
        for table in tables.values():
            start = 0
            for count in counts[table.spec.name]:
                for tensor in table.read(start, count):
                    yield next(keys), tensor
                start += count

    try:
        entry, places = write_tensors(Folder(dirname), name, shapes, tensors())
    except (CheckpointError, ValueError) as error:
        return json.dumps({"error": str(error)})
    described = [{"spec": vars(table.spec), "blocks": counts[table.spec.name]} for table in tables.values()]
    return json.dumps({"file": name, **entry, "tables": described, "tensors": places})


def load(dirname: PathLike, server: int, servers: int) -> Tables:
    """The rows that belong to `server`. With another number of servers than saved them, it reads every file."""
    folder, tables = Folder(dirname), Tables()
    parts = _read_manifest(folder)
    for part in parts[server : server + 1] if len(parts) == servers else parts:
        check_file(folder, part["file"], part)
        for described in part["tables"]:
            table = tables.of(Spec(**described["spec"]))
            for block, count in enumerate(described["blocks"]):
                tensors = _block(table.spec, block, count, pool.empty)
                for key, tensor in tensors.items():
                    place = part["tensors"][key]
                    read_chunks(folder, part["file"], place["start"], place["checksums"], bytes_of(tensor))
                ids, rows = tensors.values()
                table.write(ids, rows, server, servers)
    return tables


def _block(spec: Spec, number: int, count: int, empty: Callable[..., Tensor]) -> dict[str, Tensor]:
    return {
        f"{spec.name}:{number}:ids": empty((count,), dtype=torch.int64),
        f"{spec.name}:{number}:rows": empty((count, spec.width), dtype=torch.float32),
    }


def _checksum(parts: Any) -> str:
    return checksum(json.dumps(parts, sort_keys=True).encode())


def _read_manifest(folder: Folder) -> Any:
    if _MANIFEST not in folder.names():
        raise CheckpointError(f"{folder} holds no {_MANIFEST}. Give the folder that fleet.save_tables wrote.")
    try:
        manifest = json.loads(folder.read(_MANIFEST))
        is_ours = "parts" in manifest and manifest.get("checksum") == _checksum(manifest["parts"])
        if manifest["format"] == _FORMAT and is_ours:
            return manifest["parts"]
        if manifest["format"] > _FORMAT and not is_ours:  # So a later format's checksum must cover its number.
            raise CheckpointError(
                f"{folder} has format {manifest['format']}, but this Spola reads {_FORMAT}. Upgrade it."
            )
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
        pass
    raise DamageError(f"{folder.address(_MANIFEST)} is damaged: it does not match its checksum.")
