"""Packed examples and the balance terms, against plain transformers run on one example at a time."""

import itertools

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from spola.data import Batch
from spola.train.step.probes import packing_leak
from tests.parallel.models import _COMMON, ARCHITECTURES, drawn, own_part, tiny_config
from tests.train.trainers import make_trainer

LENGTHS = [[5, 2, 4], [7], [], [3, 6], [2, 2]]  # Of each sample's examples. GPT-OSS's window is 4.


def make_examples(seed=0):
    """For each sample, its examples' tokens and labels. The first half of each is a prompt."""
    generator = torch.Generator().manual_seed(seed)
    samples = [[torch.randint(256, (length,), generator=generator) for length in row] for row in LENGTHS]
    return [[(t, t.masked_fill(torch.arange(len(t)) < len(t) // 2, -100)) for t in row] for row in samples]


def own_share(samples):
    batch = Batch.padding(len(samples), 11)
    for row, examples in enumerate(samples):
        at = 0
        for tokens, labels in examples:
            span = row, slice(at, at := at + len(tokens))
            batch.tokens[span], batch.labels[span], batch.positions[span] = tokens, labels, torch.arange(len(tokens))
    return Batch(*(whole.tensor_split(dist.get_world_size())[dist.get_rank()] for whole in vars(batch).values()))


def plain_model(config):
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.load_state_dict(drawn(config, whole=True).state_dict())
    return model


def one_by_one(model, samples):
    """The mean loss, each example's outputs, and the tokens [L, E] that each expert got."""
    examples, chosen = list(itertools.chain(*samples)), {}
    hooks = [
        module.register_forward_pre_hook(lambda module, args: chosen.setdefault(module, []).append(args[1].flatten()))
        for name, module in model.named_modules()
        if name.endswith((".experts", ".base_layer")) and "down_proj" in module._parameters
    ]
    outputs = [model(input_ids=t[None], output_router_logits=True) for t, _ in examples]
    for hook in hooks:
        hook.remove()
    logits = torch.cat([output.logits[0, :-1] for output in outputs])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([labels[1:] for _, labels in examples]))
    counts = [torch.cat(ids).bincount(minlength=len(module.down_proj)) for module, ids in chosen.items()]
    return loss, outputs, torch.stack(counts)


def router_logits(outputs):
    return torch.cat([torch.stack(output.router_logits) for output in outputs], 1)  # [L, T, E]


def assert_same_gradients(trainer, plain):
    for name, parameter in trainer.model.named_parameters():
        expected = plain.get_parameter(name).grad
        scale = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(*own_part(parameter.grad, expected), atol=scale, rtol=0, msg=name)


@pytest.mark.ranks(3, backend="spola")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_packed_batch_gives_the_loss_and_gradients_of_its_examples_one_by_one(architecture):
    config, samples = tiny_config(architecture), make_examples()
    plain = plain_model(config)
    loss, outputs, counts = one_by_one(plain, samples)
    balance = sum(output.aux_loss for output in outputs) / len(outputs) if architecture != "deepseek_v3" else loss * 0
    z_loss = router_logits(outputs).logsumexp(-1).square().mean()
    (loss + 0.7 * z_loss + config.router_aux_loss_coef * balance).backward()
    for micro_batch in (None, 1):
        trainer = make_trainer(config, optimizer="sgd", clip=0, micro_batch=micro_batch, z_loss=0.7)
        figures = trainer.step(own_share(samples), 0.0).figures
        expected = {"loss": loss, "balance_loss": balance, "z_loss": z_loss, "tokens": 31, "labelled_tokens": 17}
        expected["imbalance"] = (counts.amax(1) / counts.double().mean(1)).max()
        assert figures == pytest.approx({name: torch.as_tensor(x).item() for name, x in expected.items()}, rel=1e-5)
        assert_same_gradients(trainer, plain)
        rows = torch.stack([exchange.stats().rows for exchange in trainer.exchanges])
        dist.all_reduce(rows)
        assert rows.tolist() == trainer.objective.counts.tolist() == counts.tolist(), "padding visits no expert"
    assert packing_leak(trainer) is None


@pytest.mark.ranks(1, 3, backend="spola")
@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3"])
def test_global_balance_weighs_by_the_whole_previous_batch_whatever_the_micro_batch(architecture):
    config = tiny_config(architecture)
    plain = plain_model(config)
    _, _, before = one_by_one(plain, make_examples(1))
    loss, outputs, _ = one_by_one(plain, make_examples(2))
    logits = router_logits(outputs)
    scores = logits.sigmoid() if architecture == "deepseek_v3" else logits.exp()
    balance = (before / 31 * (scores / scores.sum(-1, keepdim=True)).mean(1)).sum(1).mean() * logits.shape[-1]
    (loss + 2 * balance).backward()
    for micro_batch in (None, 1):
        trainer = make_trainer(
            config, optimizer="sgd", clip=0, micro_batch=micro_batch, balance="global", balance_coef=2.0
        )
        assert trainer.step(own_share(make_examples(1)), 0.0).balance_loss == pytest.approx(2)
        assert trainer.objective.state == before.tolist()
        assert trainer.step(own_share(make_examples(2)), 0.0).balance_loss == pytest.approx(balance.item(), 1e-5)
        assert_same_gradients(trainer, plain)


@pytest.mark.ranks(1, 3, backend="spola")
def test_a_routers_bias_rises_for_idle_experts_and_falls_for_busy_ones_on_every_rank():
    config = tiny_config("deepseek_v3")
    plain = plain_model(config)
    trainer = make_trainer(config, bias_rate=0.125, micro_batch=1)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    for seed in range(3):
        _, _, (counts,) = one_by_one(plain, make_examples(seed))
        plain.get_buffer(name).add_(0.125 * (counts.double().mean() - counts).sign())
        trainer.step(own_share(make_examples(seed)), 0.0)
        assert trainer.model.get_buffer(name).tolist() == plain.get_buffer(name).tolist() != [0] * 8


@pytest.mark.ranks(2, backend="spola")
@pytest.mark.parametrize("balance", ["sequence", "global"])
def test_a_batch_of_prompts_or_of_padding_alone_stays_finite(balance):
    trainer = make_trainer(balance=balance, z_loss=0.1)
    prompts = own_share([[(tokens, tokens * 0 - 100) for tokens, _ in row] for row in make_examples()])
    for batch in (prompts, Batch.padding(2, 5), prompts):
        result = trainer.step(batch, 0.1)
        assert result.is_finite
        assert result.loss == 0


@pytest.mark.ranks(1, backend="spola")
def test_a_bias_that_is_a_parameter_moves_by_its_rate_and_not_by_weight_decay():
    sizes = {"moe_intermediate_size": 8, "moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 0}
    config = AutoConfig.for_model("ernie4_5_moe", **{**_COMMON, **sizes})
    trainer = make_trainer(config, bias_rate=0.125, weight_decay=0.5)
    for seed in range(2):
        trainer.step(own_share(make_examples(seed)), 0.1)
    biases = torch.cat(
        [p.flatten() for name, p in trainer.model.named_parameters() if name.endswith("correction_bias")]
    )
    assert {0.25} <= set(biases.abs().tolist()) <= {0, 0.125, 0.25}
