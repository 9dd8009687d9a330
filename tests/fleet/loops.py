"""Users' models and training loops, and the same training in one process."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import AutoModelForCausalLM

import spola
from spola import fleet
from spola.models.absent import Absent
from tests.parallel.models import own_part, tiny_config

LR, CLIP, VOCABULARY = 0.5, 0.25, 23


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)
        self.moe = spola.MoE(8, 6, experts, 2, shared_experts=1) if experts else None

    def forward(self, x):
        x = x + self.down(self.up(self.norm(x)).tanh())
        return x if self.moe is None else x + self.moe(x)


class Net(nn.Module):
    """Has tied weights, frozen ones, a scalar, a layer that only sequences with token 1 use, and one that none use."""

    tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise", "head": "colwise_gather_output"}  # noqa: RUF012

    def __init__(self, experts=6):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8, padding_idx=VOCABULARY - 2)
        self.blocks = nn.ModuleList(Block(experts) for _ in range(2))
        self.rare, self.idle, self.head = nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(8, VOCABULARY)
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.head.weight = self.embed.weight
        self.blocks[0].up.requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        if (tokens == 1).any():
            x = x + self.rare(x) * (tokens == 1).any(1)[:, None, None]
        return self.head(x) * self.gain


def build(kind, seed=0):
    torch.manual_seed(seed)
    if kind in ("moe", "dense"):
        return Net(6 if kind == "moe" else 0)
    config = tiny_config(kind, vocab_size=VOCABULARY, **({"attention_bias": True} if kind == "qwen3_moe" else {}))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").train()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    model.model.layers[0].input_layernorm.requires_grad_(False)
    return model


def start(dp=None, sharding=1, mp=1, ep=1, stage=None, recompute=False, merge=None, amp=None, pp=1):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": dp or -1, "sharding_degree": sharding, "mp_degree": mp, "ep_degree": ep}
    strategy.hybrid_configs["pp_degree"] = pp
    strategy.recompute = recompute
    if stage:
        strategy.sharding_configs["stage"] = stage
    if merge:
        strategy.gradient_merge, strategy.gradient_merge_configs = True, {"k_steps": merge}
    if amp is not None:
        strategy.amp, strategy.amp_configs = True, amp
    fleet.init(is_collective=True, strategy=strategy)
    return strategy


def batch(step, samples):
    """Label counts differ, samples 2 and 3 have none, and only the first has token 1."""
    tokens = torch.randint(2, VOCABULARY, (samples, 4), generator=torch.Generator().manual_seed(step))
    tokens[0, 0] = 1
    labels = tokens.roll(1, 1)
    labels[1:2, :3], labels[2:4] = -100, -100
    return tokens, labels


def summed_loss(model, tokens, labels):
    output = model(tokens)
    return functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1), labels.flatten(), reduction="sum")


def plain_step(model, optimizer, tokens, labels):
    optimizer.zero_grad()
    (summed_loss(model, tokens, labels) / (labels != -100).sum()).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    optimizer.step()
    return norm.item()


def share(*tensors):
    return [tensor.tensor_split(fleet.data_num())[fleet.data_index()] for tensor in tensors]


def parallel_step(model, optimizer, tokens, labels, merge=1):
    tokens, labels = share(tokens, labels)
    scale = fleet.loss_scale((labels != -100).sum())
    for micro in zip(tokens.chunk(merge), labels.chunk(merge), strict=True):
        optimizer.zero_grad()
        optimizer.minimize(summed_loss(model, *micro) * scale)


def assert_same(model, plain, gradients=True, tolerance=1e-4):
    assert dict(model.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    for name, ours in model.named_parameters():
        if isinstance(ours, Absent):
            continue
        theirs = plain.get_parameter(name)
        torch.testing.assert_close(*own_part(ours, theirs), atol=tolerance / 10, rtol=0, msg=f"{name}: {{}}".format)
        if gradients and theirs.grad is None:
            assert ours.grad is None, name
        elif gradients:
            limit = tolerance * theirs.grad.abs().max().item() + 1e-8
            parts = own_part(ours.grad, theirs.grad)
            torch.testing.assert_close(*parts, atol=limit, rtol=0, msg=f"{name}.grad: {{}}".format)


def distribute(kind):
    """The plain model, and a distributed one of which only rank 0 had the same values."""
    plain = build(kind)
    rank = dist.get_rank() if dist.is_initialized() else 0
    model = copy.deepcopy(plain)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += rank
    return plain, fleet.distributed_model(model)


def assert_trains_as_one_process(kind, steps=2, **layout):
    start(**layout)
    plain, model = distribute(kind)
    alone = torch.optim.SGD(plain.parameters(), lr=LR, weight_decay=0.1)
    inner = torch.optim.SGD(model.parameters(), lr=LR, weight_decay=0.1, foreach=True)
    optimizer = fleet.distributed_optimizer(inner, max_grad_norm=CLIP)
    for step in range(steps):
        tokens, labels = batch(step, 2 * fleet.data_num())
        norm = plain_step(plain, alone, tokens, labels)
        parallel_step(model, optimizer, tokens, labels, layout.get("merge", 1))
        assert abs(optimizer.grad_norm - norm) < 1e-4 * norm, (optimizer.grad_norm, norm)
        assert_same(model, plain)
    return model


def held(model):
    """The number of values on this rank."""
    return sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in model.parameters())
