"""Finds out which ranks of a group share a host, by attaching to each other's windows."""

import hashlib
import os
import secrets
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from spola import _core
from spola.group.errors import PeerError
from spola.group.team import Team


@dataclass(frozen=True)
class Hosts:
    """A group's ranks, parted into hosts, and this rank's connection to those of its own."""

    members: list[list[int]]
    """The ranks of each host, ascending; hosts are in the order of their first ranks."""
    here: list[int]
    """The ranks of this host."""
    windows: list[_core.Window]
    """Their windows."""
    connection: _core.Connection
    """Numbers the ranks by their position in `here`."""
    offset: int
    """Where the caller's bytes start in each window."""
    key: str
    """Random, and the same on all ranks of the group."""

    @cached_property
    def host_of(self) -> dict[int, list[int]]:
        return {rank: host for host in self.members for rank in host}

    @cached_property
    def far(self) -> list[list[int]]:
        return [host for host in self.members if host is not self.host_of[self.here[0]]]

    def agent(self, host: list[int], rank: int) -> int:
        """The rank of `host` that deals with `rank` over the network. Among equal hosts, that is mutual."""
        return host[self.host_of[rank].index(rank) % len(host)]

    def served(self, ranks: Iterable[int]) -> list[list[int]]:
        """For each rank of this host, those of `ranks` whose agent it is. It is its own."""
        columns: dict[int, list[int]] = {agent: [] for agent in self.here}
        for rank in ranks:
            columns[self.agent(self.here, rank)].append(rank)
        return list(columns.values())


def _machine() -> str:
    """Equal for ranks that may be able to share memory."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(os.fsencode(boot + os.environ.get("SPOLA_HOST_ID", ""))).hexdigest()[:32]


def _attach(card: dict[str, Any]) -> _core.Window:
    # In another pid namespace the path leads to some other file, which is better left unopened. Only the peer's own
    # window has its random name.
    path = Path(f"/proc/{card['pid']}/fd/{card['descriptor']}")
    if str(path.readlink()) != f"/memfd:{card['name']} (deleted)":
        raise OSError(f"{path} is not its window")
    return _core.Window(str(path))


def _check_protocols(cards: list[dict[str, Any]], team: Team) -> None:
    for name, card in zip(team.names, cards, strict=True):
        if card["protocol"] != cards[0]["protocol"]:
            raise PeerError(
                f"Rank {team.names[0]} speaks Spola's protocol {cards[0]['protocol']}, but rank {name} speaks "
                f"protocol {card['protocol']}. Install the same version of Spola for every rank."
            )


def _partition(attached: list[int]) -> list[list[int]]:
    """Hosts whose ranks have all attached to each other. Bit b of `attached[a]` says that rank a attached to b."""
    hosts: list[list[int]] = []
    for rank, bits in enumerate(attached):
        for host in hosts:
            if len(host) < _core.MAX_RANKS and all(bits >> peer & attached[peer] >> rank & 1 for peer in host):
                host.append(rank)
                break
        else:
            hosts.append([rank])
    return hosts


def connect(team: Team, nbytes: int = 0) -> Hosts:
    """Collective. Each rank's window gets `nbytes` for the caller, after what the connection itself needs."""
    offset = _core.Connection.reserved_bytes(team.size)
    windows: dict[int, _core.Window] = {}
    ours: dict[str, Any] = {"protocol": _core.PROTOCOL, "name": f"spola-{secrets.token_hex(16)}", "pid": os.getpid()}
    trouble = None
    try:
        if team.store is not None:
            ours["machine"] = _machine()
            windows[team.rank] = _core.Window(ours["name"], offset + nbytes)
            ours["descriptor"] = windows[team.rank].descriptor
    except OSError as error:
        trouble = f"This process cannot make shared memory ({error.strerror})"

    cards = team.gather(ours)
    _check_protocols(cards, team)
    for peer, card in enumerate(cards):
        if peer != team.rank and "descriptor" in ours and "descriptor" in card and card["machine"] == ours["machine"]:
            try:
                windows[peer] = _attach(card)
            except OSError:
                trouble = "Some ranks on this machine cannot open each other's memory (another user or container?)"
    if trouble and team.size > 1:
        # The text is the same for every group, so Python shows it once.
        warnings.warn(f"{trouble}. Spola treats those ranks as separate hosts, which is slower.", stacklevel=1)

    attached = sum(1 << peer for peer in windows).to_bytes(team.size // 8 + 1)
    members = _partition([int.from_bytes(bits) for bits in team.all_gather(attached)])
    here = next(host for host in members if team.rank in host)
    near = [windows[peer] for peer in here] if windows else [_core.Window(offset + nbytes)]
    connection = _core.Connection(here.index(team.rank), near, [team.names[peer] for peer in here])
    return Hosts(members, here, near, connection, offset, cards[0]["name"])
