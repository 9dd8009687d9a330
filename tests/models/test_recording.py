"""`record_routing` and `replay_routing`. The sweep of architectures tries them on every one."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import spola
from spola import fleet
from tests.fleet.loops import assert_same, share, start
from tests.parallel.models import tiny_config

TOKENS = torch.randint(1, 256, (2, 9), generator=torch.Generator().manual_seed(0))


def model_of(architecture="qwen3_moe", seed=0):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(architecture), experts_implementation="eager")


def recorded(model, tokens=TOKENS):
    with torch.no_grad(), spola.record_routing(model) as routing:
        model(input_ids=tokens)
    return dict(routing)


def route_by_hand(model, routing):
    """Qwen3's router, with given experts."""
    for name, ids in routing.items():

        def choose(_router, _inputs, outputs, ids=ids.flatten(0, 1)):  # noqa: B008
            return outputs[0], outputs[0].softmax(-1).gather(1, ids), ids

        model.get_submodule(name.replace("experts", "gate")).register_forward_hook(choose)
    return model


def test_a_recording_of_generate_lines_up_with_the_whole_text():
    model = model_of().eval()
    with torch.inference_mode(), spola.record_routing(model) as routing:
        text = model.generate(TOKENS, max_new_tokens=5, do_sample=True)
    whole = recorded(model, text.clone())
    assert [ids.shape for ids in routing.values()] == [(2, 13, 2)] * 2
    torch.testing.assert_close(dict(routing), {name: ids[:, :-1] for name, ids in whole.items()})
    other = get_peft_model(model_of(seed=1), LoraConfig(target_modules=["q_proj"]))
    with spola.replay_routing(other, routing), spola.record_routing(other) as taken:
        other(input_ids=text.clone()).logits.sum().backward()
    torch.testing.assert_close({name: ids[:, :-1] for name, ids in taken.items()}, dict(routing))
    assert not torch.equal(recorded(other, text.clone())[name := next(iter(whole))], whole[name])


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_router_gets_its_gradient_for_the_replayed_experts(reentrant):
    model, routing = model_of(), recorded(model_of(seed=1))
    expected = route_by_hand(copy.deepcopy(model), routing)
    expected(TOKENS, labels=TOKENS).loss.backward()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with spola.replay_routing(model, routing):
        loss = model(TOKENS, labels=TOKENS, use_cache=False).loss
    loss.backward()
    assert model.model.layers[0].mlp.gate.weight.grad.abs().max() > 1e-3
    assert_same(model, expected)


@pytest.mark.ranks(2, backend="spola")
def test_each_rank_of_a_spread_model_replays_its_own_rows():
    start(ep=2, recompute=True)
    model, routing = model_of(), recorded(model_of(seed=1))
    expected = route_by_hand(copy.deepcopy(model), routing)
    expected(TOKENS, labels=TOKENS).loss.backward()
    model, (own,) = fleet.distributed_model(model), share(TOKENS)
    with spola.replay_routing(model, {name: share(ids)[0] for name, ids in routing.items()}):
        loss = model(own, labels=own).loss
    loss.backward()
    assert_same(model, expected)


def test_a_routing_that_does_not_fit_is_refused():
    model = model_of()
    routing = recorded(model)
    cases = {
        "runs model.layers.0.mlp.experts, but the routing lacks it": dict(list(routing.items())[1:]),
        "has other, but the model lacks it": routing | {"other": TOKENS},
        r"is for \[1, 9\] tokens, but the model runs on \[2, 9\]": {name: ids[:1] for name, ids in routing.items()},
        "at most as many positions": {name: ids.repeat(1, 2, 1) for name, ids in routing.items()},
        "holds 9, but it has 5": {name: torch.full_like(ids, 9) for name, ids in routing.items()},
        "did not take the 1 experts": {name: ids[..., :1] for name, ids in routing.items()},
        "must be integers": {name: ids.float() for name, ids in routing.items()},
    }
    for message, given in cases.items():
        with pytest.raises(ValueError, match=message), spola.replay_routing(model, given):
            model(TOKENS)
    torch.testing.assert_close(recorded(model), routing)
    with spola.record_routing(model):
        model(TOKENS)
        with pytest.raises(ValueError, match="a recording follows one batch"):
            model(TOKENS[:1])
    with pytest.raises(ValueError, match="has no router"), spola.record_routing(torch.nn.Linear(2, 2)):
        pass
