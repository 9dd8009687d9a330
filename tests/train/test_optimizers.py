"""Muon against torch's own, Adam's betas, and the schedules."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from spola.bench.training import share_of
from spola.data import Batch
from spola.train.settings import Settings
from spola.train.step.muon import orthogonalise
from spola.train.step.trainer import make_trainer
from tests.parallel.models import own_part, tiny_config

LR, DECAY, BETAS = 0.01, 0.5, (0.8, 0.9)


def batch_of(step):
    tokens = torch.randint(256, (8, 24), generator=torch.Generator().manual_seed(step))
    return Batch(tokens, tokens, torch.arange(24).expand(8, 24))


def matrices_in(name, tensor, architecture):
    if "experts" in name and tensor.ndim == 3:
        if name.endswith("down_proj"):
            return list(tensor)
        return (
            [*tensor[..., ::2], *tensor[..., 1::2]]
            if architecture == "gpt_oss"
            else [m for e in tensor for m in e.chunk(2)]
        )
    return [tensor] if "self_attn" in name and tensor.ndim == 2 else []


def by_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return ((left * values) @ right).float()


def trained_by_hand(folder, architecture):
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    own = {name: p for name, p in model.named_parameters() if matrices_in(name, p, architecture)}
    others = [(name, p) for name, p in model.named_parameters() if name not in own]
    groups = [{"params": [p], "weight_decay": DECAY * (p.ndim - ("experts" in name) > 1)} for name, p in others]
    adamw, momenta = torch.optim.AdamW(groups, LR, BETAS), dict.fromkeys(own, 0)
    for step in range(2):
        model.zero_grad()
        model(batch_of(step).tokens, labels=batch_of(step).tokens).loss.backward()
        adamw.step()
        for name, weight in own.items():
            momenta[name] = 0.95 * momenta[name] + weight.grad
            pairs = (matrices_in(name, one, architecture) for one in (weight.data, weight.grad + 0.95 * momenta[name]))
            for matrix, update in zip(*pairs, strict=True):
                matrix.mul_(1 - LR * DECAY).sub_(LR * 0.2 * max(matrix.shape) ** 0.5 * by_singular_values(update))
    return model, own


@pytest.mark.ranks(2, 4, backend="spola")
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_muon_takes_the_same_steps_on_any_layout(architecture, tmp_path):
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(tiny_config(architecture)).save_pretrained(tmp_path)
    dist.barrier()
    expected, matrices = trained_by_hand(tmp_path, architecture)
    layouts = [{}, {"sharding": 2, "expert_parallel": dist.get_world_size() // 2}]
    for layout in layouts + [{"tensor_parallel": 2, "sharding": dist.get_world_size() // 2}] * (
        architecture != "gpt_oss"
    ):
        settings = Settings(
            str(tmp_path), optimizer="muon", betas=BETAS, weight_decay=DECAY, clip=0, balance="none", **layout
        )
        trainer = make_trainer(settings, expected.config)
        for step in range(2):
            trainer.step(share_of(batch_of(step), trainer.mesh), LR)
        for name, parameter in trainer.model.named_parameters():
            ours, theirs = own_part(parameter, expected.get_parameter(name))
            error = (ours - theirs).abs()  # AdamW turns a gradient that is only rounding into a full step.
            assert (
                not error.numel()
                or (error.max() if name in matrices else error.median()) < LR / 100
                or "k_proj.bias" in name
            ), (layout, name)


def test_its_step_is_that_of_torchs_muon_whatever_the_gradients_size():
    weight = torch.nn.Parameter(torch.zeros(24, 16))
    weight.grad = torch.randn(24, 16, generator=torch.Generator().manual_seed(0))
    torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()  # It computes in bfloat16.
    ours = orthogonalise(torch.stack([weight.grad, weight.grad * 1e-30, weight.grad * 0])) * 0.2 * 24**0.5
    torch.testing.assert_close(ours, torch.stack([-weight, -weight, weight * 0]), atol=0.03, rtol=0)


def test_a_run_with_muon_resumes_exactly(runs, tmp_path):
    unbroken = runs.elsewhere(tmp_path / "unbroken").train(optimizer="muon", steps=3)
    runs.train(optimizer="muon", steps=3, stop_after=1).train(optimizer="muon", steps=3).assert_same_as(unbroken)


def test_betas_reach_adamw_also_after_a_resume(runs, unbroken):
    losses = runs.train(stop_after=2).train(betas=[0.1, 0.2], stop_after=4).column("loss")
    assert losses[:3] == unbroken.column("loss")[:3]
    assert losses[3] != unbroken.column("loss")[3]


def test_the_rate_warms_up_stays_and_decays():
    def rates(**options):
        return [Settings(lr=1, min_lr=0, warmup_steps=2, **options).learning_rate(step, 10) for step in range(1, 11)]

    assert rates(decay="wsd") == [0.5, 1, 1, 1, 1, 1, 1, 1, 0.5, 0]
    assert rates(decay="wsd", decay_steps=4) == [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]
    assert rates(decay_steps=3)[6:] == pytest.approx([1, 0.75, 0.25, 0])
    assert rates(decay="linear", decay_steps=99) == rates(decay="linear")
