import json
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import Shard

from spola.checkpoint import Checkpoints, export as export_module, export_model, save_checkpoint
from spola.checkpoint.reader import Reader
from spola.cli import main
from spola.data import byte_tokenizer
from tests.checkpoint.models import Net, flip, mesh_of, spread

IDS = torch.arange(12).view(2, 6)
EXPERTS = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 8},
    "mixtral": {"num_local_experts": 3},
    "olmoe": {"num_experts": 3},
    "granitemoe": {"num_local_experts": 3, "tie_word_embeddings": True},
    "gpt_oss": {"num_local_experts": 3, "head_dim": 8},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 8, "first_k_dense_replace": 1, "n_group": 1}
    | {"topk_group": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
}


def tiny(kind="qwen3_moe", layers=2):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "eos_token_id": 0}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads, **EXPERTS[kind])).eval()


def load(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("kind", EXPERTS)
def test_an_export_is_what_save_pretrained_writes_and_gives_the_same_logits(tmp_path, kind):
    model = tiny(kind)
    save_checkpoint(tmp_path / "checkpoint", model)
    export_model(tmp_path / "checkpoint", tmp_path / "ours")
    assert torch.equal(load(tmp_path / "ours")(IDS).logits, model(IDS).logits)
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (ours, theirs)), rtol=0, atol=0)
    no_prediction_layer = {"num_nextn_predict_layers": 0} if kind == "deepseek_v3" else {}  # It claims one by default.
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (ours, theirs))
    assert ours == theirs | no_prediction_layer


def test_a_large_model_goes_into_several_files_a_layer_at_a_time(tmp_path, monkeypatch):
    model = tiny("gpt_oss", layers=8)
    save_checkpoint(tmp_path / "checkpoint", model)
    export_model(tmp_path / "checkpoint", tmp_path / "model")
    alive, peaks, read = [], [], Reader.read

    def watched_read(self, key):
        alive.append(weakref.ref(tensor := read(self, key)))
        peaks.append(sum(found.nbytes for ref in alive if (found := ref()) is not None))
        return tensor

    monkeypatch.setattr(Reader, "read", watched_read)
    monkeypatch.setattr(export_module, "_FILE_BYTES", 50_000)
    files = export_model(tmp_path / "checkpoint", tmp_path / "model")
    assert max(peaks) < sum(parameter.nbytes for parameter in model.parameters()) / 4
    assert "model-00002-of-00003.safetensors" in files
    assert files[-1] == "config.json"
    assert sorted(files) == sorted(path.name for path in (tmp_path / "model").iterdir())
    assert torch.equal(load(tmp_path / "model")(IDS).logits, model(IDS).logits)


def test_the_command_exports_a_runs_newest_or_chosen_step_with_its_tokenizer(tmp_path, capsys):
    from transformers import AutoTokenizer

    model, logits = tiny("deepseek_v3"), {}
    with Checkpoints(tmp_path / "run/checkpoints", tokenizer=byte_tokenizer()) as checkpoints:
        for step in (1, 2):
            model.lm_head.weight.data += step
            logits[step] = model(IDS).logits
            checkpoints.save(step, model)
    out = tmp_path / "model"
    command = ["export", str(tmp_path / "run"), "--out", str(out)]
    main(command)
    assert capsys.readouterr().out == f"{out}\n"
    assert torch.equal(load(out)(IDS).logits, logits[2])
    assert AutoTokenizer.from_pretrained(out).encode("é") == [195, 169]
    with pytest.raises(SystemExit, match=r"is not empty\. Choose another --out, or pass --overwrite"):
        main(command)
    main([*command, "--overwrite", "--step", "1"])
    assert torch.equal(load(out)(IDS).logits, logits[1])
    main([*command, "--overwrite", "--dtype", "bfloat16"])
    assert torch.equal(load(out).lm_head.weight, model.lm_head.weight.bfloat16())
    assert (
        load_file(out / "model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
    )
    with pytest.raises(SystemExit, match="has no checkpoint of step 5, only of steps 1, 2"):
        main([*command, "--step", "5"])
    with pytest.raises(SystemExit, match=r"There is no complete checkpoint in .*nowhere"):
        main(["export", str(tmp_path / "nowhere"), "--out", str(out)])


def test_a_damaged_checkpoint_leaves_no_model(tmp_path):
    save_checkpoint(tmp_path / "checkpoint", tiny())
    [file] = tmp_path.glob("checkpoint/*.safetensors")
    flip(file, Reader(export_module.Folder(file.parent)).tensors["model/lm_head.weight"]["blocks"][0]["start"])
    with pytest.raises(SystemExit, match=f"{file} is damaged"):
        main(["export", str(file.parent), "--out", str(tmp_path / "model")])
    assert not list(tmp_path.glob("model/*"))


def test_a_model_that_no_longer_matches_its_config_is_refused(tmp_path):
    model = tiny()
    model.adapter = torch.nn.Linear(1, 1, bias=False)
    save_checkpoint(tmp_path, model)
    with pytest.raises(ValueError, match=r"does not fit its own config\.json: only the checkpoint has adapter\.weight"):
        export_model(tmp_path, tmp_path / "model")


@pytest.mark.ranks(3)
def test_a_sharded_model_of_the_users_own_gives_its_weights(tmp_path):
    save_checkpoint(tmp_path, spread(Net(), mesh_of(3), [Shard(0)], ["experts", "frozen"]))
    out = tmp_path / str(torch.distributed.get_rank())
    assert export_model(tmp_path, out) == ["model.safetensors"]
    torch.testing.assert_close(load_file(out / "model.safetensors"), dict(Net().state_dict()), rtol=0, atol=0)
