"""Memory that the ranks of a group write and read one-sidedly."""

import contextlib
import os
import threading
from collections.abc import Iterable
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from spola.channel.channel import CLOSING, DONE, READY, REFUSED, Channel
from spola.channel.paths import LinkedPath, Path, Remote, SharedPath
from spola.group.errors import PeerError
from spola.group.hosts import Hosts, connect
from spola.group.lifetime import AtExit
from spola.group.team import Team, team_of
from spola.memory.tensors import dense
from spola.tracing import traced


def _share_sizes(nbytes: int, team: Team) -> list[int]:
    # Shared memory is granted without limit and fails only when touched, by killing the process.
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fits = isinstance(nbytes, int) and 0 <= nbytes <= limit
    sizes = team.gather(nbytes if fits else repr(nbytes))
    for name, size in zip(team.names, sizes, strict=True):
        if isinstance(size, str):
            raise ValueError(
                f"On rank {name}, nbytes is {size}, but it must be an integer from 0 to {limit}, the machine's memory."
            )
    return sizes


def _memory(hosts: Hosts, peer: int) -> Tensor:
    """The tensor keeps the mapping alive, and its storage holds only the user's bytes."""
    view = hosts.windows[hosts.here.index(peer)].view()[hosts.offset :]
    return torch.frombuffer(view, dtype=torch.uint8) if view else torch.empty(0, dtype=torch.uint8, device="cpu")


class Window:
    """`nbytes` of zeroed memory on each rank of `group`, which every other rank reaches through a channel.

    Making one and closing it are collective. The ranks' sizes may differ.

    Example:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        with spola.Window(1024) as window:
            right, left = (rank + 1) % world_size, (rank - 1) % world_size
            window.channel(right).write(torch.arange(4.0), offset=0, notify=0)
            window.channel(left).wait(0)
            print(window.memory[:16].view(torch.float32))
    """

    def __init__(self, nbytes: int, group: dist.ProcessGroup | None = None) -> None:
        team = team_of(group)
        if team.device != "cpu":
            raise ValueError("A window needs a group that takes CPU tensors, such as one on 'spola' or 'gloo'.")
        sizes = _share_sizes(nbytes, team)
        hosts = connect(team, nbytes)
        self.memory = _memory(hosts, team.rank)
        """This rank's bytes, as uint8. It stays valid after the window closes."""
        far = [peer for peer in range(team.size) if peer not in hosts.here]
        remote = Remote(team, far, _memory(hosts, team.rank)) if far else None  # The caller may rebind `memory`.

        def path_to(peer: int) -> Path:
            if remote is not None and peer in remote.reads:
                return LinkedPath(remote, peer)
            return SharedPath(hosts.connection, hosts.here.index(peer), _memory(hosts, peer))

        self._channels = [Channel(path_to(p), team.names[p], sizes[p], team.timeout) for p in range(team.size)]
        self._ends = [hosts.connection.leave, *([remote.links.close] if remote else [])]
        self._transferring = threading.RLock()
        self._at_exit = AtExit(lambda: self._leave("its process ended with the window open"))

    def channel(self, peer: int) -> Channel:
        """The channel to `peer`, a rank in the group. It may be this rank."""
        self._check_open()
        if not isinstance(peer, int) or not 0 <= peer < len(self._channels):
            raise ValueError(f"peer is {peer!r}, but the group's ranks are 0 to {len(self._channels) - 1}.")
        return self._channels[peer]

    def drain(self) -> None:
        """Returns once all that this rank has started, on any channel, has landed."""
        self._check_open()
        for channel in self._channels:
            channel.drain()

    @traced("transfer")
    def transfer(self, writes: Iterable[tuple[int, Tensor, int]]) -> None:
        """Collective: a batch of (peer, source, offset), which may be empty.

        Nothing is written until every rank has made the call, and it returns once all that was sent to or from this
        rank has landed. If any rank's batch is bad, all raise `ValueError` and no byte moves.
        """
        self._check_open()
        batch, refusal = [], None
        try:
            for peer, source, offset in writes:
                channel = self.channel(peer)
                channel._check_range(source, offset)
                batch.append((channel, dense(source), offset))
        except (ValueError, TypeError) as error:
            refusal = error
        with self._transferring:  # Two threads would take each other's signals.
            self._meet(READY, "it to call transfer", REFUSED if refusal else None)
            if refusers := [channel._name for channel in self._channels if channel._path.wait(REFUSED, 0)]:
                self._meet(DONE, "it to leave transfer")  # Or the next transfer's refusal could be taken for this one.
                raise refusal or ValueError(f"Rank {refusers[0]} called transfer with a write that is not valid.")
            for channel, source, offset in batch:
                channel.write(source, offset)
            self._meet(DONE, "its writes in transfer")
            self.drain()

    def close(self) -> None:
        """Collective: drains, and waits until no peer uses this rank's memory any more, or is gone."""
        if not self._channels or self._at_exit.inherited:
            return
        try:
            for channel in self._channels:
                with contextlib.suppress(PeerError):
                    channel.fence()
                    channel._path.notify(CLOSING)
            for channel in self._channels:
                with contextlib.suppress(PeerError):
                    if not channel._peer_closing:
                        channel._await(CLOSING, "it to close")
                    channel.drain()
        finally:
            self._leave("it closed the window")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is None:
            self.close()
        else:
            self._leave(f"{kind.__name__}: {error}")

    def _meet(self, slot: int, what: str, first: int | None = None) -> None:
        """Returns once all that the peers had started before they came here has landed."""
        for channel in self._channels:
            if first is not None:
                channel._path.notify(first)
            channel.fence()
            channel._path.notify(slot)
        for channel in self._channels:
            channel._await(slot, what)

    def _check_open(self) -> None:
        if not self._channels:
            raise ValueError("This window is closed.")

    def _leave(self, reason: str) -> None:
        if not self._at_exit.cancel():
            return
        for channel in self._channels:
            channel._open_path = None
        ends, self._ends, self._channels = self._ends, [], []
        for end in ends:
            end(reason)
