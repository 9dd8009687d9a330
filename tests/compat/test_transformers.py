"""What Spola assumes of the private names of transformers and fsspec."""

import contextlib
import json
import math
import re
import threading

import fsspec
import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, MixtralConfig, Trainer, TrainingArguments
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from spola.compat import filesystems, transformers_loader, transformers_models
from spola.compat.peft_layers import around_parameter_adapters
from spola.compat.transformers_trainer import TrainerSteps, set_up_devices_again
from tests.parallel.models import tiny_config


def new(architecture):
    return AutoModelForCausalLM.from_config(tiny_config(architecture))


def test_an_experts_module_applies_its_own_gate():
    experts, gate_up = new("mixtral").model.layers[0].mlp.experts, torch.randn(3, 24)
    expected = torch.nn.functional.silu(gate_up[:, :12]) * gate_up[:, 12:]
    assert torch.equal(transformers_models.apply_gate(experts, gate_up), expected)
    assert not torch.equal(transformers_models.apply_gate(GptOssExperts(tiny_config("gpt_oss")), gate_up), expected)


def test_a_norm_after_the_experts_is_called_as_transformers_calls_it():
    def norm(rows, ids):
        return rows * (1 + ids[:, None])

    plain = AutoModelForCausalLM.from_config(tiny_config("mixtral"), experts_implementation="batched_mm")
    experts, x, ids = plain.model.layers[0].mlp.experts, torch.randn(3, 16), torch.tensor([[2], [0], [1]])
    rows = experts(x, ids, torch.ones(3, 1))
    experts.has_post_expert_norm, experts._apply_post_expert_norm = True, norm
    expected = experts(x, ids, torch.ones(3, 1))
    assert not torch.equal(rows, expected)
    assert torch.equal(transformers_models.apply_post_expert_norm(experts, rows, ids[:, 0]), expected)


def test_a_model_names_its_blocks_its_float32_tensors_and_its_tensor_plan():
    model = new("deepseek_v3")
    assert list(transformers_models.block_class_names(model)) == [type(model.model.layers[0]).__name__]
    assert "e_score_correction_bias" in transformers_models.float32_patterns(model)
    assert transformers_models.router_classes(mixtral := new("mixtral")) == (type(mixtral.model.layers[0].mlp.gate),)
    assert transformers_models.own_tensor_plan(mixtral)["model.layers.*.self_attn.o_proj"] == "rowwise"


def test_the_rules_draw_a_weight_unless_it_is_marked():
    model = new("mixtral")
    layers = [torch.nn.Linear(4, 4, bias=False) for _ in range(2)]
    transformers_models.mark_initialised(layers[0].weight)
    for layer in layers:
        layer.weight.data.fill_(7)
        transformers_models.apply_initialisation_rules(model, layer)
    assert [bool((layer.weight == 7).any()) for layer in layers] == [True, False]


def test_a_configs_infinity_comes_back_from_its_fields():
    fields = json.loads(MixtralConfig(limit=math.inf).to_json_string())
    assert transformers_models.config_from_fields(MixtralConfig, fields).limit == math.inf


def test_a_chat_template_has_transformers_own_functions():
    template = transformers_models.compile_chat_template("{{ x | tojson }}{{ raise_exception('no') if not x }}")
    assert template.render(x="<é>") == '"<é>"'
    with pytest.raises(Exception, match=r"^no$"):
        template.render(x="")


@pytest.mark.parametrize("architecture", ["mixtral", "granitemoe", "deepseek_v3"])
def test_the_loader_gives_what_from_pretrained_does_and_sets_each_parameter_itself(architecture, tmp_path):
    new(architecture).save_pretrained(tmp_path, max_shard_size="20KB")
    files = transformers_loader.find_weight_files(str(tmp_path), None)
    assert sorted(files) == sorted(map(str, tmp_path.glob("*.safetensors")))
    assert len(files) > 1
    assert transformers_loader.find_model_file(str(tmp_path), None, "config.json") == str(tmp_path / "config.json")
    assert transformers_loader.find_model_file(str(tmp_path), None, "absent.json") is None
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path), dtype=torch.bfloat16)
    arrived, threads = set(), set(threading.enumerate())

    def note(module, name, parameter):
        arrived.add(id(parameter))
        assert not [t for t in set(threading.enumerate()) - threads if "ThreadPool" in t.name], "it reads ahead"

    with register_module_parameter_registration_hook(note):
        transformers_loader.load_weights(model, "it", files, torch.device("cpu"), torch.bfloat16, set())
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert arrived >= set(map(id, model.parameters()))
    for listing in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(listing(model)), dict(listing(expected)), rtol=0, atol=0)


def test_a_class_knows_some_keys_to_pass_over():
    keys = {"model.layers.61.input_layernorm.weight", "model.layers.7.input_layernorm.weight"}
    assert transformers_loader.unexpected_among(new("deepseek_v3"), keys) == {"model.layers.7.input_layernorm.weight"}


def test_a_url_is_spelt_as_its_file_system_lists_it():
    fs = fsspec.filesystem("memory")
    fs.touch("memory://spelling/file")
    assert fs.ls("spelling", detail=False) == [filesystems.path_on(fs, "memory://spelling/file")]


def test_an_experts_module_says_how_it_runs():
    model = AutoModelForCausalLM.from_config(tiny_config("mixtral"), experts_implementation="eager")
    experts = model.model.layers[0].mlp.experts
    assert transformers_models.experts_implementation_of(experts) == "eager"
    assert not transformers_models.has_remote_experts(experts)
    assert "_is_expert_parallel" in vars(experts)


def test_a_parameters_adapter_takes_effect_in_one_method():
    class Wrapper(ParamWrapper):
        pass

    model = AutoModelForCausalLM.from_config(tiny_config("mixtral"))
    ids, adapter = (
        torch.arange(5)[None],
        LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False),
    )
    before, model = model(ids).logits, get_peft_model(model, adapter)
    assert not torch.equal(model(ids).logits, before)
    around_parameter_adapters(Wrapper, lambda own, wrapper: contextlib.nullcontext())
    for wrapper in (module for module in model.modules() if isinstance(module, ParamWrapper)):
        wrapper.__class__ = Wrapper
    assert torch.equal(model(ids).logits, before)


def test_the_trainer_has_every_step_that_the_mixin_takes_over(tmp_path):
    steps = [name for name in vars(TrainerSteps) if re.match("_[a-z]", name) and name not in ("_trainer", "_abc_impl")]
    assert len(steps) > 10
    assert [name for name in [*steps, "_save"] if not hasattr(Trainer, name)] == []
    arguments = TrainingArguments(tmp_path)
    arguments.use_cpu = True
    set_up_devices_again(arguments)
    assert arguments.n_gpu == 0


def test_a_config_says_which_attention_and_which_experts_run():
    models = [AutoModelForCausalLM.from_config(tiny_config(), attn_implementation=kind) for kind in ("eager", "sdpa")]
    assert list(map(transformers_models.is_eager, models)) == [True, False]
    transformers_models.choose_experts(models[0].config, "batched_mm")
    assert models[0].get_experts_implementation() == {"": "batched_mm"}
