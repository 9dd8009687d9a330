"""PEFT's LoRA under Fleet, against PEFT in one process."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import spola
from spola import fleet
from spola.checkpoint import Checkpoints, export_model
from spola.checkpoint.adapter import export_adapter
from spola.memory.tensors import memory_problem
from tests.fleet.loops import batch, start
from tests.fleet.test_model import assert_same_gradients, save
from tests.parallel.models import tiny_config
from tests.train.trainers import make_trainer

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
CONFIGS = {
    "linear": {"target_modules": ["q_proj", "o_proj"], "use_rslora": True, "rank_pattern": {"o_proj": 3}},
    "experts": {"target_modules": ["v_proj"], "target_parameters": EXPERTS, "alpha_pattern": {"down_proj": 5}},
    "router": {"target_modules": [], "target_parameters": ["gate.weight", EXPERTS[1]]},
}


def injecting(**options):
    def adapt(model):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, **{"init_lora_weights": False} | options), model, "tuned")

    return adapt


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=batch(0, 2)[0]).logits


def assert_exports_like(plain, folder):
    if dist.is_initialized() and dist.get_rank():
        return
    export_model(folder / "run/step-00000001", folder / "merged")
    export_adapter(folder / "run/step-00000001", folder / "exported")
    base = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    assert not torch.allclose(logits_of(base), logits_of(plain), atol=1e-3)
    adapted = peft.PeftModel.from_pretrained(base, folder / "exported")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(folder / "merged")):
        torch.testing.assert_close(logits_of(model), logits_of(plain), atol=1e-4, rtol=1e-4)


def step_and_save(model, plain, folder):
    assert_same_gradients(model, plain)
    fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.01)).step()
    torch.optim.SGD(plain.parameters(), 0.01).step()
    with Checkpoints(folder / "run", base=str(folder)) as checkpoints:
        checkpoints.save(1, model)


@pytest.mark.ranks(2, backend="spola")
@pytest.mark.parametrize(
    ("architecture", "targets", "layout"),
    [
        ("mixtral", "linear", {"ep": 2}),
        ("mixtral", "router", {"ep": 2}),
        ("mixtral", "experts", {"ep": 1, "sharding": 2}),
        ("qwen3_moe", "experts", {"ep": 2, "mp": 2, "recompute": True}),
        ("gpt_oss", "experts", {"ep": 2}),
    ],
)
def test_adapters_added_in_prepare_train_as_in_one_process_and_export(architecture, targets, layout, tmp_path):
    (adapt := injecting(**CONFIGS[targets]))(plain := save(architecture, tmp_path))
    start(**layout)
    step_and_save(fleet.load_model(tmp_path, prepare=adapt), plain, tmp_path)
    assert_exports_like(plain, tmp_path)


@pytest.mark.long
@pytest.mark.ranks(3, backend="spola")
def test_an_adapter_that_spola_wrote_goes_on_training_under_fleet(tmp_path):
    plain = save("mixtral", tmp_path)  # The last rank has no expert.
    trainer = make_trainer(plain.config, model=str(tmp_path), lora=2)
    trainer.step(spola.data.Batch.of(batch(0, 2)[0]), 0.1)
    spola.save_checkpoint(tmp_path / "first", trainer.model)
    if dist.get_rank() == 0:
        export_adapter(tmp_path / "first", tmp_path / "adapter")
    dist.barrier()

    def adapt(model):
        wrapped.append(peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True))

    wrapped, untuned = [], logits_of(plain)
    adapt(plain)
    start(ep=3)
    model = fleet.load_model(tmp_path, prepare=adapt)
    torch.testing.assert_close(logits_of(model), logits_of(trainer.model))
    with wrapped[1].disable_adapter():
        torch.testing.assert_close(logits_of(model), untuned)
    step_and_save(model, plain, tmp_path)
    assert_exports_like(plain, tmp_path)


@pytest.mark.ranks(1, 2, backend="spola")
def test_a_whole_peft_model_is_distributed_and_exported(tmp_path):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **CONFIGS["experts"])
    base = save("mixtral", tmp_path)
    torch.manual_seed(0)
    plain = peft.get_peft_model(base, config)
    start(ep=dist.get_world_size())
    step_and_save(fleet.distributed_model(copy.deepcopy(plain)), plain, tmp_path)
    assert_exports_like(plain, tmp_path)


@pytest.mark.parametrize(
    ("options", "export", "message"),
    [
        *(
            (options, export, f"has {feature} .* neither export supports")
            for export in (export_adapter, export_model)
            for feature, options in {
                "DoRA": {"use_dora": True},
                "lora_bias": {"lora_bias": True},
                "modules_to_save": {"modules_to_save": ["input_layernorm"]},
                "an adapter on embeddings": {"target_modules": ["embed_tokens"]},
                "PEFT's trainable tokens": {"trainable_token_indices": [1]},
                "LoRA that is not plain": {"init_lora_weights": "mica"},
            }.items()
        ),
        ({"init_lora_weights": "pissa"}, export_adapter, r"no longer the base's \(pissa\)"),
        ({"init_lora_weights": "olora"}, export_adapter, r"no longer the base's \(olora\)"),
        ({"target_modules": ["lm_head"]}, export_model, "is tied to"),
    ],
)
def test_what_an_export_would_lose_is_refused(options, export, message, tmp_path):
    model = AutoModelForCausalLM.from_config(tiny_config("granitemoe"))
    injecting(**{"target_modules": ["q_proj"]} | options)(model)
    spola.save_checkpoint(tmp_path / "saved", model)
    with pytest.raises(ValueError, match=message):
        export(tmp_path / "saved", tmp_path / "out")


@pytest.mark.ranks(2, backend="spola")
def test_no_adapter_is_exported_once_a_frozen_weight_has_changed_on_any_rank_or_another_trains(tmp_path):
    save("mixtral", tmp_path)
    start(ep=2)
    model = fleet.load_model(tmp_path, prepare=injecting(target_modules=["q_proj"]))
    with Checkpoints(tmp_path / "run", base=str(tmp_path)) as checkpoints, torch.no_grad():
        model.model.layers[0].mlp.experts.down_proj.to_local().add_(dist.get_rank())
        checkpoints.save(1, model)
        model.model.norm.requires_grad_()
        checkpoints.save(2, model)
    for step, message in {1: r"no longer the base's .*down_proj", 2: "trains model.norm.weight too"}.items():
        with pytest.raises(ValueError, match=message):
            export_adapter(checkpoints.path(step), tmp_path / "out")


@pytest.mark.ranks(2, backend="spola")
@pytest.mark.parametrize(("kind", "layout"), [("pissa", {"mp": 2}), ("olora", {"sharding": 2})])
def test_initialisers_that_read_weights_are_refused_on_cut_ones_and_work_on_a_whole_model(kind, layout, tmp_path):
    (adapt := injecting(target_modules=["q_proj"], init_lora_weights=kind))(plain := save("mixtral", tmp_path))
    start(**layout)
    with pytest.raises(ValueError, match="cut over the ranks, as PiSSA and OLoRA"):
        fleet.load_model(tmp_path, prepare=adapt)
    model = fleet.distributed_model(copy.deepcopy(plain))
    assert_same_gradients(model, plain)
    hollow = torch.nn.Parameter(torch.ones(1))
    hollow.data = next(p for p in model.parameters() if isinstance(p, DTensor)).detach()
    assert "has no memory" in memory_problem(hollow)


@pytest.mark.ranks(2, backend="spola")
def test_spread_adapters_are_unloaded_but_never_merged(tmp_path):
    base = save("mixtral", tmp_path)
    untuned = logits_of(base)
    start(ep=2)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **CONFIGS["experts"])
    model = fleet.distributed_model(peft.get_peft_model(base, config))
    tuned = logits_of(model)
    for merge in (model.merge_adapter, model.merge_and_unload):
        with pytest.raises(ValueError, match="cannot merge into weights that are spread"):
            merge()
        assert torch.equal(logits_of(model), tuned)
    torch.testing.assert_close(logits_of(model.unload()), untuned)
