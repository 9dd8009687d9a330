"""The real planner and executor in one process, with a thread for each rank."""

import math
import queue
import threading
import weakref
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from spola.resharding import plan_reshard
from spola.resharding.planner.route import find_route
from spola.resharding.runtime import executor, transport
from spola.resharding.runtime.executor import SCRATCH_BYTES, Task, execute
from spola.resharding.runtime.transport import Peers
from tests.resharding.cases import Case, numbered, random_move


class Wires:
    """As strict as NCCL: a send ends only once it is received, in order and at exactly its size."""

    def __init__(self):
        self.queues, self.lock = defaultdict(queue.SimpleQueue), threading.Lock()
        self.sent, self.received, self.messages = Counter(), Counter(), Counter()

    def __getitem__(self, key):
        with self.lock:
            return self.queues[key]


class WiredPeers(Peers):
    def swap(self, sends, receives):
        wires, rank = self.group, self.rank
        for peer, message in sends:
            assert message.is_contiguous()
            wires["data", rank, peer].put(message)
            wires.sent[rank] += len(message)
            wires.messages[rank] += 1
        for peer, message in receives:
            data = wires["data", peer, rank].get(timeout=20)
            assert data.shape == message.shape
            message.copy_(data)
            wires.received[rank] += len(data)
            del data
            wires["done", peer, rank].put(None)
        for peer, _ in sends:
            wires["done", rank, peer].get(timeout=20)


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(40) as pool:
        yield pool


def run(threads, moves, world, scratch_bytes=SCRATCH_BYTES, dtype=torch.float64, fresh=True):
    """Runs the moves together and checks every result. Gives the wires."""
    wires, jobs, wholes = Wires(), [[] for _ in range(world)], []
    for shape, source, target in moves:
        route, terms = find_route(shape, source.layout, target.layout), source.terms(shape, dtype)
        wholes.append(source.value(terms))
        for rank in range(world):
            result = torch.full(route.local_shapes(rank)[1], 77, dtype=dtype)
            jobs[rank].append(Task(route, source.local(terms, rank), result, fresh))
    ranks = tuple(sorted({rank for job in jobs[0] for rank in job.route.ranks}))
    peers = [WiredPeers(wires, rank, ranks, torch.device("cpu")) for rank in ranks]
    for done in [threads.submit(execute, jobs[each.rank], each, scratch_bytes) for each in peers]:
        done.result()
    for index, (move, whole) in enumerate(zip(moves, wholes, strict=True)):
        try:
            move[2].assert_holds(whole, [of_rank[index].target for of_rank in jobs])
        except AssertionError as error:
            raise AssertionError(move) from error
    return wires


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.long
def test_random_moves_give_the_slices_of_a_known_tensor_and_move_what_the_plan_says(threads, partial):
    random = Random(partial)
    for _ in range(600):
        world = random.choice([2, 3, 4, 4, 6, 8])
        shape, source, target = move = random_move(random, world, partial)
        wires = run(threads, [move], world, random.choice([SCRATCH_BYTES] * 7 + [2048]), fresh=random.random() < 0.7)
        plan = plan_reshard(shape, source.layout, target.layout)
        for rank in range(world):
            assert (wires.received[rank], wires.sent[rank]) == (8 * plan.received(rank), 8 * plan.sent(rank)), move


def test_many_tensors_share_messages(threads):
    rows, columns, pending = (Case([0, 1, 2], [placement]) for placement in (Shard(0), Shard(1), Partial()))
    moves = [((size, 5), source, columns) for size in range(3, 40) for source in (rows, pending)]
    assert set(run(threads, moves, 3, fresh=False).messages.values()) == {4}  # To two peers, in two steps.


def test_more_ranks_than_one_round_serves(threads):
    rows, columns = Case(range(36), [Shard(0)]), Case(torch.arange(36).flip(0).view(2, 18), [Replicate(), Shard(1)])
    run(threads, [((40, 19), rows, columns), ((3, 19), Case(range(36), [Partial()]), columns)], 36)


@pytest.mark.parametrize("reduction", ["max", "min", "sum"])
def test_integers_are_reduced_exactly_by_ranks_that_hold_no_term(threads, reduction):
    source = Case([[0, 1], [2, 3]], [Partial(reduction), Shard(0)])
    run(threads, [((5, 7), source, Case([0, 1, 2, 3], [Shard(1)]))], 4, dtype=torch.int64)


@pytest.mark.parametrize("scratch_bytes", [256, 3000, 20_000])
@pytest.mark.parametrize("placement", [Shard(0), Partial()])
def test_scratch_memory_stays_under_the_bound(threads, monkeypatch, placement, scratch_bytes):
    live, peak = defaultdict(list), Counter()

    def watched(shape, dtype, device):
        tensor, thread = torch.empty(shape, dtype=dtype), threading.get_ident()
        live[thread] = [ref for ref in live[thread] if ref() is not None] + [weakref.ref(tensor.untyped_storage())]
        peak[thread] = max(peak[thread], sum(storage.nbytes() for ref in live[thread] if (storage := ref())))
        return tensor

    monkeypatch.setattr(transport, "empty_on", watched)
    monkeypatch.setattr(executor, "empty_on", watched)
    shape = (3, 30 if scratch_bytes < 1000 else 1000, 2)
    run(threads, [(shape, Case([0, 1, 2], [placement]), Case([3, 1], [Shard(2)]))] * 2, 4, scratch_bytes)
    assert 0 < max(peak.values()) <= scratch_bytes < 8 * math.prod(shape) / 2


def test_half_floats_are_summed_in_float32(threads):
    # In bfloat16, 256 + 1 is 256.
    route = find_route((5,), Case(range(5), [Partial()]).layout, Case(range(5), [Replicate()]).layout)
    terms = (torch.eye(5) * 255 + 1).bfloat16()
    jobs = [Task(route, term, torch.empty(5, dtype=torch.bfloat16), True) for term in terms]
    wires = Wires()
    peers = [WiredPeers(wires, rank, route.ranks, torch.device("cpu")) for rank in route.ranks]
    list(threads.map(lambda each: execute([jobs[each.rank]], each, SCRATCH_BYTES), peers))
    assert [job.target.tolist() for job in jobs] == [[260] * 5] * 5


def test_large_pieces_travel_from_where_they_lie(threads, monkeypatch):
    monkeypatch.setattr(transport, "empty_on", None)
    whole = numbered((4, 1 << 14))
    wires = run(threads, [(whole.shape, Case([0, 1], [Shard(0)]), Case([1, 0], [Replicate()]))], 2)
    assert wires.received[0] == whole.nbytes // 2
