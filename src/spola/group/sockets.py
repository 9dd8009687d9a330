"""TCP sockets for links: where to listen, and how bytes go between a socket and raw memory."""

import contextlib
import ctypes
import os
import socket
import weakref

import psutil

from spola.group.launchers import is_restarted_on_failure
from spola.memory.tensors import Span

SILENCE_SECONDS = 8
"""If a failed job restarts by itself, a host that acknowledges nothing for this long counts as dead."""
_MOST_VIEWS = 512  # In one call; Linux takes 1,024.
_OPEN: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def listen() -> socket.socket:
    """On the address that Gloo would take: that of GLOO_SOCKET_IFNAME, else of the host's name, else loopback."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        found = sorted((one.family, one.address) for one in psutil.net_if_addrs().get(interface, []))
    else:
        found = []
        with contextlib.suppress(socket.gaierror):
            found = [(one[0], str(one[4][0])) for one in socket.getaddrinfo(socket.gethostname(), None)]
        found.append((socket.AF_INET, "127.0.0.1"))
    for family, address in found:
        if family in (socket.AF_INET, socket.AF_INET6):
            with contextlib.suppress(OSError):
                return _owned(socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN))
    raise ValueError(
        f"GLOO_SOCKET_IFNAME is {interface!r}, but Spola cannot listen there. This host's interfaces are "
        f"{', '.join(psutil.net_if_addrs())}."
    )


def accept(listener: socket.socket) -> socket.socket:
    return _tuned(listener.accept()[0])


def call(address: tuple[str, int], timeout: float) -> socket.socket:
    return _tuned(socket.create_connection(address, SILENCE_SECONDS if is_restarted_on_failure() else timeout))


def view(where: Span) -> memoryview:
    return memoryview((ctypes.c_char * where[1]).from_address(where[0]))


def send_some(connection: socket.socket, views: list[memoryview], flags: int = 0) -> list[memoryview]:
    """Gives what is left."""
    try:
        sent = connection.sendmsg(views[:_MOST_VIEWS], [], flags | socket.MSG_NOSIGNAL)
    except BlockingIOError:
        return views
    for index, one in enumerate(views):
        if sent < len(one):
            return [one[sent:], *views[index + 1 :]]
        sent -= len(one)
    return []


def fill(connection: socket.socket, room: memoryview) -> memoryview:
    left = room
    while left:
        if not (count := connection.recv_into(left, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        left = left[count:]
    return room


def shut(connection: socket.socket) -> None:
    """Wakes the threads that wait on it. What it has taken to send still goes out."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _tuned(connection: socket.socket) -> socket.socket:
    _owned(connection).settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if is_restarted_on_failure():  # Otherwise a run had better outlast a gap in the network.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENCE_SECONDS // 2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
    return connection


def _owned(connection: socket.socket) -> socket.socket:
    _OPEN.add(connection)
    return connection


def _drop_inherited() -> None:
    """Otherwise a forked child would hold its parent's connections open, and the parent would look alive when dead."""
    for connection in list(_OPEN):
        connection.close()


os.register_at_fork(after_in_child=_drop_inherited)
