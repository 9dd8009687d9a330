"""Near-tied routers of transformers' models, whose inputs differ a little when their layer is run again."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from spola import fleet
from tests.fleet.loops import start
from tests.parallel.models import _COMMON, tiny_config

CONFIGS = {
    "mixtral": lambda: tiny_config("mixtral"),
    "gpt_oss": lambda: tiny_config("gpt_oss"),  # Its softmax comes after the choice.
    "deepseek_v3": lambda: tiny_config("deepseek_v3"),  # It chooses groups first.
    "phimoe": lambda: AutoConfig.for_model("phimoe", num_local_experts=4, **_COMMON),  # It chooses by `max`.
}


def near_tied(architecture, noise):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[architecture]()).train(architecture != "phimoe")  # It samples.
    router = next(child for name, child in model.model.layers[1].mlp.named_children() if name in ("gate", "router"))
    router.weight.data = router.weight.data[:1] + 1e-7 * torch.randn_like(router.weight)
    if getattr(router, "bias", None) is not None:
        router.bias.data.zero_()
    router.register_forward_hook(lambda _, inputs, outputs: noise.append(outputs[-1].tolist()))
    router.register_forward_pre_hook(lambda _, inputs: (inputs[0] + noise[0] * torch.randn(inputs[0].shape[-1]),))
    return model


@pytest.mark.ranks(2, backend="spola")
@pytest.mark.parametrize(
    ("architecture", "checkpoints"),
    [*((name, "blocks") for name in CONFIGS), ("mixtral", "mlp"), ("mixtral", "own"), ("mixtral", "own, reentrant")],
)
def test_a_replay_routes_as_its_forward_pass_did(architecture, checkpoints):
    strategy, noise = start(ep=2, recompute=not checkpoints.startswith("own")), [0.0]
    if checkpoints == "mlp":
        strategy.recompute_configs = {"checkpoints": ["mlp"]}
    model = fleet.distributed_model(near_tied(architecture, noise))
    if checkpoints.startswith("own"):
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in checkpoints})
    batches, gradients = torch.arange(2 * (5, 11)[dist.get_rank()]).view(2, 1, -1), []
    for on_replay in (0.0, 1e-5):
        model.zero_grad()
        torch.manual_seed(0)
        noise[:] = [0.0]
        loss = sum(model(input_ids=ids, labels=ids, use_cache=False).loss for ids in batches)  # Two graphs are alive.
        noise[0] = on_replay
        loss.backward()
        gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if "experts" not in name})
        assert noise[1:3] == noise[:2:-1]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("architecture", CONFIGS)
def test_left_alone_those_routers_would_choose_otherwise(architecture):
    model = near_tied(architecture, noise := [0.0])
    for noise[0] in (0.0, 1e-5):
        torch.manual_seed(0)
        model(input_ids=torch.arange(11)[None])
    assert noise[1] != noise[2]
