"""Tensors without the memory that they claim, memory that changes under a call, and tensors that overlap."""

import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

import spola
from spola.compat.distributed import all_gather_single, reduce_scatter_single
from tests.backend.data import place, values
from tests.ranks import Ranks

near_and_far = pytest.mark.ranks(2, "aab", backend="spola")
LARGE = (1 << 10, 1 << 8)  # The allocator gives so much back to the system, so that a late access would crash.


def with_storage_of(nbytes, tensor):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def fake(tensor):
    return FakeTensorMode().from_tensor(tensor)


def zero(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)


ODD = {
    "freed": (lambda tensor: with_storage_of(0, tensor), "freed or shrunk"),
    "shrunk": (lambda tensor: with_storage_of(8, tensor), "freed or shrunk"),
    "freed and strided": (lambda tensor: with_storage_of(0, tensor.T.contiguous().T), "freed or shrunk"),
    "fake": (fake, "fake tensor"),
}


def collectives(odd):
    """Calls that write the odd tensor, and calls that only read it."""
    rank, size = place()
    part, whole = (lambda: values(0, shape=(6, 5))), (lambda: values(0, shape=(6 * size, 5)))
    writing = [
        lambda: dist.all_reduce(odd(part())),
        lambda: dist.all_reduce(odd(part()), async_op=True).wait(),
        lambda: dist.broadcast(odd(part()) if rank else part(), 0),
        lambda: all_gather_single(odd(whole()), part()),
        lambda: reduce_scatter_single(odd(part()), whole()),
        lambda: dist.all_to_all_single(odd(whole()), whole()),
        lambda: dist.all_to_all([odd(part()) for _ in range(size)], [part() for _ in range(size)]),
    ]
    reading = [
        lambda: all_gather_single(whole(), odd(part())),
        lambda: dist.all_gather([part() for _ in range(size)], odd(part())),
        lambda: reduce_scatter_single(part(), odd(whole())),
        lambda: dist.all_to_all_single(whole(), odd(whole())),
    ]
    return writing, reading


def on_last_rank(odd):
    rank, size = place()
    return odd if rank == size - 1 else lambda tensor: tensor


@near_and_far
def test_a_tensor_without_memory_on_one_rank_is_refused_on_all():
    for odd, message in ODD.values():
        for call in itertools.chain(*collectives(on_last_rank(odd))):
            with pytest.raises(ValueError, match=message):
                call()
        for post in (dist.isend, dist.irecv):
            with pytest.raises(ValueError, match=message):
                post(odd(values(0)), (dist.get_rank() + 1) % dist.get_world_size())
    dist.barrier()


@near_and_far
def test_a_zero_tensor_is_read_as_zeros_and_never_written():
    writing, reading = collectives(on_last_rank(zero))
    for call in writing:
        with pytest.raises(ValueError, match="immutable zero tensors"):
            call()
    for call in reading:
        call()
    all_gather_single(gathered := torch.ones(4 * dist.get_world_size()), zero(torch.ones(4)))
    assert not gathered.any()


@near_and_far
def test_channels_refuse_them_too():
    rank, size = place()
    with spola.Window(120) as window:
        channel = window.channel((rank + 1) % size)
        for odd, message in ODD.values():
            for call in (channel.write, channel.read, lambda tensor, at: window.transfer([(0, tensor, at)])):
                with pytest.raises(ValueError, match=message):
                    call(odd(values(0)), 0)
        with pytest.raises(ValueError, match="immutable zero tensors"):
            channel.read(zero(values(0)), 0)
        window.memory.fill_(1)
        window.transfer([((rank + 1) % size, zero(values(0)), 0)])
        assert not window.memory.any()


@near_and_far
def test_and_so_do_dispatch_and_combine():
    exchange = spola.Exchange(4)
    x, ids, weights = values(0), values(1, shape=(6, 2), dtype=torch.int64) % 4, values(2, shape=(6, 2))
    routed = exchange.dispatch(x, ids)
    for spoil, message in ODD.values():
        odd = on_last_rank(lambda tensor, spoil=spoil: spoil(tensor.clone()))
        for call in (
            lambda odd=odd: exchange.dispatch(odd(x), ids),
            lambda odd=odd: exchange.dispatch(x, odd(ids)),
            lambda odd=odd: exchange.dispatch(x, ids, odd(weights)),
            lambda odd=odd: exchange.combine(routed.rows, routed, odd(weights)),
        ):
            with pytest.raises(ValueError, match=message):
                call()
    assert not exchange.dispatch(zero(x), ids).rows.any()
    assert not exchange.combine(zero(routed.rows), routed, weights).any()
    assert torch.equal(exchange.combine(routed.rows, routed, weights), x * weights.sum(1, keepdim=True))


def before_the_peers(start):
    """Rank 0 starts a call and changes its tensors while the others have yet to come."""
    rank, size = place()
    if rank:
        dist.recv(torch.empty(1), 0, tag=7)
    started = start(rank == 0)
    for peer in range(1, size) if rank == 0 else ():
        dist.send(torch.empty(1), peer, tag=7)
    return started


@near_and_far
def test_a_call_under_way_keeps_the_memory_that_it_was_given():
    rank, size = place()

    def reduce(changes):
        tensor, kept = values(rank, shape=LARGE), values(rank, shape=LARGE)
        works = [dist.all_reduce(each, async_op=True) for each in (tensor, kept)]
        if changes:
            tensor.data = torch.zeros(1)
            with pytest.raises(RuntimeError, match="not resizable"):
                kept.untyped_storage().resize_(0)
        return works, kept

    works, kept = before_the_peers(reduce)
    for work in works:
        work.wait()
    assert torch.equal(kept, sum(values(peer, shape=LARGE) for peer in range(size)))
    kept.untyped_storage().resize_(0)

    def reduce_shared(_):
        work = dist.all_reduce(tensor := torch.ones(4).share_memory_(), async_op=True)
        return work, tensor.share_memory_()

    work, shared = before_the_peers(reduce_shared)
    work.wait()
    assert shared.tolist() == [size] * 4

    def receive(changes):
        if not changes:
            return dist.isend(values(rank, shape=LARGE), 0) if rank == size - 1 else None
        work = dist.irecv(tensor := torch.empty(LARGE), size - 1)
        tensor.data = torch.zeros(1)
        return work

    if work := before_the_peers(receive):
        work.wait()

    exchange, ids = spola.Exchange(size), torch.full((LARGE[0], 1), (rank + 1) % size)
    exchange.dispatch(torch.ones(LARGE), ids, async_op=True).wait()

    def dispatch(changes):
        pending = exchange.dispatch(x := values(rank, shape=LARGE), own := ids.clone(), async_op=True)
        if changes:
            x.data, own.data = torch.zeros(1), torch.zeros(1, dtype=torch.int64)
        return pending

    assert torch.equal(before_the_peers(dispatch).wait().rows, values((rank - 1) % size, shape=LARGE))


@near_and_far
@pytest.mark.parametrize("length", [8, 100_000])
def test_tensors_that_overlap_give_what_separate_ones_would(length):
    rank, size = place()

    def memory(of):
        return values(of, shape=((size + 2) * length,))

    for start, async_op in itertools.product(range(0, (size + 1) * length + 1, length // 2), (False, True)):
        whole, part = slice(length, (size + 1) * length), slice(start, start + length)
        ours = memory(rank)
        work = all_gather_single(ours[whole], ours[part], async_op=async_op)
        assert not async_op or work.wait()
        assert torch.equal(ours[whole], torch.cat([memory(peer)[part] for peer in range(size)])), start
        ours = memory(rank)
        work = reduce_scatter_single(ours[part], ours[whole], async_op=async_op)
        assert not async_op or work.wait()
        assert torch.equal(ours[part], sum(memory(peer)[whole].chunk(size)[rank] for peer in range(size))), start
    ours, shifted = memory(rank), slice(length // 2, length // 2 + size * length)
    dist.all_to_all(list(ours[whole].chunk(size)), list(ours[shifted].chunk(size)))
    assert torch.equal(ours[whole], torch.cat([memory(peer)[shifted].chunk(size)[rank] for peer in range(size)]))


def call_alone(name):
    if dist.get_rank() == 0:
        options = dist.BroadcastOptions() if name == "broadcast" else dist.AllreduceOptions()
        options.timeout, options.asyncOp = timedelta(seconds=0.3), name != "blocking"
        call = dist.group.WORLD.broadcast if name == "broadcast" else dist.group.WORLD.allreduce
        call([torch.ones(4)], options).wait()


@pytest.mark.parametrize(("name", "hosts"), [("blocking", None), ("async", None), ("broadcast", "ab")])
def test_a_calls_own_timeout_counts(name, hosts):
    with Ranks(2, "spola", hosts) as ranks:
        failure, _ = ranks.attempt(call_alone, name)
    assert failure.kind is spola.PeerError
    assert "timed out" in failure.message
    assert "120" not in failure.message
