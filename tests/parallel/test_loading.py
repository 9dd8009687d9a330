import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from spola.models.pretrained.files import weights_fingerprint
from tests.parallel.models import ARCHITECTURES, drawn, loaded, own_part, tiny_config


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each architecture as transformers saves it for the Hub: most with a key for each expert, in several files."""
    folder = tmp_path_factory.mktemp("models")
    for architecture in ARCHITECTURES:
        model = AutoModelForCausalLM.from_config(tiny_config(architecture))
        model.save_pretrained(folder / architecture, max_shard_size="30KB")
    return folder


def assert_holds_its_part(model, whole):
    expected = dict(whole.named_buffers()) | whole.state_dict()
    tensors = dict(model.named_buffers()) | model.state_dict()
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        assert isinstance(tensor, DTensor) == (".experts." in name), name
        assert torch.equal(*own_part(tensor, expected[name])), name
    assert len(list(model.parameters())) == len(list(whole.parameters())), "tied weights must stay tied"


@pytest.mark.ranks(4)
@pytest.mark.parametrize("expert_parallel", [2, 4])
def test_each_rank_loads_its_own_experts(saved, expert_parallel):
    for architecture in ARCHITECTURES:
        model = loaded(saved / architecture, tiny_config(architecture), expert_parallel=expert_parallel)
        assert_holds_its_part(model, AutoModelForCausalLM.from_pretrained(saved / architecture))
        placements = {parameter.placements for parameter in model.parameters() if isinstance(parameter, DTensor)}
        assert placements == {(Shard(0),) if expert_parallel == 4 else (Replicate(), Shard(0))}


@pytest.mark.ranks(3)
def test_new_weights_do_not_depend_on_the_layout():
    for architecture in ARCHITECTURES:
        torch.manual_seed(dist.get_rank())
        config = tiny_config(architecture)
        assert_holds_its_part(drawn(config, 5), drawn(config, 5, whole=True))


def test_new_weights_depend_on_seed_name_and_expert_alone():
    name = "model.layers.1.mlp.experts.down_proj"
    weights = drawn(tiny_config(), 1, whole=True).state_dict()
    larger = drawn(tiny_config(num_experts=9, num_hidden_layers=3, vocab_size=300), 1, whole=True).state_dict()
    reseeded = drawn(tiny_config(), 2, whole=True).state_dict()
    assert torch.equal(larger[name][:5], weights[name])
    experts = [*weights[name], *reseeded[name], *weights[name.replace("1", "0")]]
    assert len({expert[0, 0].item() for expert in experts}) == 15


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_new_weights_follow_the_rules_of_the_model(architecture):
    config = tiny_config(architecture, pad_token_id=3)
    ours, theirs = drawn(config, whole=True), AutoModelForCausalLM.from_config(config)
    tensors = dict(ours.named_buffers()) | ours.state_dict()
    for name, expected in (dict(theirs.named_buffers()) | theirs.state_dict()).items():
        if "inv_freq" in name or len(expected.unique()) == 1:
            assert torch.equal(tensors[name], expected), name
        elif expected.numel() > 100:
            assert tensors[name].std() == pytest.approx(0.2, rel=0.25), name
    assert torch.equal(ours.model.embed_tokens.weight[3] == 0, theirs.model.embed_tokens.weight[3] == 0)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.ranks(4)
def test_no_rank_builds_all_experts():
    with LargestTensor() as largest:
        model = drawn(tiny_config(num_experts=64))
    assert largest.elements == model.model.layers[0].mlp.experts.gate_up_proj.numel() // 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "missing or incomplete: model.norm.weight"),
        (
            lambda t: t.pop("model.layers.1.mlp.experts.2.up_proj.weight"),
            "incomplete: model.layers.1.mlp.experts.gate_up",
        ),
        (
            lambda t: t.pop("model.layers.1.mlp.experts.2.down_proj.weight"),
            "shape: model.layers.1.mlp.experts.down_proj",
        ),
        (lambda t: t.update(stray=torch.ones(1)), "no place in the model: stray"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, change, message):
    AutoModelForCausalLM.from_config(tiny_config()).save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, tiny_config(), whole=True)


def test_fingerprint_follows_the_weights_and_not_the_files(saved, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved / "mixtral")
    model.save_pretrained(tmp_path / "same")
    model.model.layers[1].mlp.gate.weight.data += 1e-3
    model.save_pretrained(tmp_path / "tuned")
    original, same, tuned = (
        weights_fingerprint(str(f)) for f in (saved / "mixtral", tmp_path / "same", tmp_path / "tuned")
    )
    assert original == same != tuned
    (tmp_path / "same" / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"same/model\.safetensors is damaged"):
        weights_fingerprint(str(tmp_path / "same"))


@pytest.mark.ranks(4)
def test_expert_parallel_size_must_divide_the_ranks():
    with pytest.raises(ValueError, match="is 3, but it must divide the 4 ranks: use 1, 2, 4"):
        drawn(tiny_config(), expert_parallel=3)


def test_loading_starts_no_threads_that_read_ahead_and_leaves_other_loaders_alone(saved, monkeypatch):
    monkeypatch.delenv("HF_DEACTIVATE_ASYNC_LOAD", raising=False)
    monkeypatch.delattr("transformers.core_model_loading.ThreadPoolExecutor")
    loaded(saved / "mixtral", tiny_config("mixtral"), whole=True)
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
