"""A server's loop."""

from collections import defaultdict, deque
from collections.abc import Callable

from spola.sparse.table import Spec, Tables, add_up
from spola.sparse.wire import Message, Wire, finish

Save = Callable[[Tables, str], str]
"""Writes the tables as a worker's text asks, and gives the text of the reply."""


class Server:
    """Takes each worker's messages in their order. After its "step" they wait, until the step has been applied."""

    def __init__(self, wire: Wire, tables: Tables, save: Save) -> None:
        self._wire, self._tables, self._save = wire, tables, save
        self._waiting: list[deque[Message]] = [deque() for _ in wire.workers]
        self._pushes: list[list[Message]] = [[] for _ in wire.workers]
        self._stepped: set[int] = set()
        self._stopped: set[int] = set()

    def run(self) -> None:
        """Returns once every worker has stopped. On an error it leaves the group, which tells the others why."""
        try:
            with self._wire.naming_roles():
                while len(self._stopped) < len(self._wire.workers):
                    worker, message = self._wire.receive()
                    self._waiting[worker].append(message)
                    self._catch_up(worker)
                    while len(self._stepped) == len(self._wire.workers):
                        self._apply_step()
                self._wire.group.barrier().wait()
        except BaseException:
            self._wire.group.abort()
            raise

    def _catch_up(self, worker: int) -> None:
        while self._waiting[worker] and worker not in self._stepped:
            match message := self._waiting[worker].popleft():
                case Message("pull", Spec() as spec, ids) if ids is not None:
                    self._wire.send_rows(worker, self._tables.of(spec).pull(ids)).wait()
                case Message("push", asynchronous=True):
                    self._apply([message])
                case Message("push"):
                    self._pushes[worker].append(message)
                case Message("step"):
                    self._stepped.add(worker)
                case Message("flush"):
                    finish(self._wire.send(worker, Message("reply")))
                case Message("save"):
                    finish(self._wire.send(worker, Message("reply", text=self._save(self._tables, message.text))))
                case Message("stop"):
                    self._stopped.add(worker)

    def _apply_step(self) -> None:
        by_table = defaultdict(list)
        for pushes in self._pushes:  # In the order of the workers, so that every run gives the same bits.
            for push in pushes:
                by_table[push.spec].append(push)
            pushes.clear()
        for pushes in by_table.values():
            self._apply(pushes)
        self._stepped.clear()
        for worker in self._wire.workers:
            self._catch_up(worker)

    def _apply(self, pushes: list[Message]) -> None:
        parts = [(push.ids, push.gradients) for push in pushes if push.ids is not None and push.gradients is not None]
        ids, gradients = parts[0]
        if len(parts) > 1:  # Adagrad squares the sum, not each part.
            (ids, _, _), gradients = add_up(parts)
        assert pushes[0].spec is not None
        self._tables.of(pushes[0].spec).push(ids, gradients, pushes[0].lr)
