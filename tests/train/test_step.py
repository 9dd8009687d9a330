from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeAttention

from spola.data import Batch
from spola.group.team import team_of
from spola.models.absent import Absent
from tests.parallel.models import ARCHITECTURES, drawn, own_part, tiny_config
from tests.train.trainers import make_trainer

LR, CLIP = 0.5, 0.25


def plain_step(config, tokens, labels):
    """One clipped SGD step by transformers alone, in this process."""
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").train()
    model.load_state_dict(drawn(config, whole=True).state_dict())
    objective = loss = model(input_ids=tokens, labels=labels).loss
    balance = torch.zeros(())
    if config.model_type != "deepseek_v3":
        balance = sum(model(input_ids=row[None], output_router_logits=True).aux_loss for row in tokens) / len(tokens)
        objective = loss + config.router_aux_loss_coef * balance
    objective.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    assert norm > CLIP
    torch.optim.SGD(model.parameters(), lr=LR).step()
    return model, (loss.item(), balance.item(), norm.item())


def assert_step_is_plain(config, samples, micro_batches, seq_len=9, **layout):
    tokens = torch.randint(256, (samples, seq_len), generator=torch.Generator().manual_seed(1))
    labels = tokens.clone()
    labels[1:2], labels[2:3, :5] = -100, -100
    plain, figures = plain_step(config, tokens, labels)
    for micro_batch in micro_batches:
        trainer = make_trainer(config, optimizer="sgd", clip=CLIP, micro_batch=micro_batch, **layout)
        mesh = trainer.mesh
        share = [whole.tensor_split(mesh.data_size)[mesh.data_rank] for whole in (tokens, labels)]
        trainer.step(Batch.of(*share), 0.0)  # Nothing of this step's gradients may be left in the next.
        result = trainer.step(Batch.of(*share), LR)
        assert (result.loss, result.balance_loss, result.grad_norm) == pytest.approx(figures, rel=1e-5)
        own = {name: one for name, one in trainer.model.named_parameters() if not isinstance(one, Absent)}
        assert {name for names in team_of().gather(list(own)) for name in names} == dict(
            plain.named_parameters()
        ).keys()
        for name, parameter in own.items():
            expected = plain.get_parameter(name)
            scale = 1e-4 * expected.grad.abs().max().item()
            torch.testing.assert_close(*own_part(parameter.grad, expected.grad), atol=scale, rtol=0, msg=name)
            torch.testing.assert_close(*own_part(parameter, expected), atol=1e-6, rtol=0, msg=name)
    return plain


@pytest.mark.ranks(1, 2, 3, 4, backend="spola")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_rank_count_and_micro_batch_takes_the_step_of_plain_transformers(architecture):
    assert_step_is_plain(tiny_config(architecture), samples=7, micro_batches=[None, 1, 2])


@pytest.mark.ranks(4, backend="spola")
@pytest.mark.parametrize("expert_parallel", [1, 2])
def test_replicated_experts_take_the_same_step(expert_parallel):
    for architecture in ARCHITECTURES:
        assert_step_is_plain(tiny_config(architecture), 7, [None, 1], expert_parallel=expert_parallel)


@pytest.mark.ranks(1, 2, backend="spola")
def test_micro_batches_between_the_first_and_the_last_make_no_gradient_of_the_experts_own():
    trainer, made = make_trainer(micro_batch=1), []
    weight = trainer.model.model.layers[0].mlp.experts.down_proj
    weight.register_hook(lambda gradient: made.append(gradient is not None))
    trainer.step(Batch.of(torch.arange(30).view(5, 6)), 0.0)
    assert made == [True, False, False, False, True]


@pytest.mark.ranks(2, backend="spola")
def test_a_linear_layer_over_each_head_gets_every_micro_batchs_gradient_from_every_tensor_peer():
    build = Qwen3MoeAttention.__init__

    def with_linear_layer(attention, *args, **kwargs):
        build(attention, *args, **kwargs)
        attention.q_norm = torch.nn.Linear(attention.head_dim, attention.head_dim, bias=False)

    config = tiny_config("qwen3_moe")
    config.base_model_tp_plan = {name: how for name, how in config.base_model_tp_plan.items() if "q_norm" not in name}
    with mock.patch.object(Qwen3MoeAttention, "__init__", with_linear_layer):
        assert_step_is_plain(config, samples=5, micro_batches=[1], tensor_parallel=2)


def test_no_process_group_is_a_group_of_one():
    assert not dist.is_initialized()
    assert_step_is_plain(tiny_config(), samples=3, micro_batches=[2])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("expert_parallel", [2, 4])
def test_ranks_without_samples_and_unused_experts_change_nothing(expert_parallel):
    config = tiny_config(num_experts=17)
    plain = assert_step_is_plain(config, 1, [None], seq_len=3, expert_parallel=expert_parallel)
    assert (plain.model.layers[0].mlp.experts.down_proj.grad.flatten(1) == 0).all(1).sum() >= 11


@pytest.mark.ranks(2, backend="spola")
def test_a_batch_without_labels_stays_finite():
    tokens = torch.arange(12).view(2, 6)
    result = make_trainer().step(Batch.of(tokens, tokens * 0 - 100), 0.1)
    assert result.is_finite
    assert result.loss == 0


@pytest.mark.ranks(2, backend="spola")
def test_adamw_decays_matrices_but_not_biases_or_norms():
    config, tokens = tiny_config("gpt_oss"), torch.arange(12).view(2, 6)
    trainers = [make_trainer(config, weight_decay=weight_decay) for weight_decay in (0.0, 0.0, 0.5)]
    models = [trainer.model for trainer in trainers]
    for model in models:
        model.model.layers[0].mlp.experts.down_proj_bias.data.fill_(0.1)
    for trainer in trainers[1:]:
        trainer.step(Batch.of(tokens), 0.1)
    for (name, before), plain, decayed in zip(
        models[0].named_parameters(), *(m.parameters() for m in models[1:]), strict=True
    ):
        share = 0.0 if name.endswith(("bias", "sinks", "norm.weight")) else 0.05
        torch.testing.assert_close(decayed, plain - share * before, msg=name)


@pytest.mark.ranks(2, backend="spola")
def test_bfloat16_computes_in_bfloat16_and_updates_float32_masters():
    tokens = torch.arange(24).view(2, 12) + dist.get_rank()
    full, half = (make_trainer(dtype=t) for t in ("float32", "bfloat16"))
    exact, rounded = full.step(Batch.of(tokens), 1e-5), half.step(Batch.of(tokens), 1e-5)
    assert rounded.loss != exact.loss
    assert (rounded.loss, rounded.grad_norm) == pytest.approx((exact.loss, exact.grad_norm), rel=0.05)
    assert {parameter.dtype for parameter in half.model.parameters()} == {torch.float32}
    assert (half.model.model.norm.weight != 1).all(), "a step this small would be lost in bfloat16"
