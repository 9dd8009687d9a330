import os
from types import SimpleNamespace

import pytest
import torch

from spola.launch import launch
from spola.launch.cores import Cores
from spola.train.logs import progress


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Made-up: 8 cores a node, each with two CPUs, numbered as Linux does."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def read(nodes=2, allowed=None, files=None):
        cores, system = 8 * nodes, "sys/devices/system"
        files = {
            **{
                f"{system}/node/node{n}/cpulist": f"{8 * n}-{8 * n + 7},{cores + 8 * n}-{cores + 8 * n + 7}"
                for n in range(nodes)
            },
            f"{system}/node/node99/cpulist": "",  # Memory without CPUs.
            **{
                f"{system}/cpu/cpu{c}/topology/thread_siblings_list": f"{c % cores},{c % cores + cores}"
                for c in range(2 * cores)
            },
            **(files or {}),
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(2 * cores)))
        return Cores.read(tmp_path)

    return read


@pytest.mark.parametrize(("nodes", "ranks", "threads"), [(1, 2, 4), (2, 2, 8), (12, 12, 8)])
def test_each_node_gets_a_rank_with_a_thread_for_each_of_its_cores(machine, nodes, ranks, threads):
    cores = machine(nodes)
    assert (cores.default_ranks, cores.threads(ranks)) == (ranks, threads)
    assert [min(cores.cpus(rank, ranks)) for rank in range(ranks)] == [8 * (rank % nodes) for rank in range(ranks)]
    assert {len(cores.cpus(rank, ranks)) for rank in range(ranks)} == {16}


@pytest.mark.parametrize(
    ("ranks", "firsts", "size"),
    [(1, [0], 64), (2, [0, 16], 32), (3, [0] * 3, 64), (8, [0, 0, 8, 8, 16, 16, 24, 24], 16)],
)
def test_ranks_are_pinned_only_where_the_nodes_can_be_dealt_out_evenly(machine, ranks, firsts, size):
    sets = [machine(4).cpus(rank, ranks) for rank in range(ranks)]
    assert (list(map(min, sets)), set(map(len, sets))) == (firsts, {size})


def test_an_affinity_mask_hides_nodes_and_uneven_ones_are_not_pinned_to(machine):
    assert (machine(4, range(8, 12)).nodes, machine(4, range(8, 12)).threads(2)) == ([{8, 9, 10, 11}], 2)
    assert machine(4, range(9)).cpus(1, 2) == set(range(9))


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 16),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/cpu.max": "900 100",
                "sys/fs/cgroup/a/cpu.max": "450 100",
            },
            4,
        ),
        ({"proc/self/cgroup": "0::/unseen", "sys/fs/cgroup/cpu.max": "50 100"}, 1),
        *(
            (
                {
                    "proc/self/cgroup": "4:memory:/a\n3:cpu,cpuacct:/a",
                    "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us": "100",
                },
                count,
            )
            for quota, count in (("600", 6), ("-1", 16))
        ),
    ],
)
def test_the_tightest_quota_of_a_cgroup_bounds_the_cores(machine, files, count):
    assert machine(files=files).count == count


def test_ranks_follow_omp_num_threads_and_run_on_their_own_node(monkeypatch):
    first, *_, last = sorted(os.sched_getaffinity(0)) * 2
    monkeypatch.setattr(Cores, "read", lambda: Cores([{last}, {first}], 2))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert launch(lambda: (torch.get_num_threads(), os.sched_getaffinity(0)), ranks=2) == (3, {last})


@pytest.mark.parametrize(
    ("dtype", "instructions", "hidden", "advises"),
    [
        ("float32", [torch.bfloat16], 1024, True),
        ("float16", [torch.bfloat16], 1024, True),
        ("bfloat16", [torch.bfloat16], 1024, False),
        ("float32", [], 1024, False),
        ("float32", [torch.bfloat16], 128, False),
    ],
)
def test_a_much_faster_type_is_named(monkeypatch, dtype, instructions, hidden, advises):
    monkeypatch.setattr(progress, "has_instructions", instructions.__contains__)
    assert ("--dtype bfloat16" in (progress.type_advice(dtype, SimpleNamespace(hidden_size=hidden)) or "")) == advises
