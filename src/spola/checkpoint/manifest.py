"""The manifest: the one file that makes a checkpoint complete. docs/checkpoints.md describes it."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from spola.checkpoint.tensorfile import checksum
from spola.storage import CheckpointError, DamageError, Folder

MANIFEST = "manifest.json"
UNFINISHED = "unfinished"  # Tells a save that was cut short from a checkpoint that has lost its manifest.
VERSION = 1

Box = tuple[Sequence[int], Sequence[int]]  # Offset and size.
SPREAD = "A tensor that differs between ranks must be a DTensor, so that the checkpoint knows each rank's part."


def _canonical(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def write_manifest(folder: Folder, content: Mapping[str, Any]) -> None:
    content = {"format": "spola-checkpoint", "version": VERSION, **content}
    content["checksum"] = checksum(_canonical(content))
    # A line for each field, so that `head` shows the state and not the list of blocks.
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    folder.write(MANIFEST, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_manifest(folder: Folder) -> dict[str, Any]:
    address = folder.address(MANIFEST)
    try:
        content: dict[str, Any] = json.loads(folder.read(MANIFEST))
        expected, version = content.pop("checksum", None), content["version"]
        is_ours = checksum(_canonical(content | {"version": VERSION})) == expected
        if version > VERSION and not is_ours:  # A later format may have another checksum, but never this one's.
            raise CheckpointError(
                f"{address} has format version {version}, but this Spola reads up to version {VERSION}. Upgrade Spola."
            )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamageError(f"{address} is damaged: it is not a whole manifest ({error}).") from error
    if version != VERSION or not is_ours:
        raise DamageError(f"{address} is damaged: it does not match its checksum.")
    return content


def tiles(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether the boxes cover every element of a tensor of `shape` exactly once."""
    if len(boxes) <= 1:
        return sum(math.prod(size) for _, size in boxes) == math.prod(shape)
    # Count on the grid that the boxes' own edges draw, which is far coarser than the tensor.
    edges = [
        sorted({0, length, *(end for offset, size in boxes for end in (offset[dim], offset[dim] + size[dim]))})
        for dim, length in enumerate(shape)
    ]
    cells = [{edge: index for index, edge in enumerate(along)} for along in edges]
    covered = np.zeros([len(along) - 1 for along in edges], np.int32)
    for offset, size in boxes:
        covered[tuple(slice(cell[at], cell[at + n]) for cell, at, n in zip(cells, offset, size, strict=True))] += 1
    return bool((covered == 1).all())


def encode(value: object, key: str, store: Callable[[str, torch.Tensor], str] | None = None) -> Any:
    """`value` as JSON that `decode` turns back into an equal value. `store` takes its tensors and names them."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, torch.Tensor) and store:
        return {"$tensor": store(key, value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{key}/{index}", store) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        encoded = {name: encode(item, f"{key}/{name}", store) for name, item in value.items()}
        if all(isinstance(name, str) and not name.startswith("$") for name in value):
            return encoded
        return {"$items": [[encode(name, key), item] for name, item in encoded.items()]}
    raise ValueError(
        f"{key} is a {type(value).__name__}, which a checkpoint cannot hold there. "
        "Use numbers, strings, None, lists and dicts."
    )


def decode(value: Any, fetch: Callable[[str], object] = str) -> Any:
    match value:
        case {"$tensor": key}:
            return fetch(key)
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, fetch))
        case {"$items": pairs}:
            return dict(decode(pairs, fetch))
        case dict():
            return {name: decode(item, fetch) for name, item in value.items()}
        case list():
            return [decode(item, fetch) for item in value]
    return value


def _check_replicas(records: Sequence[Mapping[str, Any]]) -> None:
    first: dict[tuple[str, str], tuple[int, list[float]]] = {}
    for record in records:
        for key, shard_name, values in record["samples"]:
            rank, expected = first.setdefault((key, shard_name), (record["rank"], values))
            slack = max(map(abs, expected), default=0) / 100  # Replicas may drift by rounding; strangers are far off.
            if any(abs(a - b) > slack for a, b in zip(expected, values, strict=True)):
                raise ValueError(
                    f"{key} has other values on rank {record['rank']} than on rank {rank}. {SPREAD} "
                    "If it should be the same, start the ranks from one seed and sum their gradients."
                )


def merge(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The manifest's content, from what each rank has written."""
    _check_replicas(records)
    content = {"ranks": len(records), **records[0]["fields"], "files": {}, "tensors": {}}
    for record in records:
        fields = record["fields"]
        if content["optimizer"] and fields["optimizer"]:
            content["optimizer"]["state"] = fields["optimizer"]["state"] | content["optimizer"]["state"]
            for ours, theirs in zip(*(one["optimizer"].get("merges", []) for one in (content, fields)), strict=True):
                ours["gradients"] |= theirs["gradients"]
        if odd := fields["model"].keys() ^ content["model"].keys():
            raise ValueError(
                f"Only one of ranks {records[0]['rank']} and {record['rank']} has {min(odd)} in its model, "
                "but every rank's model must have the same names."
            )
        content["files"] |= record["files"]
        for key, entry in record["tensors"].items():
            content["tensors"].setdefault(key, entry | {"blocks": []})["blocks"] += entry["blocks"]
    for key, entry in content["tensors"].items():
        if not tiles([(block["offset"], block["size"]) for block in entry["blocks"]], entry["shape"]):
            raise ValueError(
                f"The ranks' parts of {key} do not make up one tensor of shape {list(entry['shape'])}. "
                "Every rank of its mesh must save it, with the same placements."
            )
    return content
