import pytest
import torch.distributed as dist

from spola.bench import options, servers, slots


@pytest.mark.ranks(2)
def test_the_server_benchmark_fills_the_whole_table():
    records = servers.measure(options.Servers(rows=1024, dim=16, batch=100, rounds=1))
    assert [record["rows_and_state_MiB"] * 16 for record in records] == [1, 1, 2, 2]
    assert dist.get_rank() == 1 or all(record["known_Mrows/s"] > 0 for record in records)


def test_the_slot_benchmark_reads_its_own_files(monkeypatch):
    monkeypatch.setattr(slots, "time_in_turn", lambda calls, rounds: {n: call() or 0.5 for n, call in calls.items()})
    for record in next(slots.run(options.Slots(megabytes=0.1, batch=64, rounds=1)))[1]:
        assert record["spola_MB/s"] == record["python_MB/s"] == 2 * record["file_MB"]
