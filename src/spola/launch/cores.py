"""The cores that a command may use, and how its ranks share them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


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


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of this process's cgroup and of those above it, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / path for path in (own, *own.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_read(folder / file) for file in files).split()
            if len(numbers) == 2 and numbers[0].isdecimal():  # No limit is "max" or -1.
                yield int(numbers[0]) / int(numbers[1])
