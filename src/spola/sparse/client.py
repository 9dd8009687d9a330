"""A worker's way to the tables: on the servers, or in its own process when it is alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spola.compat.compiler import never_compiled
from spola.memory import pool
from spola.sparse.server import Save
from spola.sparse.table import IdsByServer, Spec, Tables, sort_by_server
from spola.sparse.wire import Message, Wire, finish
from spola.tracing import traced


class RowUpdate(NamedTuple):
    spec: Spec
    lr: float
    ids: IdsByServer
    gradients: Tensor
    """Contiguous float32, a row for each distinct id."""


@never_compiled
class Client:
    def __init__(self, wire: Wire) -> None:
        self._wire, self.servers = wire, len(wire.servers)
        self._unconfirmed = False

    @traced("pull")
    def pull(self, spec: Spec, ids: Tensor) -> tuple[IdsByServer, Tensor]:
        """The distinct ids, and their rows."""
        wanted = sort_by_server(ids, self.servers)
        rows, works = pool.empty((len(wanted.ids), spec.dim), torch.float32), []
        with self._wire.naming_roles():
            for server, part, room in self._shares(wanted, rows):
                works += [*self._wire.send(server, Message("pull", spec, part)), self._wire.receive_rows(server, room)]
            finish(works)
        return wanted, rows

    @traced("push")
    def push(self, updates: Sequence[RowUpdate], asynchronous: bool) -> None:
        """Unless `asynchronous`, every worker calls this, with or without updates, and the servers apply the sum."""
        works = []
        with self._wire.naming_roles():
            for spec, lr, ids, gradients in updates:
                for server, part, rows in self._shares(ids, gradients):
                    works += self._wire.send(server, Message("push", spec, part, rows, lr, asynchronous))
            for server in () if asynchronous else self._wire.servers:
                works += self._wire.send(server, Message("step"))
            finish(works)
        self._unconfirmed |= asynchronous

    def flush(self) -> None:
        """Returns once every worker would see what this one has pushed."""
        if self._unconfirmed:
            self._ask(Message("flush"))
            self._unconfirmed = False

    def save(self, request: str) -> list[str]:
        """Each server's reply."""
        return self._ask(Message("save", text=request))

    def stop(self) -> None:
        with self._wire.naming_roles():
            finish([work for server in self._wire.servers for work in self._wire.send(server, Message("stop"))])
            self._wire.group.barrier().wait()  # Or a server could take this process's end for its death.

    def _ask(self, message: Message) -> list[str]:
        with self._wire.naming_roles():
            finish([work for server in self._wire.servers for work in self._wire.send(server, message)])
            return [self._wire.receive(server)[1].text for server in self._wire.servers]

    def _shares(self, ids: IdsByServer, rows: Tensor) -> list[tuple[int, Tensor, Tensor]]:
        shares = zip(self._wire.servers, ids.ids.split(ids.counts), rows.split(ids.counts), strict=True)
        return [share for share in shares if len(share[1])]


@never_compiled
class Local:
    """A client that is its own only server."""

    servers = 1

    def __init__(self, save: Save) -> None:
        self.tables, self._save = Tables(), save

    def pull(self, spec: Spec, ids: Tensor) -> tuple[IdsByServer, Tensor]:
        wanted = sort_by_server(ids, 1)
        return wanted, self.tables.of(spec).pull(wanted.ids)

    def push(self, updates: Sequence[RowUpdate], asynchronous: bool) -> None:
        for spec, lr, ids, gradients in updates:
            self.tables.of(spec).push(ids.ids, gradients, lr)

    def save(self, request: str) -> list[str]:
        return [self._save(self.tables, request)]

    def flush(self) -> None:
        pass

    stop = flush
