"""One layer's experts, forward and backward, beside transformers' on torch's grouped product."""

from functools import partial

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from spola.bench import options
from spola.bench.runner import Record, Results, time_in_turn
from spola.bench.training import SPOLA, machine, peer_types
from spola.compat.transformers_models import choose_experts
from spola.launch import choose_devices, launch


def measure(given: options.Experts, device: str) -> list[Record]:
    tokens, dtype = given.tokens or (512 if device == "cpu" else 32_768), getattr(torch, peer_types(device)[-1])
    config = Qwen3MoeConfig(
        hidden_size=given.hidden, num_experts=given.experts, moe_intermediate_size=given.expert_hidden
    )
    with torch.device(device):
        experts = Qwen3MoeExperts(config).to(dtype)
        x, grad = torch.randn(2, tokens, given.hidden).to(dtype)
        scores, ids = torch.randn(tokens, given.experts).topk(given.top_k)
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[2] ** -0.5)
    inputs = [x.requires_grad_(), scores.softmax(1).to(dtype).requires_grad_(), *experts.parameters()]

    def step(implementation: str) -> list[Tensor]:
        choose_experts(config, implementation)
        y = experts(x, ids, inputs[1])
        return [y.detach(), *torch.autograd.grad(y, inputs, grad)]

    contenders = {name: partial(step, name) for name in (SPOLA, "grouped_mm")}
    for ours, theirs in zip(*(call() for call in contenders.values()), strict=True):
        if not (error := float((ours - theirs).float().norm() / theirs.float().norm())) < 0.03:
            raise RuntimeError(f"A result of shape {list(ours.shape)} differs from transformers' by {error:.1%}.")
    seconds = time_in_turn(contenders, rounds=given.rounds)
    operations = 18 * tokens * given.top_k * given.hidden * given.expert_hidden
    return [
        {
            "experts": name,
            "tokens": tokens,
            "time_ms": time * 1e3,
            "TFLOPS": operations / time / 1e12,
            "speedup": seconds["grouped_mm"] / time,
            "machine": machine(device),
        }
        for name, time in seconds.items()
    ]


def run(given: options.Experts) -> Results:
    if given.top_k > given.experts:
        raise ValueError(f"--top-k is {given.top_k}, but it must be at most the number of experts.")
    devices = choose_devices(given.device, 1)
    title = f"{given.experts} experts of {given.hidden} x {given.expert_hidden}, top-{given.top_k}"
    yield (
        f"{title}, in {peer_types(devices.type)[-1]}",
        launch(measure, given, devices.type, ranks=1, backend=devices.backend),
    )
