"""`spola.Experts` behind a router of the user's, and `experts_implementation="spola"`."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import spola
from spola import fleet
from spola.models import expert_layer
from tests.fleet.loops import assert_same, share, start
from tests.parallel.models import ARCHITECTURES, tiny_config

FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": torch.relu,
    "relu2": lambda x: x.relu() ** 2,
    torch.tanh: torch.tanh,
}
TOKENS = torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(0))


def by_hand(experts, x, ids, weights, function):
    first = experts.gate_up_proj if experts.has_gate else experts.up_proj
    inner = torch.einsum("...h,...knh->...kn", x, first[ids])
    inner = function(inner.chunk(2, -1)[0]) * inner.chunk(2, -1)[1] if experts.has_gate else function(inner)
    return torch.einsum("...kn,...khn,...k->...h", inner, experts.down_proj[ids], weights * (ids >= 0))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_experts_give_the_weighted_sum_and_its_gradients(activation, gated):
    torch.manual_seed(0)
    experts, ids = spola.Experts(8, 6, 5, activation, gated), torch.randint(-1, 5, (3, 7, 2))
    x, weights, grad = torch.randn(3, 7, 8).requires_grad_(), torch.rand(3, 7, 2).requires_grad_(), torch.randn(3, 7, 8)
    with mock.patch.object(expert_layer, "run_experts", wraps=expert_layer.run_experts) as fused:
        results = experts(x, expert_ids=ids, weights=weights), by_hand(experts, x, ids, weights, FUNCTIONS[activation])
    assert fused.called == isinstance(activation, str)
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y, [x, weights, *experts.parameters()], grad)) for y in results)
    )
    torch.testing.assert_close(pickle.loads(pickle.dumps(experts))(x, ids, weights), results[0])


def test_bad_arguments_are_named():
    experts, x = spola.Experts(8, 6, 5), torch.randn(3, 8)
    with pytest.raises(ValueError, match="activation is 'swiglu'"):
        spola.Experts(8, 6, 5, "swiglu")
    with pytest.raises(ValueError, match=r"expert_ids \[3\]"):
        experts(x, torch.zeros(3, dtype=torch.int64), torch.ones(3))
    with pytest.raises(ValueError, match="expert_ids holds 5"):
        experts(x, torch.full((3, 1), 5), torch.ones(3, 1))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 6), spola.Experts(8, 4, 6, "relu2", gated=False)
        self.is_reference = False

    def forward(self, x):
        weights, ids = self.router(x).sigmoid().topk(2)
        if self.is_reference:
            return x + by_hand(self.experts, x, ids, weights, FUNCTIONS["relu2"])
        return x + self.experts(x, ids, weights)


@pytest.mark.ranks(2, backend="spola")
@pytest.mark.parametrize(
    "layout", [{"ep": 2, "recompute": True}, {"ep": 2, "sharding": 2}, {"sharding": 2, "stage": 2}, {}]
)
def test_fleet_trains_and_saves_experts_behind_any_router(layout, tmp_path):
    start(**layout)
    torch.manual_seed(0)
    plain, x = nn.Sequential(Own(), Own()), torch.randn(4, 5, 8)
    model = fleet.distributed_model(copy.deepcopy(plain))
    for block in plain:
        block.is_reference = True
    plain(x).square().mean().backward()
    model(*share(x)).square().mean().backward()
    assert_same(model, plain)
    spola.save_checkpoint(tmp_path, model)
    spola.load_checkpoint(tmp_path, whole := nn.Sequential(Own(), Own()))
    torch.testing.assert_close(whole.state_dict(), plain.state_dict())


def both(architecture, adapts=False):
    for implementation in ("spola", "eager"):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config(architecture), experts_implementation=implementation)
        targets = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        yield get_peft_model(model, LoraConfig(r=3, init_lora_weights=False, **targets)) if adapts else model


def loss_and_gradients(model):
    (loss := model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss).backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_one_word_gives_the_fused_experts_and_forms_no_merged_weight(architecture, adapts):
    ours, theirs = both(architecture, adapts)
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    with (
        mock.patch.object(expert_layer, "run_experts", wraps=expert_layer.run_experts) as fused,
        mock.patch.object(nn.utils.parametrize, "register_parametrization", side_effect=AssertionError),
    ):
        found = loss_and_gradients(ours)
    assert fused.called
    torch.testing.assert_close(found, loss_and_gradients(theirs), atol=2e-5, rtol=1e-3)


@torch.no_grad()
def test_peft_still_switches_copies_and_merges_its_adapters():
    def logits(model):
        yield model(input_ids=TOKENS).logits
        with model.disable_adapter():
            yield model(input_ids=TOKENS).logits
        torch.manual_seed(1)
        model.add_adapter("other", model.peft_config["default"])
        model.set_adapter("other")
        yield copy.deepcopy(model)(input_ids=TOKENS).logits
        yield (merged := model.merge_and_unload())(input_ids=TOKENS).logits
        merged.set_experts_implementation("eager")
        yield pickle.loads(pickle.dumps(merged))(input_ids=TOKENS).logits

    torch.testing.assert_close(*(list(logits(model)) for model in both("qwen3_moe", True)), atol=1e-4, rtol=1e-3)


@pytest.mark.ranks(2)
def test_it_needs_no_peer_and_also_serves_transformers_own_expert_parallelism(tmp_path):
    ours, theirs = both("mixtral")
    expected = theirs(TOKENS).logits
    if dist.get_rank() == 0:
        torch.testing.assert_close(ours(TOKENS).logits, expected)
    theirs.save_pretrained(tmp_path)
    dist.barrier()
    layout = DistributedConfig(tp_size=2, ep_size=2)
    cut = AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=layout, experts_implementation="spola")
    torch.testing.assert_close(cut(TOKENS).logits, expected)
