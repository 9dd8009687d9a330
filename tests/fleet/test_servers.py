import contextlib
import io
import math
import os
import pickle
import re
import runpy
import signal
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import spola
from spola import fleet
from spola.fleet import table_files
from spola.sparse.table import Spec, Table
from spola.sparse.wire import Wire
from tests.fleet.jobs import free_ports, launched, server_variables
from tests.ranks import Ranks

IDS = torch.cat([torch.tensor([0, -1, 2**63 - 1, -(2**63)]), torch.arange(1, 27) * 0x123456789ABCDEF])
TABLES = {"wide": (1, "sgd", 0.5), "deep": (5, "adagrad", 0.1)}
four = pytest.mark.ranks(4, backend=None)


@pytest.fixture
def ports():
    return free_ports(12)


def strategy_with(a_sync=False, **fields):
    strategy = fleet.DistributedStrategy()
    for name, value in {"a_sync": a_sync, **fields}.items():
        setattr(strategy, name, value)
    return strategy


def run_job(work, workers, ports, *args, strategy=None, load=None, hosts=None):
    """As one of four processes: `work(*args)` on the workers, between Fleet's usual calls."""
    rank = int(os.environ["RANK"])
    with launched(server_variables(rank, workers, ports[: 4 - workers]) | {"SPOLA_HOST_ID": (hosts or "aaaa")[rank]}):
        fleet.init(strategy=strategy or strategy_with())
        if fleet.is_server():
            fleet.init_server(load)
            fleet.run_server()
        else:
            fleet.init_worker()
            work(*args)
            fleet.stop_worker()
        assert fleet.util.all_reduce(1, comm_world="all") == 4


def first_rows(name):
    dim, optimizer, _ = TABLES[name]
    return Table(Spec(name, dim, optimizer, 0, 0.5)).pull(IDS)


class Clicks(nn.Module):
    """With ordinary embeddings, it takes positions in IDS in place of the ids."""

    def __init__(self, seed, ordinary=False):
        super().__init__()
        torch.manual_seed(seed)
        self.head, self.rare, self.unused = nn.Linear(5, 1), nn.Linear(5, 1), nn.Linear(1, 1)
        self.ids = torch.arange(len(IDS)) if ordinary else IDS
        for name, (dim, optimizer, lr) in TABLES.items():
            table = fleet.SparseEmbedding(name, dim, optimizer=optimizer, lr=lr, init_range=0.5)
            if ordinary:
                table = nn.EmbeddingBag.from_pretrained(first_rows(name), freeze=False, mode="sum")
            self.add_module(name, table)

    def dense(self):
        return [*self.head.parameters(), *self.rare.parameters(), *self.unused.parameters()]

    def rows(self):
        with torch.no_grad():
            return [getattr(self, name)(self.ids, torch.arange(len(IDS))) for name in TABLES]

    def forward(self, worker, step):
        """The loss on a worker's batch, which uses one table twice, and sometimes not the other."""
        random = torch.Generator().manual_seed(100 * step + worker)
        first, second = self.ids[torch.randint(len(IDS), (2, 9), generator=random)]
        offsets, weights = torch.tensor([0, 2, 2, 7]), torch.rand(9, generator=random)
        hidden = self.deep(first, offsets) + self.deep(second, offsets, weights)
        out = self.head(hidden) + (self.wide(first, offsets) + self.rare(hidden) if worker == step % 3 else 0)
        return (out - torch.randn(4, 1, generator=random)).square().mean()


def dense_optimizer(model):
    return torch.optim.SGD(model.dense(), lr=0.2, momentum=0.5, weight_decay=0.01)


def train_alone(epochs, merge=1, clip=None):
    """Each epoch lists the workers' numbers of updates."""
    model, done = Clicks(0, ordinary=True), 0
    optimizers = [dense_optimizer(model), torch.optim.SGD(model.wide.parameters(), 0.5)]
    optimizers.append(torch.optim.Adagrad(model.deep.parameters(), 0.1))
    for updates in epochs:
        for update in range(max(updates)):
            model.zero_grad()
            steps = range((done + update) * merge, (done + update + 1) * merge)
            workers = [worker for worker, count in enumerate(updates) if update < count]
            torch.stack([model(worker, step) for worker in workers for step in steps]).mean().backward()
            if clip:
                nn.utils.clip_grad_norm_(model.dense(), clip)
            for optimizer in optimizers:
                optimizer.step()
        done += max(updates)
    return model


def train_and_compare(epochs, merge=1, clip=None):
    worker, done = fleet.worker_index(), 0
    model = fleet.distributed_model(Clicks(seed=worker))
    optimizer = fleet.distributed_optimizer(dense_optimizer(model))
    for updates in epochs:
        for step in range(done * merge, (done + updates[worker]) * merge):
            optimizer.clear_grad()
            model(worker, step).backward()
            if clip:
                optimizer.clip_grad_norm_(clip)
            optimizer.step()
        done += max(updates)
        assert fleet.util.all_reduce(updates[worker]) == sum(updates)
    alone = train_alone(epochs, merge, clip)
    assert_close(model.dense(), alone.dense())
    assert_close(model.rows(), alone.rows())
    assert not torch.allclose(model.rows()[0], first_rows("wide"), atol=0.01)
    return model, optimizer


@four
@pytest.mark.parametrize(
    ("epochs", "hosts"),
    [([[4, 4]], "aaaa"), ([[2, 5], [3, 1]], "abab"), ([[1, 0, 4], [3, 2, 0]], "aaaa"), ([[4]], "aaab")],
    ids=str,
)
def test_synchronous_training_is_that_of_one_process_however_the_data_is_shared(ports, epochs, hosts):
    run_job(train_and_compare, len(epochs[0]), ports, epochs, hosts=hosts)


@four
def test_gradient_merge_and_clipping_reach_a_worker_that_has_run_out(ports):
    strategy = strategy_with(gradient_merge=True, gradient_merge_configs={"k_steps": 2, "avg": True})
    run_job(train_and_compare, 2, ports, [[1, 3], [2, 1]], 2, 0.1, strategy=strategy)


def test_one_process_holds_its_tables_itself_and_can_load_them(tmp_path):
    with launched({}):
        fleet.init()
        model, optimizer = train_and_compare([[3]])
        rows = model.rows()
        model(0, 0).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.zero_grad()  # An update that the caller drops.
        optimizer.step()
        fleet.save_tables(tmp_path)
        fleet.init()
        assert torch.equal(model.rows()[1], first_rows("deep"))
        fleet.init_server(tmp_path)
        assert_close(model.rows(), rows, rtol=0, atol=0)


def train_on_a_schedule():
    model = fleet.distributed_model(Clicks(0))
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.dense(), lr=0.1))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    for _ in range(2):
        for step in range(1 + 2 * fleet.worker_index()):
            optimizer.minimize(model(fleet.worker_index(), step))
            schedule.step()
        fleet.barrier_worker()
        first, second = fleet.util.all_gather(nn.utils.parameters_to_vector(model.dense()))
        assert (first == second).all()


@four
def test_dense_parameters_stay_equal_though_schedulers_drift_apart(ports):
    run_job(train_on_a_schedule, 2, ports, strategy=strategy_with(a_sync=True))


def push_without_waiting():
    worker, table = fleet.worker_index(), fleet.SparseEmbedding("a", 3, lr=1.0, init_range=0)
    model = fleet.distributed_model(nn.Linear(1, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters()))
    deadline = time.monotonic() + 30
    while worker == 1 and not table(IDS).all():  # Worker 0's push lands though this worker has made no step.
        assert time.monotonic() < deadline
    for _ in range(1 + 3 * worker):
        optimizer.minimize(table(IDS).sum())
    fleet.barrier_worker()
    assert (table(IDS) == -5 / 2).all()


@four
def test_asynchronous_pushes_land_at_once_and_none_is_lost(ports):
    run_job(push_without_waiting, 2, ports, strategy=strategy_with(a_sync=True))


def drop_an_update():
    table = fleet.SparseEmbedding("a", 3, lr=1.0, init_range=0)
    model = fleet.distributed_model(nn.Linear(3, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), lr=0))
    for weight in [math.nan] + [1.0] * (1 + fleet.worker_index()):
        (model(table(IDS)).sum() * weight).backward()
        if math.isfinite(optimizer.clip_grad_norm_(1.0)):
            optimizer.step()
        optimizer.zero_grad()
    fleet.barrier_worker()
    assert_close(table(IDS), -3 / 2 * model.weight.expand(len(IDS), 3))


@four
def test_an_update_that_is_dropped_for_its_norm_never_reaches_asynchronous_servers(ports):
    run_job(drop_an_update, 2, ports, strategy=strategy_with(a_sync=True))


def choose_modes():
    model = fleet.distributed_model(nn.Linear(1, 1))
    for strategy in (fleet.DistributedStrategy(), strategy_with(a_sync=True), strategy_with(a_sync=False)):
        with warnings.catch_warnings(record=True, action="always") as said:
            fleet.distributed_optimizer(torch.optim.SGD(model.parameters()), strategy)
        told = ["a_sync = False" in str(warning.message) for warning in said]
        assert told == [True] * (fleet.is_first_worker() and strategy == fleet.DistributedStrategy())


@four
def test_the_first_worker_says_when_training_is_asynchronous_only_by_default(ports):
    run_job(choose_modes, 2, ports)


def train_save_and_gather(folder):
    train_and_compare([[1, 2]])
    fleet.save_tables(folder)
    assert fleet.util.all_gather(f"worker {fleet.worker_index()}") == ["worker 0", "worker 1"]


@four
def test_nothing_is_unpickled_by_workers_servers_or_util(ports, tmp_path):
    refuse = mock.Mock(side_effect=AssertionError("unpickled"))
    with (
        mock.patch.multiple(pickle, load=refuse, loads=refuse, Unpickler=refuse),
        mock.patch.object(torch.distributed.distributed_c10d, "_unpickler", refuse),
    ):
        run_job(train_save_and_gather, 2, ports, tmp_path, hosts="abab")
        np.save(objects := io.BytesIO(), np.array([{}]))
        with (
            launched({}),
            mock.patch.object(np, "save", lambda file, *_, **__: file.write(objects.getvalue())),
        ):
            fleet.init()
            with pytest.raises(ValueError, match="allow_pickle=False"):
                fleet.util.all_gather(0)


def count_what_is_pulled():
    sent, send = [], Wire.send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Wire, "send", lambda wire, peer, message: sent.append(message.ids) or send(wire, peer, message))
        rows = fleet.SparseEmbedding("deep", 5, init_range=0.5)(IDS.repeat(3, 2).T)
    assert sorted(torch.cat(sent).tolist()) == sorted(IDS.tolist())
    assert torch.equal(rows, first_rows("deep").repeat(3, 2, 1).transpose(0, 1))
    assert fleet.SparseEmbedding("deep", 5, init_range=0.5)(IDS[:0]).shape == (0, 5)


@four
def test_a_forward_pass_pulls_each_distinct_id_once(ports):
    run_job(count_what_is_pulled, 2, ports)


def step_on(rows):
    model = fleet.distributed_model(Clicks(0))
    fleet.distributed_optimizer(dense_optimizer(model)).minimize(rows(model).square().sum())
    return model


def save_then_go_on(folder):
    train_and_compare([[2, 3]])
    with pytest.raises(spola.CheckpointError, match="could not save"):
        fleet.save_tables(folder / "a file" / "tables")
    fleet.save_tables(folder / "tables")
    if fleet.is_first_worker():
        fleet.save_tables(folder / "tables")
    fleet.barrier_worker()
    torch.save(step_on(lambda model: model.deep(IDS)).rows(), folder / f"rows-{fleet.worker_index()}")


def go_on_from_saved(folder):
    assert_close(step_on(lambda model: model.deep(IDS)).rows(), torch.load(folder / "rows-0"))


@four
def test_tables_load_on_another_number_of_servers_with_adagrads_sums(tmp_path, ports):
    (tmp_path / "a file").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_files, "_BLOCK_BYTES", 200)
        run_job(save_then_go_on, 2, ports[:3], tmp_path)
    assert len(list((tmp_path / "tables").iterdir())) == 3
    for workers, first in ((1, 3), (2, 6), (3, 9)):
        run_job(go_on_from_saved, workers, ports[first:], tmp_path, load=tmp_path / "tables")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tables.json", None, "holds no tables.json"),
        ("tables.json", lambda data: data.replace(b'"dim": 5', b'"dim": 4'), "tables.json is damaged"),
        ("tables.json", lambda data: data[:-9], "tables.json is damaged"),
        ("server-*", None, "safetensors is missing"),
        ("server-*", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "do not match their checksum"),
    ],
)
def test_damaged_tables_are_refused(tmp_path, name, damage, message):
    with launched({}):
        fleet.init()
        step_on(lambda model: model.deep(IDS))
        fleet.save_tables(tmp_path)
        (file,) = tmp_path.glob(name)
        file.unlink() if damage is None else file.write_bytes(damage(file.read_bytes()))
        with pytest.raises(spola.CheckpointError, match=message):
            fleet.init_server(tmp_path)
        assert not torch.equal(Clicks(0).rows()[1], first_rows("deep"))


def train_for_ever(fails=False):
    model = fleet.distributed_model(Clicks(0))
    optimizer = fleet.distributed_optimizer(dense_optimizer(model))
    while True:
        optimizer.minimize(model(0, 0) * 0)
        if fails:
            raise ArithmeticError("a bug")


def train_until_killed(victim, ports, hosts):
    if int(os.environ["RANK"]) == victim:
        send, calls = Wire.send_rows, iter(range(1, 20))
        Wire.send_rows = lambda *args: send(*args) if next(calls, 0) else os.kill(os.getpid(), signal.SIGKILL)
    run_job(train_for_ever, 2, ports, hosts=hosts)


@pytest.mark.parametrize(
    ("victim", "hosts", "message"),
    [(3, "aaaa", "Server 1 died"), (2, "abcd", "Server 0 died"), (1, "aabb", "(Worker|Rank) 1 died")],
)
@pytest.mark.long
def test_a_dead_server_or_worker_is_an_error_on_all_others_within_seconds(ports, victim, hosts, message):
    with Ranks(4, None) as ranks:
        ranks.start(train_until_killed, victim, ports, hosts)
        ranks.outcomes(of=[victim])
        for outcome in ranks.outcomes(deadline=15, of={0, 1, 2, 3} - {victim}):
            assert outcome.kind is spola.PeerError, outcome
            assert re.search(message, outcome.message), outcome


@four
@pytest.mark.parametrize(
    ("fate", "message"),
    [
        ("raises", "a bug"),
        ("cannot load", "holds no tables.json"),
        ("other mode", r"a_sync=False\), but worker 1 is in .*a_sync=True"),
    ],
)
def test_why_one_process_failed_is_told_to_all(ports, tmp_path, fate, message):
    rank = int(os.environ["RANK"])
    strategy = strategy_with(a_sync=(fate, rank) == ("other mode", 1))
    load = tmp_path if (fate, rank) == ("cannot load", 3) else None
    with pytest.raises((spola.PeerError, spola.CheckpointError, ArithmeticError), match=message):
        run_job(train_for_ever, 2, ports, (fate, rank) == ("raises", 0), strategy=strategy, load=load)


@four
def test_a_worker_that_ends_without_stop_worker_is_an_error_on_the_servers(ports):
    with launched(server_variables(int(os.environ["RANK"]), 2, ports[:2])):
        fleet.init()
        if fleet.is_server():
            fleet.init_server()
            with pytest.raises(spola.PeerError, match=r"without calling fleet\.stop_worker"):
                fleet.run_server()


def test_misuse_is_explained():
    with launched({}):
        fleet.init()
        for arguments, message in [
            ({"dim": 0}, "dim is 0"),
            ({"optimizer": "adam"}, "'sgd' or 'adagrad'"),
            ({"lr": -1}, "lr is -1"),
            ({"name": ""}, "name is ''"),
        ]:
            with pytest.raises(ValueError, match=message):
                fleet.SparseEmbedding(**{"name": "a", "dim": 2} | arguments)
        with pytest.raises(ValueError, match=r"ids is float32\[2\]"):
            fleet.SparseEmbedding("a", 2)(torch.ones(2))
        with pytest.raises(RuntimeError, match="Nothing would train the table 'a'"):
            fleet.SparseEmbedding("a", 2)(IDS).sum().backward()
        with pytest.raises(RuntimeError, match="run_server is for a server"):
            fleet.run_server()
        optimizer = fleet.distributed_optimizer(torch.optim.SGD([{"params": []}]))
        with pytest.raises(ValueError, match=r"share the table 'a' have the rates \[0.1, 0.2\]"):
            optimizer.minimize(sum(fleet.SparseEmbedding("a", 2, lr=lr)(IDS).sum() for lr in (0.1, 0.2)))


@four
def test_the_example_learns(ports, tmp_path):
    example, rank = runpy.run_path(str(Path(__file__).parents[2] / "examples/click_prediction.py")), os.environ["RANK"]
    (folder := tmp_path / rank).mkdir()
    example["write_files"](folder, 1500)
    with launched(server_variables(int(rank), 2, ports[:2])), contextlib.redirect_stdout(io.StringIO()) as printed:
        example["take_part"](folder, 2, a_sync=True)
    scores = [float(line.split()[-1]) for line in printed.getvalue().splitlines()]
    assert scores == [] if rank != "0" else scores[0] + 0.1 < scores[1] < scores[2]
