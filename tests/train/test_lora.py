import json
import shutil

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from spola.checkpoint import Checkpoints, export_model
from spola.checkpoint.adapter import export_adapter
from spola.cli import main
from spola.compat.dtensor import local
from tests.parallel.models import ARCHITECTURES, tiny_config
from tests.train.test_objective import make_examples, one_by_one, own_share
from tests.train.trainers import make_trainer

TOKENS = torch.arange(40, 52)[None]


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def with_peft(folder, adapter, **options):
    from peft import PeftModel

    base = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", dtype=torch.float32)
    return PeftModel.from_pretrained(base, adapter, **options)


def train_and_export(architecture, folder, targets=(), **saving):
    config = tiny_config(architecture)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "base", **saving)
    dist.barrier()
    base = str(folder / "base")
    trainer = make_trainer(
        config, model=base, lora=3, lora_alpha=5, lora_targets=targets, optimizer="sgd", clip=0, balance="none"
    )
    fresh = logits_of(trainer.model)
    assert torch.equal(fresh, logits_of(make_trainer(config, model=base).model)), "a fresh adapter acts"
    with Checkpoints(folder / "run", base=base) as checkpoints:
        for step in (1, 2):
            trainer.step(own_share(make_examples(step)), 0.3)
            checkpoints.save(step, trainer.model, trainer.optimizer)
    trained = logits_of(trainer.model)
    assert (trained - fresh).abs().max() > 0.01
    if dist.get_rank() != 0:
        return trainer
    for step in (1, 2):
        export_adapter(checkpoints.path(step), folder / f"adapter-{step}")
    export_model(checkpoints.path(2), folder / "merged")
    adapted = with_peft(base, folder / "adapter-2")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(folder / "merged", dtype=torch.float32)):
        torch.testing.assert_close(logits_of(model), trained, atol=2e-5, rtol=0)

    stepped = with_peft(base, folder / "adapter-1", is_trainable=True)  # PEFT takes the second step for itself.
    one_by_one(stepped, make_examples(2))[0].backward()
    torch.optim.SGD(stepped.parameters(), lr=0.3).step()
    torch.testing.assert_close(stepped.state_dict(), adapted.state_dict(), atol=1e-5, rtol=0)
    return trainer


@pytest.mark.ranks(3, backend="spola")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_adapters_start_idle_train_as_pefts_do_and_export_with_the_trained_logits(architecture, tmp_path):
    model = train_and_export(architecture, tmp_path).model
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert all("lora_" in name and ("self_attn" in name or ".experts." in name) for name in trained)
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    assert len(local(experts.down_proj_lora_A)) == len(local(experts.down_proj)) < len(experts.down_proj)


@pytest.mark.ranks(3, backend="spola")
@pytest.mark.parametrize("target", ["attention", "experts", "layers.1.*down_proj"])
def test_targets_choose_the_weights_and_the_base_may_be_saved_fused(target, tmp_path):
    model = train_and_export("deepseek_v3", tmp_path, (target,), save_original_format=False).model
    owners = {name.split(".")[3] + name.split(".")[2] for name, p in model.named_parameters() if p.requires_grad}
    assert owners == ({"self_attn0", "self_attn1"} if target == "attention" else {"mlp1"})


def test_a_checkpoint_holds_only_the_adapters_and_finds_its_base(runs, inputs, tmp_path):
    base = shutil.copytree(inputs / "plain", tmp_path / "base")
    runs.train(model=base, from_scratch=None, lora=2, steps=1, ranks=1, dtype="bfloat16")
    manifest = json.loads(runs.read("checkpoints/step-00000001/manifest.json"))
    assert all("lora_" in key for key in manifest["tensors"] if key.startswith(("model/", "optimizer/")))
    moved = base.rename(tmp_path / "moved")
    export = ["export", str(runs.out), "--overwrite", "--out"]
    with pytest.raises(SystemExit, match="Say where that model is now with --base"):
        main([*export, str(tmp_path / "again")])
    with pytest.raises(SystemExit, match=r"trained on the weights (\w+) of .*has the weights (?!\1)"):
        main([*export, str(tmp_path / "again"), "--base", str(runs.out / "model")])
    with pytest.raises(SystemExit, match=r"holds the frozen weights that .* needs"):
        main([*export, f"{moved}/", "--base", str(moved)])
    main([*export, str(tmp_path / "again"), "--base", str(moved)])
    assert (tmp_path / "again/model.safetensors").read_bytes() == runs.read("model/model.safetensors")
    main([*export, str(tmp_path / "adapter"), "--adapter", "--base", str(moved)])
    assert (tmp_path / "adapter/adapter_model.safetensors").read_bytes() == runs.read(
        "adapter/adapter_model.safetensors"
    )
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(moved)
