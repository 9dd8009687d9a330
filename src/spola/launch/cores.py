"""The cores and the memory that a command may use, and how its ranks share the cores."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cores:
    nodes: list[set[int]]
    """For each NUMA node that has any, the CPUs on which this process may run."""
    count: int
    """The physical cores among them, or fewer if a cgroup's quota pays for fewer."""

    @classmethod
    def read(cls, root: Path = Path("/")) -> "Cores":
        allowed, system = os.sched_getaffinity(0), root / "sys/devices/system"
        listed = sorted(system.glob("node/node*/cpulist"), key=lambda path: int(path.parent.name.removeprefix("node")))
        nodes = [own for path in listed if (own := _cpus(path.read_text()) & allowed)]
        siblings = (_read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in allowed)
        return cls(nodes or [allowed], max(1, int(min([len(set(siblings)), *_quotas(root)]))))

    @property
    def default_ranks(self) -> int:
        return max(2, min(len(self.nodes), self.count))

    def threads(self, ranks: int) -> int:
        """For each rank. OMP_NUM_THREADS counts for each, as under torchrun."""
        asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return int(asked) if asked.isdecimal() and int(asked) else max(1, self.count // ranks)

    def cpus(self, rank: int, ranks: int) -> set[int]:
        """A rank's own nodes, so that the memory it touches is near. All, if the nodes cannot be dealt out evenly."""
        nodes = len(self.nodes)
        is_even = not (ranks % nodes and nodes % ranks) and max(map(len, self.nodes)) <= 1.25 * min(
            map(len, self.nodes)
        )
        first = rank * nodes // ranks
        return set().union(*(self.nodes[first : first + max(1, nodes // ranks)] if is_even else self.nodes))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cpus(text: str) -> set[int]:
    """From a list such as 0-3,8."""
    ends = (part.split("-") for part in text.strip().split(",") if part)
    return {cpu for pair in ends for cpu in range(int(pair[0]), int(pair[-1]) + 1)}


def host_memory(root: Path = Path("/")) -> int:
    """In bytes, or a cgroup's limit if that is less."""
    limits = (numbers[0] for numbers in _limits(root, "memory", ["memory.limit_in_bytes"], "memory.max") if numbers)
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def _quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for numbers in _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max"):
        if len(numbers) == 2 and numbers[0].isdecimal():  # No limit is "max" or -1.
            yield int(numbers[0]) / int(numbers[1])


def _limits(root: Path, controller: str, old_files: list[str], new_file: str) -> Iterator[list[str]]:
    """The words in those files, for this process's cgroup and for those above it, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / path for path in (own, *own.parents)):
            yield " ".join(_read(folder / file) for file in (old_files if controllers else [new_file])).split()
