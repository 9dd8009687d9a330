"""What only a GPU can show, for `make test-gpu`: with one rank on NCCL and two that share the card through Gloo."""

import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import spola
from spola.bench.exchange_gpu import captured
from spola.launch import choose_devices, launch
from tests.exchange.devices import pack_as_larger_groups_do
from tests.exchange.oracle import Batch, batches, layer, place, same_bits
from tests.kernels.comparing import grouped_linear


def on_gpu(batch):
    return Batch(batch.x.cuda(), batch.ids.cuda(), batch.weights.cuda())


def forward(exchange, batch, matrices, **options):
    routed = exchange.dispatch(batch.x, batch.ids, **options)
    return exchange.combine(grouped_linear(routed.rows, routed.counts, matrices), routed, batch.weights)


def as_the_oracles_experts(exchange, hidden):
    scales = 1 + torch.tensor(exchange.local_experts) / 8
    return (torch.eye(hidden) * scales[:, None, None]).cuda()


@contextmanager
def synchronisations():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.ranks(1, 2)
def test_cuda_tensors_get_triton_and_the_bits_of_the_cpus_kernels():
    ours = batches([700, 300], 7168, 8, 256, torch.bfloat16)[place()[0]]
    theirs, exchange = on_gpu(ours), spola.Exchange(256)
    for quant in (None, "int8", "fp8"):
        expected = exchange.dispatch(ours.x, ours.ids, quant=quant)
        routed = exchange.dispatch(theirs.x.T.contiguous().T, theirs.ids, quant=quant)
        assert (exchange.transport, exchange.kernels) == ("collective", "triton")
        assert torch.equal(routed.rows.view(torch.uint8).cpu(), expected.rows.view(torch.uint8))
        y = exchange.combine(routed.dequantize(), routed, theirs.weights)
        assert same_bits(y.cpu(), exchange.combine(expected.dequantize(), expected, ours.weights))


def test_rows_beyond_four_gibibytes():
    x, exchange = torch.randn(40_000, 7168, dtype=torch.bfloat16, device="cuda"), spola.Exchange(64)
    routed = exchange.dispatch(x, torch.randint(64, (len(x), 8), device="cuda"))
    assert torch.equal(routed.rows[-100:], x[routed.origin[-100:, 1]])
    assert torch.equal(exchange.combine(routed.rows, routed), x * 8)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("capacity", [None, 64])
def test_a_layer_synchronises_once_in_dispatch_and_never_with_a_capacity(packed, capacity):
    (ours,), exchange = batches([9], 32, 3, 4), spola.Exchange(4)
    theirs, matrices = on_gpu(ours), as_the_oracles_experts(exchange, 32).requires_grad_()
    if packed:
        pack_as_larger_groups_do(exchange, theirs, capacity=capacity)
    leaves = [theirs.x.requires_grad_(), theirs.weights.requires_grad_()]
    forward(exchange, theirs, matrices, capacity=capacity).sum().backward()
    with synchronisations() as count:
        y = forward(exchange, theirs, matrices, capacity=capacity)
        gradients = torch.autograd.grad(y.sum(), [*leaves, matrices])
        assert count() == (capacity is None)
    expected = layer(Batch(ours.x.requires_grad_(), ours.ids, ours.weights.requires_grad_()))
    assert_close(y.cpu(), expected)
    assert_close(gradients[:2], torch.autograd.grad(expected.sum(), [ours.x, ours.weights]), check_device=False)


def check_graph(packed=False):
    exchange, rank = spola.Exchange(4), place()[0]
    static, matrices = on_gpu(batches([4], 32, 2, 4)[rank]), as_the_oracles_experts(exchange, 32)
    capacity = 8 * place()[1]
    if packed:
        pack_as_larger_groups_do(exchange, static, capacity=capacity)
    with torch.no_grad():
        replay = captured(lambda: forward(exchange, static, matrices, capacity=capacity))
    for seed in (1, 2):
        ours = batches([4], 32, 2, 4, seed=seed)[rank]
        for name in ("x", "ids", "weights"):
            getattr(static, name).copy_(getattr(ours, name))
        assert_close(replay().cpu(), layer(ours))
    exchange.check()
    static.ids[0, 0] = 9 if rank == 0 else 0
    assert replay().isnan().all()
    with pytest.raises(ValueError, match="holds 9 on rank 0"):
        exchange.check()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("packed", [False, True])
def test_a_decode_step_replays_from_a_cuda_graph_and_its_faults_are_loud(packed):
    check_graph(packed)


@pytest.mark.ranks(1)
def test_an_async_call_runs_on_another_stream_and_wait_orders_its_result():
    (ours,), exchange = batches([64], 256, 2, 4), spola.Exchange(4)
    theirs = on_gpu(ours)
    expected = exchange.dispatch(theirs.x, theirs.ids, capacity=128).rows
    x = torch.zeros_like(theirs.x)
    torch.cuda._sleep(1 << 30)
    pending = exchange.dispatch(x.copy_(theirs.x), theirs.ids, capacity=128, async_op=True)
    assert not pending.is_completed()
    assert torch.equal(pending.wait().rows, expected)


def check_launched():
    check_graph()
    return torch.cuda.current_device(), dist.get_world_size()


def test_launched_ranks_get_a_gpu_each():
    """With several GPUs, this is NCCL between them."""
    devices = choose_devices("auto", min(2, torch.cuda.device_count()))
    assert launch(check_launched, ranks=devices.ranks, backend=devices.backend) == (0, devices.ranks)


@pytest.mark.ranks(2)
def test_reshard_moves_cuda_tensors():
    whole, rank = torch.arange(35.0, device="cuda").view(5, 7), dist.get_rank()
    parts = {Shard(0): whole.chunk(2)[rank], Shard(1): whole.chunk(2, 1)[rank], Replicate(): whole}
    for source in parts:
        for target in parts:
            plan = spola.plan_reshard(whole.shape, spola.Layout([0, 1], [source]), spola.Layout([0, 1], [target]))
            assert torch.equal(plan.run(parts[source].contiguous()), parts[target])


def trained(device, steps):
    torch.manual_seed(steps)
    model = spola.MoE(16, 32, 4, 2).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(8, 16).to(device)).square().sum().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(("saver", "loader"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_moves_between_cpu_and_gpu(saver, loader, tmp_path):
    saved, loaded = trained(saver, 2), trained(loader, 0)
    spola.save_checkpoint(tmp_path / "saved", *saved, {"step": 2})
    assert spola.load_checkpoint(tmp_path / "saved", *loaded) == {"step": 2}
    states = [(model.state_dict(), optimizer.state_dict()["state"]) for model, optimizer in (saved, loaded)]
    assert_close(*states, rtol=0, atol=0, check_device=False)
    x = torch.randn(8, 16)
    assert_close(saved[0](x.to(saver)), loaded[0](x.to(loader)), check_device=False)
    loaded[0](x.to(loader)).sum().backward()
    loaded[1].step()
