"""What the exchanges of one group share."""

import itertools
import threading
import weakref
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from spola import _core
from spola.backend.group import Group
from spola.exchange.background import Background
from spola.exchange.transports.relay import Relay
from spola.group.deadlock import CallRecord
from spola.group.hosts import connect
from spola.group.join import team_from_store
from spola.group.team import Team

_LENDERS = 3  # Whose cores one rank uses at a time. A layer has too few tasks for more.


class Communicator:
    """One window serves all layers of a model, and counts number their exchanges and dispatches."""

    def __init__(self, team: Team) -> None:
        self.rank, self.names, self.timeout, self._store = team.rank, team.names, team.timeout, team.store
        self.exchanges, self.dispatches = itertools.count(1), itertools.count(1)
        self.lock = threading.RLock()
        """Held for a whole dispatch, combine or backward pass: each is several calls, with no other between them."""
        hosts = connect(team) if team.device == "cpu" else None
        self._key, self._on_spola = hosts.key if hosts else "", isinstance(team.group(), Group)
        self.connection = hosts.connection if hosts and len(hosts.members) == 1 else None
        """None unless all ranks share memory."""
        self.relay = Relay(team, hosts) if hosts and len(hosts.members) > 1 and team.store is not None else None
        record = None
        if self.relay is not None:
            record = CallRecord(self._key, self.names, self.relay.calls.running_call, self.relay.leave)
            weakref.finalize(self, self.relay.close).atexit = False
        if self.connection is not None:
            record = CallRecord(self._key, self.names, self.connection.running_call, self.connection.leave)
        self.background = Background(self.lock, record)

    def share_cores(self) -> None:
        """From now on, this thread lends its cores to the peers while it waits, and its kernels borrow theirs."""
        if self.connection is not None and len(self.names) > 1:
            threads = torch.get_num_threads()
            most = threads * min(len(self.names) - 1, _LENDERS)
            self._shared_cores = _core.SharedCores(self.connection, threads, most)

    @cached_property
    def background_group(self) -> Any:
        """A private group of the same ranks, for a background thread. Collective the first time, through the store.

        On the caller's group, that thread's calls would mix with the caller's in a different order on each rank.
        """
        assert self._store is not None
        store = dist.PrefixStore(self._key, self._store)
        if not self._on_spola:
            return dist.ProcessGroupGloo(store, self.rank, len(self.names), timedelta(seconds=self.timeout()))
        group = Group(team_from_store(store, self.rank, self.names, self.timeout()))
        weakref.finalize(self, group.abort).atexit = False
        return group


_communicators: weakref.WeakKeyDictionary[Team, Communicator] = weakref.WeakKeyDictionary()


def communicator_of(team: Team) -> Communicator:
    """Collective the first time. It lasts as long as the group, so all ranks agree on when that is."""
    if team not in _communicators:
        _communicators[team] = Communicator(team)
    return _communicators[team]
