"""Memory, reads and collectives, as only the stand-in counts them."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM

import spola
from spola import fleet
from spola.checkpoint import Checkpoints
from spola.checkpoint.snapshot import Snapshot
from spola.compat.dtensor import values
from spola.data import Batch
from spola.generate import model as generation
from spola.generate.decoding import Decoder
from spola.generate.run import Continuation
from spola.generate.source import find_source
from spola.kernels import attention_blocks, cross_entropy
from spola.parallel.step import gradients
from spola.train.dry_run import Outline, forecast
from spola.train.model.build import Blueprint
from spola.train.settings import Settings
from spola.train.step.trainer import make_trainer
from tests.exchange import test_gpu
from tests.fleet import loops
from tests.gpu.conftest import ON_GPUS
from tests.gpu.stand_in import collectives, kernels, native, runtime
from tests.parallel.models import own_part, tiny_config

alone, on_two = (pytest.mark.ranks(ranks, backend=ON_GPUS) for ranks in (1, 2))


@contextmanager
def counted():
    """Gives the reads, and the bytes that were added at the peak and in the end."""
    gc.collect()
    native.stand_in_reset_peak()
    held, reads, counts = native.stand_in_held(), native.stand_in_reads(), SimpleNamespace()
    yield counts
    counts.reads, counts.peak = native.stand_in_reads() - reads, native.stand_in_peak() - held
    counts.kept = native.stand_in_held() - held


def trainer_of(config, **flags):
    return make_trainer(Settings(device="cuda", **flags), config)


def batch_of(length, example=None):
    tokens = torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0))
    return Batch(tokens, tokens, torch.arange(length)[None] % (example or length))


def saved(config, folder):
    if dist.get_rank() == 0:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    dist.barrier()
    return str(folder)


@alone
def test_the_stand_in_notices_what_a_gpu_would():
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with counted() as counts:
        x = torch.empty(256, device="cuda")
        assert x.isnan().all()
        assert len(x[x != 0].tolist()) == 256
    assert (counts.reads, counts.kept) == (3, 1024), counts


@on_two
def test_the_stand_in_notices_collectives_in_different_orders():
    groups, x = [dist.new_group(), dist.new_group()], torch.ones(2, 1, device="cuda")
    collectives.calls.clear()
    for work in [dist.all_reduce(x[i], group=groups[i ^ dist.get_rank()], async_op=True) for i in (0, 1)]:
        work.wait()
    with pytest.raises(AssertionError, match="different orders"):
        collectives.assert_one_order()


@on_two
@pytest.mark.parametrize("flags", [{}, {"recompute": True}, {"sharding": 2, "dtype": "bfloat16"}])
def test_a_further_layer_costs_a_step_one_read_for_each_time_that_it_runs(flags):
    reads = []
    for layers in (1, 3):
        (trainer := trainer_of(tiny_config(num_hidden_layers=layers), **flags)).step(batch_of(16, 5), 0.1)
        with counted() as counts:
            trainer.step(batch_of(16, 5), 0.1)
        reads.append(counts.reads)
    assert reads[1] - reads[0] == 2 * (1 + trainer.settings.recompute)
    assert reads[0] <= 11, reads


@on_two
def test_sharding_in_bfloat16_gathers_blocks_in_that_type_keeps_none_and_has_a_group_of_its_own():
    config = tiny_config(
        "deepseek_v3", hidden_size=64, intermediate_size=512, first_k_dense_replace=7, num_hidden_layers=8
    )
    trainer, types = trainer_of(config, sharding=2, recompute=True, dtype="bfloat16", seq_len=8, global_batch=2), {}
    block = trainer.model.model.layers[7]
    block.mlp.register_forward_pre_hook(lambda *_: types.update({n: p.dtype for n, p in block.named_parameters()}))
    collectives.calls.clear()
    with counted() as step:
        trainer.step(batch_of(8), 0.1)
    for name in ("mlp.gate.weight", "input_layernorm.weight", "self_attn.kv_a_layernorm.weight"):
        assert types[name] == torch.float32, name
    assert types["self_attn.o_proj.weight"] == types["mlp.shared_experts.up_proj.weight"] == torch.bfloat16
    groups = {
        kind: {one.group for one in collectives.calls if kind in one.operation} for kind in ("alltoall", "gather")
    }
    assert groups["alltoall"]
    assert groups["gather"]
    assert groups["alltoall"].isdisjoint(groups["gather"])

    held, blocks = [], sum(parameter.numel() for parameter in trainer.model.model.layers.parameters())
    trainer.model.model.norm.register_forward_hook(lambda *_: held.append(native.stand_in_held()))
    trainer.optimizer.zero_grad()
    before = native.stand_in_held()
    trainer.step(batch_of(8), 0.1)
    assert held[0] - before < 2 * blocks / 3  # A copy of every block in bfloat16 would be three times that.
    memory = forecast_of(trainer, config).memory
    assert step.peak == pytest.approx(sum(memory.values()) - memory["weights"], rel=0.25)


def forecast_of(trainer, config):
    outline = Outline(Blueprint(trainer.settings, config).outline(), config)
    return forecast(trainer.settings, trainer.recipe, dist.get_world_size(), outline=outline).loads[0][1]


@alone
@pytest.mark.parametrize(
    ("kind", "dtype", "example"),
    [("qwen3_moe", "float32", None), ("qwen3_moe", "bfloat16", 300), ("gpt_oss", "bfloat16", None)],
)
def test_a_step_takes_memory_by_the_length_and_not_by_its_square(kind, dtype, example):
    peaks, config = [], tiny_config(kind, num_attention_heads=4)
    for length in (512, 2048):
        trainer = trainer_of(config, dtype=dtype, seq_len=length, global_batch=1)
        with counted() as counts, mock.patch.object(attention_blocks, "BLOCK", 128):
            trainer.step(batch_of(length, example), 0.1)
        peaks.append(counts.peak)
    assert peaks[1] < 4.2 * peaks[0]
    assert 0.5 < peaks[1] / forecast_of(trainer, config).memory["activations"] < 2


@alone
def test_the_loss_reads_nothing_and_never_holds_all_logits():
    head = cross_entropy.Head([tuple(torch.randn(rows, 8, device="cuda").requires_grad_() for rows in (512, 1000))])
    with counted() as counts, mock.patch.object(cross_entropy, "GPU_LOGITS_BYTES", 100_000):
        cross_entropy.summed_cross_entropy(head, torch.arange(512, device="cuda"), torch.float32).backward()
    assert counts.reads == 0
    assert counts.peak < 512 * 1000 * 4 / 3


@alone
@pytest.mark.parametrize(("major", "products"), [(9, 6), (8, 0)])
def test_experts_take_torchs_grouped_product_where_it_has_a_kernel_and_keep_no_row(major, products):
    experts, x = spola.Experts(64, 8, 5).cuda(), torch.randn(200, 64, device="cuda").bfloat16().requires_grad_()
    ids, weights = torch.randint(5, (200, 4), device="cuda"), torch.rand(200, 4, device="cuda")
    calls, real = [], nn.functional.grouped_mm
    with (
        mock.patch.object(runtime.card, "major", major),
        mock.patch.object(nn.functional, "grouped_mm", lambda *args, **more: calls.append(1) or real(*args, **more)),
    ):
        with counted() as counts:
            y = experts(x, ids, weights)
        y.sum().backward()
    assert (len(calls), counts.reads) == (products, 1)
    assert counts.kept < y.nbytes + 200 * 4 * 64 * 2, counts


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.idle, self.experts = nn.Linear(8, 6), nn.Linear(8, 8), spola.Experts(8, 8, 4)

    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            weights, ids = self.gate(x.float())[:, :4].softmax(-1).topk(2)
        return x + self.experts(x, ids, weights)


@on_two
def test_sharding_in_16_bits_takes_a_float32_gate_and_unused_layers_within_a_merge():
    for model, x in [
        (nn.Sequential(Gated(), Gated()), torch.randn(4, 8, device="cuda")),
        (loops.build("qwen3_moe"), torch.ones(1, 4, dtype=torch.int64, device="cuda")),
    ]:
        if not x.is_floating_point():
            model.model.layers[0].idle = nn.Linear(8, 8)
        loops.start(sharding=2, stage=1, merge=2, amp={"init_loss_scaling": 1})
        optimizer = fleet.distributed_optimizer(torch.optim.SGD(fleet.distributed_model(model).parameters()))
        for _ in range(2):
            optimizer.minimize(getattr(y := model(x), "logits", y).square().mean())
        for name, parameter in model.named_parameters():
            assert (parameter.grad is None) == (not parameter.requires_grad or "idle" in name), name


@on_two
def test_stages_are_refused_on_a_group_that_cannot_send_cuda_tensors():
    with pytest.raises(ValueError, match="cpu:gloo,cuda:nccl"):
        loops.start(pp=2)


@alone
def test_micro_batches_have_few_widths_and_decoding_asks_for_no_plans(tmp_path):
    trainer = trainer_of(tiny_config(), dtype="bfloat16")
    kernels.attended.clear()
    for length in (3, 90, 128, 129, 300):
        (batch := batch_of(300)).positions[:, length:], batch.labels[:, length:] = -1, -100
        trainer.step(Batch(batch_of(300).tokens, batch.labels, batch.positions), 0.1)
    assert {queries[2] for queries, _, _ in kernels.attended} == {128, 256, 300}
    model = generation.load(find_source(saved(tiny_config(), tmp_path)), device="cuda")
    kernels.attended.clear()
    list(Decoder(model).decode([Continuation(model, [1, 2], max_new_tokens=3)], 1))
    assert {may_plan for _, _, may_plan in kernels.attended} == {False}


@on_two
@pytest.mark.parametrize("lora", [None, 2])
def test_a_save_reads_as_seldom_for_many_layers_as_for_one(tmp_path, lora):
    reads = []
    for layers in (1, 4):
        folder = saved(config := tiny_config(num_hidden_layers=layers), tmp_path / f"model-{layers}")
        (trainer := trainer_of(config, model=folder, lora=lora)).step(batch_of(8), 0.1)
        with Checkpoints(tmp_path / f"run-{layers}", base=folder if lora else None) as checkpoints:
            for step in (1, 2):  # The first compares frozen weights with their files.
                with counted() as counts:
                    checkpoints.save(step, trainer.model, trainer.optimizer, wait=False)
        reads.append(counts.reads)
    assert reads[0] == reads[1] <= 2


@alone
def test_a_snapshot_pins_what_it_needs_for_as_long_as_it_lives():
    gc.collect()
    before, snapshot = sum(runtime.pinned.values()), Snapshot()
    assert snapshot.take([torch.ones(1025 << 4, device="cuda")])[0].sum() == 1025 << 4
    assert sum(runtime.pinned.values()) - before == 1025 << 6
    del snapshot
    assert sum(runtime.pinned.values()) == before


@on_two
def test_generate_holds_only_a_ranks_share_and_takes_the_fewest_gpus_that_fit(tmp_path):
    config = tiny_config("mixtral", hidden_size=128, num_hidden_layers=4, intermediate_size=64)
    source = find_source(saved(config, tmp_path))
    with counted() as counts:
        model = generation.load(source, device="cuda")
        gc.collect()
    whole, experts = (tmp_path / "model.safetensors").stat().st_size, 4 * 4 * 3 * 128 * 64 * 4
    assert counts.kept < 0.51 * (whole + model.get_input_embeddings().weight.nbytes) + 10_000
    for room, gpus in {whole: 1, whole - experts // 4: 2, whole - experts * 0.6: 4, 1: 8}.items():
        with mock.patch.object(runtime.card, "total_memory", room / 0.75):
            assert generation.gpus_needed(source, "auto", None, 8) == gpus


@pytest.mark.ranks(2, 4, backend=ON_GPUS)
def test_fleet_takes_the_cpus_steps_in_one_order_though_its_ranks_use_different_parameters():
    on_two = [{}, {"ep": 2}, {"ep": 2, "sharding": 2, "stage": 3}, {"mp": 2, "ep": 2}]
    for layout in on_two if dist.get_world_size() == 2 else [{"ep": 2}, {"ep": 2, "sharding": 2}]:
        fleet.state._meshes.clear()
        collectives.calls.clear()
        with mock.patch.object(gradients, "BUCKET_BYTES", 1):
            loops.start(**layout)
            plain, model = loops.distribute("moe")
        alone, inner = (torch.optim.SGD(one.parameters(), lr=loops.LR) for one in (plain, model))
        tokens, labels = loops.batch(0, 2 * fleet.data_num())
        loops.plain_step(plain, alone, tokens, labels)
        optimizer = fleet.distributed_optimizer(inner, max_grad_norm=loops.CLIP)
        loops.parallel_step(model, optimizer, tokens.cuda(), labels.cuda())
        for name, parameter in model.named_parameters():
            assert values(parameter).is_cuda
            parts = own_part(parameter, plain.get_parameter(name))
            torch.testing.assert_close(*parts, atol=1e-5, rtol=0, check_device=False, msg=name)
        collectives.assert_one_order()


@pytest.mark.ranks(2)
def test_on_a_group_for_cpus_fleet_says_that_it_moves_a_model_there():
    fleet.init(is_collective=True)
    with pytest.warns(UserWarning, match="moves to the CPU.*cpu:gloo,cuda:nccl"):
        assert fleet.distributed_model(nn.Linear(2, 2, device="cuda")).weight.is_cpu


@on_two
def test_reshard_and_checkpoints_take_cuda_tensors(tmp_path):
    test_gpu.test_reshard_moves_cuda_tensors()
    for saver, loader in (("cpu", "cuda"), ("cuda", "cpu")):
        test_gpu.test_a_checkpoint_moves_between_cpu_and_gpu(saver, loader, tmp_path)
