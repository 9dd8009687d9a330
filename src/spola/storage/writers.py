"""Names for writers that no two share, and from which a process of the same host can tell that the writer has ended."""

import hashlib
import os
import re
import secrets
import socket
from pathlib import Path

WRITER = r"[0-9a-f]{12}-\d{1,7}-\d+-[0-9a-f]{8}"
"""The pattern of a name: the host, the process's id, its start, and a random part."""

_PF_EXITING = 0x4


def new_writer() -> str:
    try:
        return f"{_host()}-{os.getpid()}-{_status(os.getpid())[0]}-{secrets.token_hex(4)}"
    except OSError:  # Without /proc, this process counts as one on a host of its own.
        return f"{secrets.token_hex(6)}-{os.getpid()}-0-{secrets.token_hex(4)}"


def is_on_this_host(writer: str) -> bool:
    """Whether this process can see the writer's. Another container counts as another host."""
    try:
        return writer.partition("-")[0] == _host()
    except OSError:
        return False


def has_ended(writer: str) -> bool:
    """Whether the writer's process is known to be gone. Of another host's, nothing is known."""
    if not is_on_this_host(writer):
        return False
    _, pid, start, _ = writer.split("-")
    try:
        os.kill(int(pid), 0)  # Unlike /proc, this also sees the processes of other users.
        started, is_exiting = _status(int(pid))
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return is_exiting or started != int(start)


def is_abandoned(writer: str, silent_seconds: float) -> bool:
    """Whether a writer has died on this host, or has written nothing for a day on any."""
    return silent_seconds > 24 * 3600 or bool(re.fullmatch(WRITER, writer) and has_ended(writer))


def _host() -> str:
    """Equal for processes to which an id means the same process."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()
    described = f"{socket.gethostname()} {boot} {namespace} {os.environ.get('SPOLA_HOST_ID', '')}"
    return hashlib.sha256(os.fsencode(described)).hexdigest()[:12]


def _status(pid: int) -> tuple[int, bool]:
    """When a process started, in ticks since boot, and whether it is past its last instruction. See proc(5)."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    state, flags, start = fields[0], int(fields[6]), int(fields[19])
    return start, state in (b"Z", b"X") or bool(flags & _PF_EXITING)
