"""A run's export looks like the model that it began from. `make test-architectures` has every architecture."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from spola.checkpoint import export_adapter, export_model
from spola.checkpoint.export_weights import ExportWeights
from spola.checkpoint.origin import ORIGIN
from spola.checkpoint.reader import Reader
from spola.cli import main
from spola.data import byte_tokenizer
from tests.architectures.trials import CELLS, Trials


def change_config(folder, without=(), **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    config = {name: value for name, value in config.items() if name not in without}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def change_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {key: tensor.contiguous().clone() for key, tensor in change(tensors).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def config_of(run):
    return json.loads(run.read("model/config.json"))


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        ("granitemoehybrid", "New"),  # Its config has an infinity.
        ("qwen3_5_moe", "LoRA"),  # Its causal class has other names than its files.
        ("glm4_moe", "Tensor"),  # Its plan leaves out the norms of its heads.
        ("glm5_next", "Tensor"),  # Its latent attention has no rotary channels.
        ("jetmoe", "Sequence"),  # It has its own name for the balance loss's weight.
    ],
)
def test_an_architecture_matches_plain_transformers(tmp_path, kind, cell):
    assert CELLS[cell](Trials(kind, tmp_path)) is None


def test_towers_and_the_files_beside_the_weights_are_carried_over(tmp_path):
    trials = Trials("qwen3_vl_moe", tmp_path)
    files = {
        "preprocessor_config.json": b'{"size": 7}',
        "LICENSE": b"Free.",
        "code.py": b"raise SystemExit",
        "processor_config.json": b"",
    }
    for name, data in files.items():
        (trials.source / name).write_bytes(data)
    change_config(trials.source, auto_map={"AutoModel": "code.Model"})
    run, source = trials.same_step("out"), load_file(trials.source / "model.safetensors")
    tower = [key for key in source if "visual" in key]
    assert tower
    assert all(torch.equal(run.weights()[key], source[key]) for key in tower)
    assert {name: run.read(f"model/{name}") for name in files} == files

    trials.source.rename(moved := tmp_path / "moved")
    checkpoint = run.out / "checkpoints/step-00000001"
    with pytest.raises(ValueError, match=r"which is gone. Say where .* with base.* Or leave out .*visual.* text_only"):
        export_model(checkpoint, tmp_path / "again")
    main(["export", str(run.out), "--text-only", "--out", str(tmp_path / "text")])
    assert load_file(tmp_path / "text/model.safetensors").keys() == source.keys() - set(tower)
    export_model(checkpoint, tmp_path / "again", base=str(moved))
    assert (tmp_path / "again/model.safetensors").read_bytes() == run.read("model/model.safetensors")


def test_a_stale_buffer_does_not_tie_an_export_to_its_source(tmp_path):
    trials = Trials("qwen3_moe", tmp_path)
    change_tensors(trials.source, lambda _: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    run = trials.train("out")
    trials.source.rename(tmp_path / "moved")
    export_model(run.out / "checkpoints/step-00000001", tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == run.read("model/model.safetensors")


def test_a_checkpoint_that_does_not_keep_its_origin_takes_it_from_base(tmp_path, monkeypatch, capfd):
    trials, files = Trials("qwen3_5_moe", tmp_path), Reader.files
    full, lora = trials.train("full"), trials.train("lora", lora=2)
    monkeypatch.setattr(
        Reader, "files", lambda self: {name: data for name, data in files(self).items() if name != ORIGIN}
    )
    trials.source.rename(moved := tmp_path / "moved")
    export_model(full.out / "checkpoints/step-00000001", tmp_path / "again", base=str(moved))
    assert (tmp_path / "again/model.safetensors").read_bytes() == full.read("model/model.safetensors")
    export_adapter(lora.out / "checkpoints/step-00000001", tmp_path / "adapter")
    assert "so the export may not have its names" in capfd.readouterr().err


def test_a_processors_template_outlasts_a_change_of_tokenizer(tmp_path):
    trials, tokenizer = Trials("qwen3_vl_moe", tmp_path), byte_tokenizer()
    tokenizer.save_pretrained(trials.source)
    (trials.source / "chat_template.json").write_bytes(template := b'{"chat_template": "{{ messages }}"}')
    tokenizer.add_tokens(["cde"])
    tokenizer.save_pretrained(tmp_path / "more")
    assert trials.train("out", tokenizer=tmp_path / "more").read("model/chat_template.json") == template


def test_fused_experts_keep_the_orientation_of_their_source(tmp_path):
    trials = Trials("qwen3_vl_moe", tmp_path)
    change_tensors(trials.source, lambda tensors: {key: one.mT for key, one in tensors.items() if ".experts." in key})
    trials.same_step("out")


def test_a_prediction_layer_is_carried_over_and_a_new_model_claims_none(tmp_path):
    trials = Trials("glm4_moe", tmp_path)
    change_config(trials.source, num_nextn_predict_layers=1)
    source = change_tensors(
        trials.source,
        lambda own: {key.replace("layers.1.", "layers.2."): own[key] for key in own if "layers.1." in key},
    )
    run = trials.train("out")
    assert config_of(run)["num_nextn_predict_layers"] == 1
    kept = {key for key, tensor in run.weights().items() if torch.equal(tensor, source[key])}
    assert kept >= {key for key in source if "layers.2." in key}
    assert "model.norm.weight" not in kept
    assert config_of(trials.train("new", from_scratch=True))["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("from_scratch", [None, True])
def test_the_config_keeps_its_spelling(tmp_path, from_scratch):
    trials = Trials("qwen3_moe", tmp_path)
    old = {"rope_theta": 5e5, "num_experts": 4, "torch_dtype": "float32", "transformers_version": "4.51.0"}
    written = change_config(trials.source, ["rope_parameters", "num_local_experts", "dtype"], **old)
    exported = config_of(trials.train("out", from_scratch=from_scratch))
    from_tokenizer = ["eos_token_id", "pad_token_id"] if from_scratch else ["eos_token_id"]
    assert exported == written | {name: exported[name] for name in from_tokenizer}


def test_a_new_model_from_a_quantised_config_is_not_labelled_so(tmp_path):
    trials = Trials("qwen3_moe", tmp_path)
    change_config(trials.source, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert "quantization_config" not in config_of(trials.train("out", from_scratch=True))


@pytest.mark.parametrize("lora", [None, 2])
def test_what_a_16_bit_source_keeps_in_float32_stays_so(tmp_path, lora):
    trials = Trials("qwen3_moe", tmp_path)
    change_config(trials.source, dtype="bfloat16")
    source = change_tensors(trials.source, lambda own: {key: own[key].bfloat16() for key in own if ".gate." not in key})
    run = trials.train("out", dtype="bfloat16", lora=lora, lr=0)
    export_model(run.out / "checkpoints/step-00000001", tmp_path / "narrow", dtype=torch.bfloat16)
    torch.testing.assert_close(load_file(tmp_path / "narrow/model.safetensors"), source, rtol=0, atol=0)


def test_a_run_whose_export_would_fail_takes_no_step(tmp_path, monkeypatch):
    def fail(*_):
        raise KeyError("no way back")

    monkeypatch.setattr(ExportWeights, "_as_in_origin", fail)
    with pytest.raises(SystemExit, match=r"could not be exported.*no way back"):
        Trials("qwen3_moe", tmp_path).train("out")
    assert not any(path.stat().st_size for path in tmp_path.glob("out/metrics.jsonl"))


def test_a_run_says_that_it_turns_packing_off(tmp_path, capfd):
    run = Trials("lfm2_moe", tmp_path).same_step("out", no_pack=None)
    assert run.column("epoch") == [1]
    assert "packing is off" in "".join(capfd.readouterr())
