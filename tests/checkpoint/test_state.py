"""What one process can save, and what it refuses to load."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from spola.checkpoint import CheckpointError, Checkpoints, load_checkpoint, save_checkpoint
from spola.checkpoint.manifest import read_manifest, write_manifest
from spola.checkpoint.tensorfile import DTYPES
from spola.storage import Folder
from tests.checkpoint.models import Net, adamw, assert_same, flip, step, trained

OPTIMIZERS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_goes_on_bit_for_bit(tmp_path, name, steps):
    def make(model, lr=0.01):
        return getattr(torch.optim, name)(
            model.parameters(), lr, **{"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
        )

    save_checkpoint(tmp_path, *trained(steps, make_optimizer=make))
    ours = trained(2 - steps, make_optimizer=lambda model: make(model, lr=1.0), seed=1)
    assert load_checkpoint(tmp_path, *ours) == {}
    step(*ours, steps)
    reference = trained(steps + 1, make_optimizer=make)
    assert_same(ours, reference)
    assert ours[1].state_dict()["param_groups"] == reference[1].state_dict()["param_groups"]


def test_an_optimizer_that_a_cuda_graph_captured_goes_on_on_the_cpu(tmp_path):
    model, optimizer = trained(2)
    optimizer.param_groups[0]["capturable"] = True
    save_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, *(ours := trained(0, seed=1)))
    step(*ours, 2)
    assert_same(ours, trained(3))


def test_an_optimizer_with_lists_for_state_goes_on_bit_for_bit(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = nn.Linear(5, 5)
        return model, torch.optim.LBFGS(model.parameters(), max_iter=3)

    def train(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = (model(torch.eye(5)) - torch.arange(5)).pow(4).mean()
            loss.backward()
            return loss

        optimizer.step(closure)

    unbroken, resumed = start(0), start(1)
    train(*unbroken)
    save_checkpoint(tmp_path, *unbroken)
    load_checkpoint(tmp_path, *resumed)
    train(*unbroken), train(*resumed)
    assert torch.equal(unbroken[0].weight, resumed[0].weight)


def test_state_follows_names_across_wrappers_groups_and_optimizers(tmp_path):
    def two(model):
        first, *rest = reversed(list(model.parameters()))
        return [torch.optim.AdamW([first], torch.tensor(9.0)), torch.optim.AdamW({"params": p} for p in rest)]

    save_checkpoint(tmp_path, *trained(2, "compiled"))
    model, optimizers = trained(0, make_optimizer=two, seed=1)
    load_checkpoint(tmp_path, model, optimizers)
    assert optimizers[0].param_groups[0]["lr"] == torch.tensor(0.1)
    optimizers[0].param_groups[0]["lr"] = 0.1
    save_checkpoint(tmp_path, model, optimizers)
    ours = trained(0, "compiled", seed=2)
    load_checkpoint(tmp_path, *ours)
    assert_same(ours, trained(2))


def test_master_weights_keep_their_type_and_other_state_follows_its_parameter(tmp_path):
    model = nn.Linear(3, 3, bias=False, dtype=torch.bfloat16)
    optimizer, master = adamw(model), torch.randn(3, 3)
    optimizer.state[model.weight] = {"master": master, "exp_avg": master.bfloat16(), "step": 3}
    save_checkpoint(tmp_path, model, optimizer)
    for dtype in (torch.bfloat16, torch.float64):
        loaded = nn.Linear(3, 3, bias=False, dtype=dtype)
        load_checkpoint(tmp_path, loaded, optimizer := adamw(loaded))
        expected = {"master": master, "exp_avg": master.bfloat16().to(dtype), "step": 3}
        torch.testing.assert_close(optimizer.state[loaded.weight], expected, rtol=0, atol=0)
        assert torch.equal(loaded.weight, model.weight.to(dtype))


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        for name, dtype in DTYPES.items():
            self.register_buffer(name, (torch.rand(3) * 100 * seed).to(dtype))
        self.transposed, self.scalar = nn.Parameter(torch.randn(3, 5).t()), nn.Parameter(torch.randn(()))
        self.extra = {"seed": seed, "scales": [torch.randn(2)]}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_every_type_stride_and_extra_state_comes_back(tmp_path):
    save_checkpoint(tmp_path, Odd(1))
    load_checkpoint(tmp_path, model := Odd(0))
    torch.testing.assert_close(model.state_dict(), Odd(1).state_dict(), rtol=0, atol=0)


def test_the_state_comes_back_equal_and_the_manifest_is_strict_json(tmp_path):
    state = {"n": 10**30, "best": -math.inf, "é": [0.1, None, (1, "a")], "at": Counter({30: 1}), "x": {"$tensor": "a"}}
    save_checkpoint(tmp_path, Net(), None, state)
    assert load_checkpoint(tmp_path, Net()) == state
    assert json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)["state"]["n"] == 10**30


def test_saving_again_replaces_the_checkpoint_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for steps in (1, 2):
        save_checkpoint(tmp_path, *trained(steps))
    with pytest.raises(ValueError, match="state/loss is a Tensor"):
        save_checkpoint(tmp_path, *trained(3), {"loss": torch.tensor(1.0)})
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]
    load_checkpoint(tmp_path, *(ours := trained(0, seed=1)))
    assert_same(ours, trained(2))


def changed(**modules):
    model = Net(1)
    for name, module in modules.items():
        setattr(model, name, module)
    return model, adamw(model)


MISFITS = {
    r"only the model has more\.weight; only the checkpoint has up\.bias": lambda: changed(
        up=nn.Linear(6, 12, bias=False), more=nn.Embedding(1, 1)
    ),
    r"up\.weight has the shape \[13, 6\] in the model, but \[12, 6\]": lambda: changed(up=nn.Linear(6, 13)),
    "up.weight is on the meta device": lambda: changed(up=nn.Linear(6, 12, device="meta")),
    "is SGD, but was AdamW": lambda: (model := Net(1), torch.optim.SGD(model.parameters())),
    r"only the checkpoint has down\.bias, .* and 2 more": lambda: (model := Net(1), adamw(model.up)),
    "holds a parameter .* that is not the model's": lambda: (Net(1), adamw(Net())),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_model_or_optimizer_that_does_not_fit_is_refused_unchanged(tmp_path, message):
    save_checkpoint(tmp_path, *trained(1))
    model, optimizer = MISFITS[message]()
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path, model, optimizer)
    assert torch.equal(model.experts, Net(1).experts)
    assert not optimizer.state


def test_what_would_lose_a_saved_difference_is_refused(tmp_path):
    model, _ = changed(head=nn.Linear(6, 11, bias=False))
    save_checkpoint(tmp_path, model)
    with pytest.raises(ValueError, match=r"ties head\.weight to embed\.weight, but they differ"):
        load_checkpoint(tmp_path, Net())
    with pytest.raises(ValueError, match="was saved without an optimizer"):
        load_checkpoint(tmp_path, model, adamw(model))
    groups = [{"params": p, "weight_decay": 0.5 * (p.ndim > 1)} for p in model.parameters()]
    save_checkpoint(tmp_path, model, torch.optim.AdamW(groups))
    with pytest.raises(ValueError, match=r"in one group, but .*'weight_decay': 0\.5.*'weight_decay': 0\.0"):
        load_checkpoint(tmp_path, model, adamw(model))


def test_a_changed_bit_anywhere_is_noticed_and_changes_nothing(tmp_path):
    save_checkpoint(tmp_path, *trained(1), {"consumed_samples": 64})
    ours = trained(2, seed=1)
    for path in tmp_path.iterdir():
        size = path.stat().st_size
        for at in [*range(0, size, size // 60), size - 2]:
            flip(path, at)
            with pytest.raises(CheckpointError, match=f"{path} is damaged"):
                load_checkpoint(tmp_path, *ours)
            flip(path, at)
    assert_same(ours, trained(2, seed=1))


@pytest.mark.parametrize("rows", [[(0, 3)], [(0, 3), (0, 3)], [(0, 4), (2, 4)], []])
def test_blocks_that_do_not_fill_a_tensor_once_are_noticed(tmp_path, rows):
    model = nn.Linear(1, 6, bias=False)
    save_checkpoint(tmp_path, nn.ParameterDict({"weight": model.weight, "3": torch.ones(3, 1), "4": torch.ones(4, 1)}))
    manifest = read_manifest(Folder(tmp_path))
    tensors = manifest["tensors"]
    tensors["model/weight"]["blocks"] = [tensors[f"model/{n}"]["blocks"][0] | {"offset": [at, 0]} for at, n in rows]
    write_manifest(Folder(tmp_path), manifest | {"model": {"weight": manifest["model"]["weight"]}})
    with pytest.raises(CheckpointError, match="do not fill every element of model/weight once"):
        load_checkpoint(tmp_path, model)


def test_a_checkpoint_of_format_1_still_loads(tmp_path):
    """Written by two ranks. Never write it again: users have checkpoints like it."""
    folder = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "copy")
    model = nn.Linear(2, 3)
    optimizer = adamw(model)
    assert load_checkpoint(folder, model, optimizer) == {"consumed_samples": 48, "best": (3, math.inf)}
    assert model.weight.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert model.bias.tolist() == [6, 7, 8]
    state = optimizer.state[model.weight]
    assert (state["step"], state["exp_avg"].tolist()) == (1, [[5, 5.5], [6, 6.5], [7, 7.5]])
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (0, (0.5, 0.75))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_on_a_gpu_goes_on_bit_for_bit(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.Dropout()).cuda()
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(8, 64, device="cuda")).square().mean().backward()
        optimizer.step()

    train(*(unbroken := start(0)))
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, *unbroken)
        train(*unbroken)
    Checkpoints(tmp_path).resume(*(resumed := start(1)))
    train(*resumed)
    assert_same(resumed, unbroken)
