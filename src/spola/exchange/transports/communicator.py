"""What the exchanges of one group share."""

import itertools
import secrets
import threading
import weakref
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist

from spola.backend.group import Group
from spola.exchange.background import Background
from spola.group.hosts import connect
from spola.group.rendezvous import roster_from_store
from spola.group.team import live_timeout, roster_of, takes_cpu_tensors


class Team:
    """One window serves all layers of a model, and counts number their exchanges and dispatches."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        roster = roster_of(group)
        self.rank, self.names, self.timeout = roster.rank, roster.names, live_timeout(group)
        self.exchanges, self.dispatches = itertools.count(1), itertools.count(1)
        self.lock = threading.RLock()
        """Held for a whole dispatch, combine or backward pass: each is several calls, with no other between them."""
        hosts = connect(roster) if takes_cpu_tensors(group) else None
        self.connection = hosts.connection if hosts and len(hosts.members) == 1 else None
        """None unless all ranks share memory."""
        leave = self.connection and partial(self.connection.leave, "it exited while an exchange was under way")
        self.background = Background(leave or (lambda: None), self.lock)
        self._store, self._on_spola = roster.store, isinstance(group, Group)
        self._prefix = roster.tell(secrets.token_hex(16))[0] if hosts else ""

    @cached_property
    def twin(self) -> Any:
        """A private group of the same ranks, for a background thread. Collective the first time, through the store.

        On the caller's group, that thread's calls would mix with the caller's in a different order on each rank.
        """
        assert self._store is not None
        store = dist.PrefixStore(self._prefix, self._store)
        if not self._on_spola:
            return dist.ProcessGroupGloo(store, self.rank, len(self.names), timedelta(seconds=self.timeout()))
        twin = Group(roster_from_store(store, self.rank, self.names, self.timeout()))
        weakref.finalize(self, twin.abort).atexit = False
        return twin


_TEAMS: weakref.WeakKeyDictionary[dist.ProcessGroup, Team] = weakref.WeakKeyDictionary()


def team_of(group: dist.ProcessGroup | None) -> Team:
    """Collective the first time. The team lasts as long as its group, so all ranks agree on when that is."""
    if group is None:
        return Team(None)
    if group not in _TEAMS:
        _TEAMS[group] = Team(group)
    return _TEAMS[group]
