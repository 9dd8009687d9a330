import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DistilBertConfig, GPT2Config, LlamaConfig

from spola.cli import main
from tests.parallel.models import tiny_config
from tests.train.runs import BATCH, SAMPLES, STEPS


def test_with_no_inputs_a_small_model_learns_python_and_writes_some(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    main(["train", "--steps", "12", "--seq-len", "24", "--device", "cpu"])
    printed = capfd.readouterr()
    assert "writes:\n\ndef " in printed.out
    assert "Finished at step 12 on the shared transport" in printed.out
    assert "on 2 ranks" in printed.err
    assert float(printed.out.partition("a loss of ")[2][:6]) < math.log(256) - 1
    (out,) = tmp_path.glob("runs/*")
    assert AutoTokenizer.from_pretrained(out / "model").encode("def") == list(b"def")


def test_metrics_have_one_line_a_step_and_each_sample_once_an_epoch(unbroken):
    assert unbroken.column("step") == list(range(1, STEPS + 1))
    assert unbroken.column("consumed_samples") == [BATCH * step for step in range(1, STEPS + 1)]
    stream = [sample for batch in unbroken.column("samples") for sample in batch]
    assert sorted(stream[:SAMPLES]) == sorted(stream[SAMPLES : 2 * SAMPLES]) == list(range(SAMPLES))
    assert all(line[key] > 0 for line in unbroken.metrics() for key in ("balance_loss", "lr", "tokens_per_s"))


def test_fine_tuning_logs_and_exports_what_plain_transformers_computes(runs, inputs):
    runs.train(model=inputs / "plain", from_scratch=None, optimizer="sgd", balance="none", steps=3, ranks=3, lr=0.1)
    model = AutoModelForCausalLM.from_pretrained(inputs / "plain")
    samples = torch.tensor(list((inputs / "text.txt").read_bytes()[: SAMPLES * 8])).view(SAMPLES, 8)
    for line in runs.metrics():
        model.zero_grad()
        loss = model(input_ids=samples[line["samples"]], labels=samples[line["samples"]]).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), lr=line["lr"]).step()
        assert (line["loss"], line["grad_norm"], line["balance_loss"]) == pytest.approx(
            (loss.item(), norm.item(), 0), 1e-5
        )
    exported = AutoModelForCausalLM.from_pretrained(runs.out / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict())


@pytest.mark.parametrize(("pattern", "dtype"), [("layers.0.*experts", "bfloat16"), ("lm_head", "float32")])
def test_only_matching_parameters_train_and_they_resume(runs, tmp_path, pattern, dtype):
    before = AutoModelForCausalLM.from_config(tiny_config("granitemoe"), dtype=torch.bfloat16)
    before.generation_config.eos_token_id = [7, 9]
    before.save_pretrained(tmp_path / "model")
    runs.flags |= {"model": tmp_path / "model", "from_scratch": None, "train_only": pattern, "dtype": dtype}
    runs.train(steps=2, stop_after=1).train(steps=2, ranks=3, weight_decay=0.1)
    after = AutoModelForCausalLM.from_pretrained(runs.out / "model", dtype=torch.float32)
    changed = {name for name, old in before.named_parameters() if not torch.equal(after.get_parameter(name), old)}
    experts = {f"model.layers.0.block_sparse_moe.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert changed == ({"model.embed_tokens.weight"} if pattern == "lm_head" else experts)
    assert after.generation_config.eos_token_id == [7, 9, 0]


def test_epochs_end_on_a_short_batch_whatever_the_batch_was_before(runs):
    runs.train(steps=None, epochs=2, stop_after=2).train(steps=None, epochs=2, global_batch=19)
    assert runs.column("consumed_samples") == [5, 10, 29, 30]
    assert sorted(sample for batch in runs.column("samples") for sample in batch) == sorted([*range(SAMPLES)] * 2)
    assert runs.weights()


def test_a_dense_model_trains_for_one_pass_by_default(runs, tmp_path, capfd):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaConfig(vocab_size=256, **sizes).save_pretrained(tmp_path / "dense")
    runs.train(model=tmp_path / "dense", steps=None)
    assert runs.column("consumed_samples") == [5, 10, 15]
    assert "no experts" in capfd.readouterr().err


def test_bad_input_is_one_message(runs, inputs, tmp_path, capfd):
    tiny_config(vocab_size=100).save_pretrained(tmp_path / "narrow")
    AutoModelForCausalLM.from_config(tiny_config(vocab_size=5000)).save_pretrained(tmp_path / "wide")
    DistilBertConfig().save_pretrained(tmp_path / "encoder")
    gpt2 = GPT2Config(vocab_size=256, n_embd=8, n_layer=1, n_head=1)
    AutoModelForCausalLM.from_config(gpt2).save_pretrained(tmp_path / "gpt2")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "config.json").write_text("{")
    shutil.copytree(inputs / "plain", tmp_path / "cut")
    (tmp_path / "cut" / "model.safetensors").write_bytes(b"")
    cases = {
        "no folder with a config.json": {"model": tmp_path / "absent"},
        "broken cannot be read": {"model": tmp_path / "broken"},
        "needs a causal language model": {"model": tmp_path / "encoder"},
        "token id 104, but the model's vocabulary holds 100": {"model": tmp_path / "narrow"},
        "wide has no tokenizer": {"model": tmp_path / "wide", "from_scratch": None},
        "no file named model.safetensors": {"from_scratch": None},
        "model.safetensors is damaged": {"model": tmp_path / "cut", "from_scratch": None},
        "absent.txt": {"data": tmp_path / "absent.txt"},
        "--train-only exprets matches no parameter": {"train_only": "exprets"},
        "chats.jsonl, line 1 is a conversation, but the model has no chat template": {"data": inputs / "chats.jsonl"},
        "--bias-rate moves the routers' biases, but Qwen3MoeForCausalLM has none": {"bias_rate": 0.1},
        "--new-data goes on with a run, but .* has no checkpoint": {"new_data": True},
        "--skip-samples has 15:30, but the data's ids are 0 to 14": {"skip_samples": "15:30"},
        "GPT2LMHeadModel has no linear layer": {"model": tmp_path / "gpt2", "from_scratch": None, "lora": 2},
        "must divide the 2 ranks": {"expert_parallel": 3},
        "which is a file": {"out": inputs / "text.txt"},
    }
    for message, flags in cases.items():
        with pytest.raises(SystemExit, match=message) as refusal:
            runs.train(**flags)
        assert "Traceback" not in str(refusal.value) + capfd.readouterr().err


def test_a_new_run_does_not_replace_the_model_that_lies_in_its_out(runs, inputs):
    model = shutil.copytree(inputs / "plain", runs.out / "model")
    with pytest.raises(SystemExit, match="a new run would replace the model in"):
        runs.train(model=model, from_scratch=None, ranks=1)
    assert runs.read("model/model.safetensors") == (inputs / "plain/model.safetensors").read_bytes()
