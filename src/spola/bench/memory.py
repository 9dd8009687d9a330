"""The peak memory of a call."""

import re
from collections.abc import Callable
from pathlib import Path

from spola.memory.pool import release_memory


def _status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def extra_mib(call: Callable[[], object], result_bytes: int) -> float:
    """The peak memory of `call` beyond its inputs and results, with all shared memory that this rank has touched."""
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_mib("VmRSS") - _status_mib("RssShmem")
    call()
    return _status_mib("VmHWM") - before - result_bytes / 2**20
