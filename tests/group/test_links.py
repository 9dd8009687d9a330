import os
import socket
import subprocess
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import spola
from spola.bench.network import become_hosts
from spola.group import links, sockets
from spola.group.links import Links
from spola.group.team import team_of
from spola.memory.tensors import span
from tests.ranks import Ranks
from tests.test_launch import wait_until


def connections():
    return sum(one.status == psutil.CONN_ESTABLISHED for one in psutil.Process().net_connections("tcp"))


class Inbox:
    def __init__(self):
        self.frames = []
        self.links = Links(team_of(), range(links.EAGER_PEERS + 1), self.receive, lambda: None)

    def receive(self, peer, words, nbytes, take):
        take((room := torch.empty(nbytes, dtype=torch.uint8)).data_ptr())
        self.frames.append((peer, words[0], room))


@pytest.mark.ranks(2)
def test_ranks_that_call_each_other_at_once_share_one_connection_and_keep_the_order():
    peer, before = 1 - dist.get_rank(), connections()
    payloads = [torch.arange(size, dtype=torch.int32).view(torch.uint8) for size in (1, 3_000_000, 7)]
    for _ in range(20):
        inbox = Inbox()
        for number, payload in enumerate(payloads):
            inbox.links.send(peer, (number, 0, 0), span(payload[:3]), span(payload[3:]))
        wait_until(lambda inbox=inbox: len(inbox.frames) == 3 and connections() == before + 1)
        assert [(source, number) for source, number, _ in inbox.frames] == [(peer, 0), (peer, 1), (peer, 2)]
        assert all(torch.equal(frame[2], payload) for frame, payload in zip(inbox.frames, payloads, strict=True))
        dist.barrier()
        inbox.links.close("done")
    wait_until(lambda: not any(thread.name == "spola link" for thread in threading.enumerate()))


@pytest.mark.ranks(2)
def test_a_caller_without_the_token_is_hung_up_on_and_a_peer_that_has_gone_is_a_fault():
    inbox, peer = Inbox(), 1 - dist.get_rank()
    host, port, _ = inbox.links._cards[dist.get_rank()]
    with socket.create_connection((host, port)) as stranger:
        stranger.sendall(links._HELLO.pack(b"x", peer))
        assert stranger.recv(1) == b""
    assert (host, inbox.links.faults) == ("127.0.0.1", {})
    if dist.get_rank():
        inbox.links.close("done")
    dist.barrier()
    if not dist.get_rank():
        inbox.links.connect(1)
        wait_until(lambda: inbox.links.faults)
        assert "Rank 1 has died, has left or cannot be reached" in inbox.links.faults[1]
        inbox.links.close("done")


def work_lazily():
    before = connections()
    with mock.patch.object(links, "EAGER_PEERS", 0):
        group = dist.new_group()
    dist.barrier()
    idle = connections() - before
    dist.barrier()
    dist.all_reduce(total := torch.ones(1 << 20), group=group)
    exchange = spola.Exchange(6, group)
    routed = exchange.dispatch(x := torch.randn(4, 8), torch.arange(6).repeat(4, 1))
    torch.testing.assert_close((exchange.combine(routed.rows, routed), total[0].item()), (6 * x, 6.0))
    dist.barrier()
    return idle, connections() - before


@pytest.mark.long
def test_a_rank_of_a_large_group_connects_to_one_rank_of_each_host_when_it_must():
    with Ranks(6, "spola", hosts="aaabbb") as ranks:
        assert ranks.run(work_lazily) == [(0, 2)] * 6  # One for the collectives, and one for the exchange.


def test_an_interface_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth99")
    with pytest.raises(ValueError, match=r"GLOO_SOCKET_IFNAME is 'eth99'.* interfaces are .*lo"):
        sockets.listen()


def lose_the_link():
    os.environ["TORCHELASTIC_MAX_RESTARTS"], sockets.SILENCE_SECONDS = "1", 2
    try:
        become_hosts(1, "spola")
    except ValueError:
        return None
    dist.barrier()
    if dist.get_rank():
        time.sleep(0.2)
        subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
    else:
        time.sleep(0.5)
    start = time.monotonic()
    with pytest.raises(spola.PeerError, match=f"Rank {1 - dist.get_rank()} died: its connection broke"):
        dist.recv(torch.ones(1), 0) if dist.get_rank() else dist.all_reduce(torch.ones(1))
    return time.monotonic() - start


def test_in_a_job_that_restarts_a_silent_host_is_dead_long_before_the_timeout():
    with Ranks(2, "spola") as ranks:
        seconds = ranks.run(lose_the_link)
    if None in seconds:
        pytest.skip("needs `ip`, `tc` and the right to make network namespaces")
    assert max(seconds) < 30
