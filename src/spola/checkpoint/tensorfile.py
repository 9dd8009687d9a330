"""Writes safetensors files as a stream, with checksums, and reads checked parts of them.

The safetensors package builds a file in memory or on a local disk, and cannot check a part; hence these few lines.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import xxhash

from spola.storage import DamageError, Folder

CHUNK = 4 << 20  # Bytes that one checksum covers. Part of the format.
_LARGEST_HEADER = 10**8  # safetensors reads no larger one.

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's own memory."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def write_tensors(
    folder: Folder,
    name: str,
    shapes: Mapping[str, torch.Tensor],
    tensors: Iterable[tuple[str, torch.Tensor]],
    metadata: Mapping[str, str] = {},
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Writes `tensors`, which come in the order of `shapes` and match them in shape and type.

    Gives the manifest's entry for the file, and each tensor's first byte and checksums.
    """
    # The format allows no padding, so tensors of odd length go last, widest type first: then every one is aligned.
    odd = sorted((key for key in shapes if shapes[key].nbytes % 8), key=lambda key: -shapes[key].itemsize)
    entries: dict[str, Any] = {}
    end = 0
    for key in [*(key for key in shapes if shapes[key].nbytes % 8 == 0), *odd]:
        outline = shapes[key]
        start, end = end, end + outline.nbytes
        entries[key] = {"dtype": DTYPE_NAMES[outline.dtype], "shape": outline.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt", **metadata}} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    places: dict[str, dict[str, Any]] = {}

    with folder.create(name) as file:

        def append(key: str, tensor: torch.Tensor) -> None:
            data = bytes_of(tensor.resolve_conj().cpu().contiguous())
            places[key] = {"start": len(header) + entries[key]["data_offsets"][0], "checksums": []}
            for at in range(0, len(data), CHUNK):
                places[key]["checksums"].append(checksum(data[at : at + CHUNK]))
                file.write(data[at : at + CHUNK])

        file.write(header)
        held = {}
        for key, tensor in tensors:
            if tensor.nbytes % 8:
                held[key] = tensor
            else:
                append(key, tensor)
            del tensor  # The next one may be large, and is made while this name still holds the last.
        for key in odd:
            append(key, held[key])
    return {"size": len(header) + end, "header_size": len(header), "header_checksum": checksum(header)}, places


def check_file(folder: Folder, name: str, entry: Mapping[str, Any]) -> None:
    """Checks what reading tensors does not: the file's size and its header."""
    if (size := folder.size(name)) != entry["size"]:
        raise DamageError(f"{folder.address(name)} is damaged: it has {size} bytes, but {entry['size']} were written.")
    header = memoryview(bytearray(entry["header_size"]))
    folder.read_into(name, 0, header)
    if checksum(header) != entry["header_checksum"]:
        raise DamageError(f"{folder.address(name)} is damaged: its header does not match its checksum.")


def stated_size(folder: Folder, name: str) -> int:
    """The size of a safetensors file by its own header."""
    length = bytearray(8)
    folder.read_into(name, 0, memoryview(length))
    header = bytearray(min(int.from_bytes(length, "little"), _LARGEST_HEADER))
    try:
        if header:
            folder.read_into(name, 8, memoryview(header))
        ends = [entry["data_offsets"][1] for key, entry in json.loads(header).items() if key != "__metadata__"]
        return 8 + len(header) + int(max(ends, default=0))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamageError(f"{folder.address(name)} is damaged: its header cannot be read.") from error


def read_chunks(folder: Folder, name: str, start: int, checksums: Sequence[str], target: memoryview) -> None:
    """Fills `target` with whole chunks, from the one that begins at byte `start` on."""
    folder.read_into(name, start, target)
    for index, at in enumerate(range(0, len(target), CHUNK)):
        if checksum(target[at : at + CHUNK]) != checksums[index]:
            raise DamageError(
                f"{folder.address(name)} is damaged: the bytes from {start + at} on do not match their checksum."
            )
