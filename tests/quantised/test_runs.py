"""The commands on quantised weights, against plain transformers and PEFT on the dequantised ones."""

import re
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from spola import _core
from spola.cli import main
from spola.data import Batch, byte_tokenizer
from spola.generate.model import load
from spola.generate.source import find_source
from spola.kernels.quantised.tensor import Quantised, is_quantised
from spola.launch import launch
from spola.models.pretrained.files import read_config
from spola.parallel.weights import pretrained
from spola.train.model.build import Blueprint
from spola.train.settings import Settings
from spola.train.step.trainer import make_trainer
from tests.architectures.trials import Trials, plain_step
from tests.quantised.saved import CONFIGS, dequantised, save_quantised
from tests.test_launch import wait_until

pytestmark = pytest.mark.long

KINDS = {"mxfp4": "gpt_oss", "fp8": "deepseek_v3", "int4": "deepseek_v3"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOLA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/quantised"


def hub_trials(folder, name):
    """Its source is the dequantised model, and its runs read the quantised one."""
    trials = Trials(KINDS[name], folder)
    dequantised(packed := save_quantised(folder / "packed", name), name).save_pretrained(trials.source)
    trials.train = partial(trials.train, model=packed)
    return trials


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mxfp4", {}),
        ("fp8", {"recompute": True, "expert_parallel": 1}),
        ("int4", {"sharding": 2}),
        ("fp8", {"tensor_parallel": 2}),
    ],
)
def test_lora_has_the_dequantised_models_gradients_and_merges_into_16_bits(tmp_path, name, layout):
    trials = hub_trials(tmp_path, name)
    run = trials.train("lora", lora=2, **layout)
    adapted = trials.same_adapter(run)
    merged = dict(adapted.merge_and_unload().state_dict())
    torch.testing.assert_close(dict(trials.exported(run).state_dict()), merged, rtol=2**-7, atol=1e-6)
    assert {weight.dtype for key, weight in run.weights().items() if ".gate." not in key} == {torch.bfloat16}
    saved = [key for file in run.out.glob("checkpoints/*/*.safetensors") for key in load_file(file)]
    assert saved
    assert not [key for key in saved if key.startswith("model/") and "lora" not in key and "bias" not in key]
    trials.same_tokens({run.out: adapted})


@pytest.mark.parametrize("name", CONFIGS)
def test_full_fine_tuning_widens_and_says_so(tmp_path, name, capfd):
    hub_trials(tmp_path, name).same_step("out")
    assert capfd.readouterr().err.count("they are widened") == 1


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss"])  # Native decoding, and transposed experts with biases.
def test_quantize_trains_and_generates_as_the_rounded_model(tmp_path, kind):
    Trials(kind, tmp_path).quantised()


def test_a_resume_on_other_ranks_quantises_nothing_and_ends_the_same(tmp_path, cache, capfd):
    trials, flags = Trials("qwen3_moe", tmp_path), {"lora": 2, "quantize": "int4", "steps": 3, "lr": 0.1}
    run = trials.train("broken", stop_after=1, eval_data=tmp_path / "data.jsonl", **flags)
    assert capfd.readouterr().err.count("Quantising") == 1
    files = {path: path.stat().st_mtime_ns for path in cache.rglob("*.bin")}
    with pytest.raises(SystemExit, match="--quantize: was int4, is None"):
        run.train(quantize=None)
    run.train(stop_after=None, ranks=3)
    assert "Quantising" not in capfd.readouterr().err
    assert files == {path: path.stat().st_mtime_ns for path in cache.rglob("*.bin")}

    with (damaged := max(files, key=lambda path: path.stat().st_size)).open("r+b") as file:
        file.write(b"damage")
    unbroken = trials.train("unbroken", ranks=1, **flags)
    assert f"{damaged} is damaged" in capfd.readouterr().err
    assert run.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)
    torch.testing.assert_close(run.weights(), unbroken.weights(), atol=1e-5, rtol=2**-7)


def test_quantising_is_said_once_even_if_another_rank_does_all_of_it(tmp_path, monkeypatch, capfd):
    trials, done = Trials("qwen3_moe", tmp_path), tmp_path / "done"
    weight_files, load_weights = pretrained.weight_files, pretrained.load_weights

    def first_rank_comes_late(name):
        wait_until(lambda: torch.distributed.get_rank() == 1 or done.exists())
        return weight_files(name)

    monkeypatch.setattr(pretrained, "weight_files", first_rank_comes_late)
    monkeypatch.setattr(pretrained, "load_weights", lambda *args: (done.touch(), load_weights(*args)))
    trials.train("out", lora=2, quantize="int4", expert_parallel=1)
    assert capfd.readouterr().err.count("Quantising") == 1


def test_changed_weights_are_quantised_again(tmp_path):
    trials, losses = Trials("qwen3_moe", tmp_path), []
    for name in ("before", "after"):
        losses += trials.train(name, lora=2, quantize="int8", ranks=1).column("loss")
        assert losses[-1] == pytest.approx(plain_step(trials.plain)[0], rel=2e-3)
        trials.plain.lm_head.weight.data[9:] *= 3
        trials.plain.save_pretrained(trials.source)
    assert losses[1] > 1.05 * losses[0]


def loaded(name, quantize):
    model = load(find_source(name), quantize=quantize)
    weights = {
        f"{path}.{leaf}": one
        for path, module in model.named_modules()
        for leaf, one in (vars(module) | dict(module.named_parameters(recurse=False))).items()
    }
    return {
        name.split(".", 3)[-1]: one.matrices.parts[0][0].code
        for name, one in weights.items()
        if isinstance(one, Quantised)
    }


def test_routers_and_norms_stay_and_quantize_adds_to_a_format(tmp_path):
    name = str(save_quantised(tmp_path, "mxfp4"))
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    others = dict.fromkeys(["weight", *(f"self_attn.{letter}_proj.weight" for letter in "qkvo")], "int8")
    assert launch(loaded, name, None, ranks=1) == dict.fromkeys(experts, "e2m1")
    assert launch(loaded, name, "int4", ranks=1) == dict.fromkeys(experts, "e2m1") | others
    dequantised(tmp_path, "mxfp4").save_pretrained(plain := str(tmp_path / "plain"))
    assert launch(loaded, plain, "int4", ranks=1) == dict.fromkeys(experts, "int4") | others


def test_no_step_widens_a_weight_and_each_block_is_fetched_ahead(tmp_path, monkeypatch):
    trials = Trials("granitemoe", tmp_path)
    settings = Settings(model=str(trials.source), lora=2, quantize="int4", recompute=True, device="cpu")
    trainer, fetched = make_trainer(settings, read_config(settings.model, "It")), []
    monkeypatch.setenv("SPOLA_CPU_PRODUCTS", _core.units()[-1])
    monkeypatch.setattr(Quantised, "widen", None)
    monkeypatch.setattr(
        "concurrent.futures.ThreadPoolExecutor.submit", lambda _, __, spans: fetched.append(dict(spans))
    )
    tokens = torch.randint(256, (2, 8))
    for _ in range(2):
        assert trainer.step(Batch(tokens, tokens, torch.arange(8).expand(2, 8)), 0.1).is_finite
    starts = [
        {tensor.data_ptr() for p in block.parameters() if is_quantised(p) for tensor in p.matrices.tensors()}
        for block in trainer.model.model.layers
    ]
    assert [starts.index(set(spans)) for spans in fetched] == [1, 0, 1, 0]


def test_check_and_the_dry_run_take_quantised_weights(tmp_path, capfd):
    trials = hub_trials(tmp_path, "fp8")
    words = ["--model", str(tmp_path / "packed"), "--lora", "2", "--ranks", "2", "--seq-len", "24", "--device", "cpu"]
    main(["check", *words, "--quantize", "int4", "--data", str(trials.folder / "data.jsonl"), "--global-batch", "4"])
    capfd.readouterr()
    sizes = []
    for model in (trials.source, tmp_path / "packed"):
        main(["train", *words, "--dry-run", "--model", str(model)])
        sizes.append(float(re.search(r"0, 1 +[\d,]+ +([\d.]+) KiB", capfd.readouterr().out)[1]))
    assert sizes[1] < sizes[0] / 2


def test_an_adapter_that_rewrites_its_base_is_refused(tmp_path):
    trials = Trials("qwen3_moe", tmp_path)
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
    get_peft_model(trials.plain, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(SystemExit, match="was initialised by pissa, which changes the model's weights"):
        main(["generate", "--model", str(tmp_path / "adapter"), "--prompt", "a", "--quantize", "int8"])


def test_bfloat16_narrows_what_is_left_of_a_float32_model(tmp_path):
    settings = Settings(model=str(Trials("longcat_flash", tmp_path).source), lora=2, quantize="int4", dtype="bfloat16")
    model = Blueprint(settings, read_config(settings.model, "It")).outline()
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert model.model.layers[0].self_attn[0].o_proj.weight.matrices.parts[0][0].code == "int8"


def test_quantize_needs_lora():
    with pytest.raises(SystemExit, match="--quantize has no effect without --lora"):
        main(["train", "--quantize", "int4"])


def test_added_tokens_train_and_generate_over_a_quantised_tied_head(tmp_path):
    trials = Trials("granitemoe", tmp_path)
    trials.plain.config.tie_word_embeddings = True
    trials.plain.lm_head.weight = trials.plain.get_input_embeddings().weight
    trials.plain.save_pretrained(trials.source)
    trials.round_source()
    (tokenizer := byte_tokenizer()).add_tokens(["cde"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    run = trials.train(
        "out", lora=2, quantize="int8", tokenizer=tmp_path / "tokenizer", lora_targets=["attention", "added_tokens"]
    )
    trials.same_tokens({run.out: PeftModel.from_pretrained(trials.load(trials.source), run.out / "adapter")}, "int8")
