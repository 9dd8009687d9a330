"""A checkpoint written in one layout loads into any other."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from spola.checkpoint import load_checkpoint, reader as reader_module, save_checkpoint
from tests.checkpoint.models import Net, adamw, assert_same, lay_out, mesh_of, spread, step, trained

ROUNDING = 1e-6  # Vector code rounds a shard's last elements otherwise than the same ones in a whole tensor.


LAYOUTS = ["plain", "ddp", "experts", "columns", "fsdp", "replicated experts", "experts on a row", "nested"]
LAYOUTS += ["fsdp and tensor parallel"]


def alone():
    """Each rank in a group of its own, which stands for a run of one process."""
    return dist.new_subgroups(1)[0]


@pytest.mark.ranks(4)
def test_each_layout_loads_into_others_which_take_the_same_next_step(tmp_path):
    for source in LAYOUTS:
        save_checkpoint(tmp_path / source, *trained(2, source), {"from": source})
    for source, target in zip(LAYOUTS * 2, LAYOUTS[1:] + LAYOUTS[:1] + LAYOUTS[-3:] + LAYOUTS[:-3], strict=True):
        ours = trained(0, target, lambda model: adamw(model, lr=5.0), seed=1)
        assert load_checkpoint(tmp_path / source, *ours) == {"from": source}
        assert_same(ours, trained(2), ROUNDING)
        step(*ours, 2)
        assert_same(ours, trained(3), ROUNDING)


@pytest.mark.ranks(4)
def test_values_pass_through_other_rank_counts_bit_for_bit(tmp_path):
    one, three, rank = alone(), dist.new_group([1, 2, 3]), dist.get_rank()
    mesh = DeviceMesh.from_group(three, "cpu") if rank else None
    reference = trained(2)
    save_checkpoint(tmp_path / f"one {rank}", *reference, group=one)
    dist.barrier()
    if rank:
        model = spread(Net(1), mesh, [Shard(0)], ["experts", "up.weight"])
        optimizer = adamw(model)
        load_checkpoint(tmp_path / "one 0", model, optimizer, group=three)
        save_checkpoint(tmp_path / "three", model, optimizer, group=three)
    dist.barrier()
    for layout in LAYOUTS:
        ours = trained(1, layout, seed=2)
        load_checkpoint(tmp_path / "three", *ours)
        assert_same(ours, reference)
        save_checkpoint(tmp_path / "four", *ours)
        back = trained(0, seed=3)
        load_checkpoint(tmp_path / "four", *back, group=one)
        assert_same(back, reference)


@pytest.mark.ranks(2)
def test_fsdp_computes_with_what_was_loaded_after_a_forward_pass(tmp_path):
    ids = torch.arange(11)
    saved = lay_out(Net(0), "fsdp")
    loaded = lay_out(Net(1), "fsdp")
    with torch.no_grad():
        saved(ids), loaded(ids)  # These leave the parameters gathered.
        save_checkpoint(tmp_path, saved)
        load_checkpoint(tmp_path, loaded)
        assert torch.equal(loaded(ids), Net(0)(ids))


@pytest.mark.ranks(2)
def test_each_rank_writes_and_reads_only_its_part(tmp_path):
    def build(placement):
        model = nn.ParameterDict({name: torch.arange(2.0**22).view(-1, 64) + i for i, name in enumerate("abc")})
        return spread(model, mesh_of(2), [placement], ["a"])

    save_checkpoint(tmp_path, build(Shard(1)))
    assert [round(path.stat().st_size / 2**20) for path in tmp_path.glob("*.safetensors")] == [24, 24]
    model, counts, read = build(Shard(0)), [], reader_module.read_chunks
    model["a"].data.zero_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader_module, "read_chunks", lambda *args: (counts.append(len(args[-1])), read(*args)))
        load_checkpoint(tmp_path, model)
    assert round(sum(counts) / 2**20) == 8 + 16 + 16
    assert torch.equal(model["a"].to_local(), build(Shard(0))["a"].to_local())


@pytest.mark.ranks(3)
def test_the_files_are_safetensors_that_hold_each_element_once(tmp_path):
    save_checkpoint(tmp_path, *trained(1, "experts"))
    found = {}
    for path in tmp_path.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            assert not found.keys() & file.keys()
            found |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    assert torch.equal(found["model/frozen@[3, 0]"], Net().frozen[3:6])
    assert found["optimizer/up.weight/exp_avg"].shape == (12, 6)
    assert "model/head.weight" not in found
    assert json.loads((tmp_path / "manifest.json").read_text())["model"]["head.weight"] == {
        "$tensor": "model/embed.weight"
    }


@pytest.mark.ranks(2)
def test_a_resumed_run_equals_the_unbroken_one_with_dropout(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 1)))
        torch.manual_seed(seed + dist.get_rank())
        return model, adamw(model)

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()

    unbroken = start(0)
    train(*unbroken)
    save_checkpoint(tmp_path, *unbroken)
    train(*unbroken)
    resumed = start(7)
    load_checkpoint(tmp_path, *resumed)
    train(*resumed)
    assert_same(resumed, unbroken)


@pytest.mark.ranks(2)
def test_the_first_ranks_buffers_and_state_are_kept(tmp_path):
    model = nn.BatchNorm1d(3)
    model(torch.arange(6.0).view(2, 3) * (1 + dist.get_rank()))
    save_checkpoint(tmp_path, model, state={"rank": dist.get_rank()})
    assert load_checkpoint(tmp_path, model) == {"rank": 0}
    torch.testing.assert_close(model.running_mean, torch.tensor([0.15, 0.25, 0.35]))
    torch.testing.assert_close(model.running_var, torch.full([3], 1.35))


@pytest.mark.ranks(3)
def test_an_optimizer_whose_state_is_dealt_out_among_the_ranks(tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def zero(model):
        return ZeroRedundancyOptimizer([p for p in model.parameters() if p.requires_grad], torch.optim.AdamW, lr=0.1)

    def plain(model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)

    save_checkpoint(tmp_path, *trained(2, make_optimizer=zero))
    for kind in (plain, zero):
        ours = trained(0, make_optimizer=kind, seed=1)
        load_checkpoint(tmp_path, *ours)
        step(*ours, 2)
        torch.testing.assert_close(ours[0].state_dict(), trained(3)[0].state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_tensor_on_a_mesh_of_some_ranks(tmp_path):
    model = spread(Net(), DeviceMesh("cpu", [1]), [Shard(0)], ["experts"])
    save_checkpoint(tmp_path, model)
    loaded = spread(Net(1), DeviceMesh("cpu", [0]), [Shard(1)], ["experts"])
    load_checkpoint(tmp_path, loaded)
    assert dist.get_rank() == 1 or torch.equal(loaded.experts.to_local(), Net().experts)


@pytest.mark.ranks(2)
def test_ranks_that_do_not_hold_one_model_are_refused(tmp_path):
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"model/bias is F32\[3\] on rank 0, but F32\[4\] on rank 1"):
        save_checkpoint(tmp_path, nn.Linear(2, 3 + rank))
    with pytest.raises(ValueError, match=r"model/down\.bias has other values on rank 1 than on rank 0"):
        save_checkpoint(tmp_path, Net(seed=rank))
    with pytest.raises(ValueError, match="Only one of ranks 0 and 1 has bias"):
        save_checkpoint(tmp_path, nn.LayerNorm(2, bias=bool(rank)))
    with pytest.raises(ValueError, match="parts of model/experts do not make up one tensor"):
        save_checkpoint(tmp_path, spread(Net(), mesh_of(2), [Shard(rank)], ["experts"]))
    with pytest.raises(ValueError, match="On rank 1: state/x is a set"):
        save_checkpoint(tmp_path, Net(), state={"x": {1} if rank else 1})
    uneven = DTensor.from_local(torch.ones(2 + rank), mesh_of(2), [Shard(0)], shape=(5,), stride=(1,))
    with pytest.raises(ValueError, match=r"model/a has a local shape of \[2\], but .* gives \[3\]"):
        save_checkpoint(tmp_path, nn.ParameterDict({"a": nn.Parameter(uneven)}))
    model, optimizer = trained(1, "experts")
    optimizer.state[model.experts]["master"] = model.experts.to_local().detach()
    with pytest.raises(ValueError, match="master for experts is a bare shard"):
        save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(OSError, match=r"is missing\. Every rank must save to the same folder"):
        save_checkpoint(tmp_path / str(rank), Net())
    assert not list(tmp_path.rglob("manifest.json"))
