"""What workers and servers say to each other: a header of JSON, and tensors whose sizes it gives."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from spola.backend.group import Group
from spola.backend.work import Work
from spola.group.errors import PeerError
from spola.memory import pool
from spola.sparse.table import Spec

_HEADER_BYTES = 512
_HEADER, _BODY = 0, 1  # Tags.
_POLL_INTERVAL = timedelta(seconds=0.5)


@dataclass
class Message:
    kind: str
    """A worker's "pull", "push", "step", "flush", "save" or "stop", or a server's "reply"."""
    spec: Spec | None = None
    ids: Tensor | None = None
    gradients: Tensor | None = None
    lr: float = 0.0
    asynchronous: bool = False
    """Whether a push is applied as it arrives, or held until every worker has sent its "step"."""
    text: str = ""


class Wire:
    """One end of `group`, whose ranks are the workers and then the servers."""

    def __init__(self, group: Group, workers: int) -> None:
        self.group, self.workers, self.servers = group, range(workers), range(workers, group.size())

    def send(self, peer: int, message: Message) -> list[Work]:
        text = message.text.encode(errors="surrogateescape")
        count = None if message.ids is None else len(message.ids)
        fields = [message.kind, message.spec and vars(message.spec), count, message.lr, message.asynchronous, len(text)]
        works = [self.group.send([_tensor(json.dumps(fields).encode().ljust(_HEADER_BYTES))], peer, _HEADER)]
        parts = message.ids, message.gradients, _tensor(text) if text else None
        return works + [self.send_rows(peer, part) for part in parts if part is not None]

    def receive(self, peer: int | None = None) -> tuple[int, Message]:
        """From `peer`, or from any worker. It has no timeout: a worker may be idle, and a save slow, for hours."""
        header = pool.empty((_HEADER_BYTES,), torch.uint8)
        work: Any = (
            self.group.recv_anysource([header], _HEADER) if peer is None else self.group.recv([header], peer, _HEADER)
        )
        while not work.is_completed():
            with contextlib.suppress(PeerError):
                work.wait(_POLL_INTERVAL)
            if peer is None and not work.is_completed():
                for fault in filter(None, map(self.group.fault, self.workers)):
                    raise PeerError(f"{fault}, without calling fleet.stop_worker().")
        source = work.source_rank()
        kind, spec, count, lr, asynchronous, length = json.loads(header.numpy().tobytes())
        message = Message(kind, spec and Spec(**spec), lr=lr, asynchronous=asynchronous)
        if count is not None:
            message.ids = self._take(source, (count,), torch.int64)
        if kind == "push":
            message.gradients = self._take(source, (count, spec["dim"]), torch.float32)
        if length:
            message.text = self._take(source, (length,), torch.uint8).numpy().tobytes().decode(errors="surrogateescape")
        return source, message

    def send_rows(self, peer: int, rows: Tensor) -> Work:
        return self.group.send([rows], peer, _BODY)

    def receive_rows(self, peer: int, rows: Tensor) -> Work:
        return self.group.recv([rows], peer, _BODY)

    @contextlib.contextmanager
    def naming_roles(self) -> Iterator[None]:
        """Turns the ranks in a `PeerError` into workers and servers."""

        def name(match: re.Match[str]) -> str:
            rank = int(match[2])
            role = f"worker {rank}" if rank in self.workers else f"server {rank - len(self.workers)}"
            return role.capitalize() if match[1] == "R" else role

        try:
            yield
        except PeerError as error:
            raise type(error)(re.sub(r"\b([Rr])ank (\d+)", name, str(error))) from None

    def _take(self, peer: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.receive_rows(peer, tensor := pool.empty(shape, dtype)).wait()
        return tensor


def finish(works: list[Work]) -> None:
    for work in works:
        work.wait()


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
