"""Sends nested tensors to a neighbouring stage. Each message describes itself, so no two need have the same shapes."""

import json
from collections import deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spola.group.errors import MismatchError
from spola.memory.tensors import NAMES, empty_on

RELAYED = (ValueError, TypeError)
"""The errors that a stage sends in place of a message, so that all raise them."""


class Message(NamedTuple):
    outline: Any
    tensors: list[Tensor]
    needs_gradient: list[bool]


def flatten(value: Any, tensors: list[Tensor]) -> Any:
    """An outline in JSON, with the tensors moved to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if type(value) is dict:
        return {"dict": [flatten(pair, tensors) for pair in value.items()]}
    if type(value) in (tuple, list):
        return {type(value).__name__: [flatten(item, tensors) for item in value]}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"A block gives the next a {type(value).__name__}, but only tensors, numbers, tuples, lists and dicts can pass "
        "between pipeline stages."
    )


def unflatten(outline: Any, tensors: list[Any]) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return tensors[content]
    return {"dict": dict, "tuple": tuple, "list": list}[kind]([unflatten(item, tensors) for item in content])


class Neighbour:
    """The rank `peer` of two groups, one for each direction. A `mark` says which message is meant."""

    def __init__(self, peer: int, outward: dist.ProcessGroup, inward: dist.ProcessGroup, device: torch.device) -> None:
        self._peer, self._outward, self._inward, self._device = peer, outward, inward, device
        self._sending: deque[list[tuple[Any, Tensor]]] = deque()

    def send(self, mark: str, outline: Any, tensors: list[Tensor]) -> None:
        """Does not wait."""
        forms = [[NAMES[one.dtype], list(one.shape), one.requires_grad] for one in tensors]
        self._start({"mark": mark, "outline": outline, "tensors": forms}, tensors)

    def send_error(self, error: Exception) -> None:
        self._start({"error": [[isinstance(error, kind) for kind in RELAYED].index(True), str(error)]}, [])

    def receive(self, mark: str) -> Message:
        text = self._receive(torch.empty(int(self._receive(torch.empty(1, dtype=torch.int64))), dtype=torch.uint8))
        header = json.loads(text.numpy().tobytes())
        if "error" in header:
            raise RELAYED[header["error"][0]](header["error"][1])
        if header["mark"] != mark:
            raise MismatchError(
                f"Rank {dist.get_rank()} is at {mark}, but the stage beside it is at {header['mark']}. All stages must "
                "make the same calls, with equally many micro-batches."
            )
        rooms = (empty_on(shape, getattr(torch, dtype), self._device) for dtype, shape, _ in header["tensors"])
        return Message(header["outline"], list(map(self._receive, rooms)), [flag for _, _, flag in header["tensors"]])

    def finish(self, but: int = 0) -> None:
        """Waits for all but the latest messages, and lets go of their tensors."""
        while len(self._sending) > but:
            for work, _ in self._sending.popleft():
                work.wait()

    def _start(self, header: dict[str, Any], tensors: list[Tensor]) -> None:
        # The header stays on the host, so a GPU is not read for it.
        text = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
        parts = [torch.tensor([len(text)]), text, *(one.detach().to(self._device).contiguous() for one in tensors)]
        self._sending.append([(dist.isend(part, group=self._outward, group_dst=self._peer), part) for part in parts])

    def _receive(self, room: Tensor) -> Tensor:
        dist.recv(room, group=self._inward, group_src=self._peer)
        return room
