"""A run's tokenizer: the tokens at which its model stops, added tokens, and no tokenizer at all."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from spola.cli import main
from spola.data import byte_tokenizer
from tests.data.chats import REAL_TEMPLATES, chat, real_tokenizer, write_records
from tests.parallel.models import tiny_config
from tests.train.runs import Runs


def save_model(folder, tokenizer=None, architecture="qwen3_moe", **changes):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config(architecture, **changes)).save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def test_a_base_model_that_is_taught_a_template_stops(inputs, tmp_path, capfd):
    (tokenizer := real_tokenizer("qwen3")).chat_template = None
    base = save_model(tmp_path / "base", tokenizer, vocab_size=320, eos_token_id=tokenizer.eos_token_id, hidden_size=32)
    data = write_records(tmp_path / "a.jsonl", [{"messages": chat("When?", "At six.")}])
    flags = {"model": base, "from_scratch": None, "data": data, "seq_len": 64, "global_batch": 1, "ranks": 1}
    arguments = '{"enable_thinking": false}'
    runs = Runs(inputs, tmp_path / "run", chat_template=REAL_TEMPLATES["qwen3"], template_args=arguments, **flags)
    runs.train(steps=40, lr=0.02)
    stops = tokenizer.convert_tokens_to_ids(["<eos>", "<|im_end|>"])
    for name in ("config.json", "generation_config.json"):
        assert json.loads(runs.read(f"model/{name}"))["eos_token_id"] == stops
    capfd.readouterr()
    main(["generate", "--model", str(runs.out), "--chat", "--prompt", "When?", "--template-args", arguments])
    assert capfd.readouterr().out == "At six.\n"


def test_the_export_has_the_tokenizers_own_files_until_the_run_changes_them(runs, inputs, tmp_path):
    base = save_model(tmp_path / "base", byte_tokenizer())
    written = json.loads((base / "tokenizer_config.json").read_text()) | {"chat_template": "{{ messages }}"}
    (base / "tokenizer_config.json").write_text(json.dumps(written, indent=7))
    flags = {"model": base, "from_scratch": None, "steps": 1, "ranks": 1}
    assert runs.train(**flags).read("model/tokenizer_config.json") == (base / "tokenizer_config.json").read_bytes()

    flags |= {"data": inputs / "chats.jsonl", "chat_template": inputs / "template.jinja", "seq_len": 64}
    taught = runs.elsewhere(tmp_path / "taught").train(**flags)
    assert written.keys() - json.loads(taught.read("model/tokenizer_config.json")).keys() == {"chat_template"}
    assert AutoTokenizer.from_pretrained(taught.out / "model").chat_template == (inputs / "template.jinja").read_text()


def test_a_new_model_names_the_end_token_of_a_lone_tokenizer_file(runs, tmp_path):
    (tokenizer := byte_tokenizer()).add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.backend_tokenizer.save(str(tmp_path / "mine.json"))
    tiny_config(vocab_size=260, eos_token_id=2).save_pretrained(tmp_path / "config")
    runs.train(model=tmp_path / "config", tokenizer=tmp_path / "mine.json", steps=1, ranks=1)
    assert GenerationConfig.from_pretrained(runs.out / "model").eos_token_id == 256
    assert AutoTokenizer.from_pretrained(runs.out / "model").eos_token == "<|endoftext|>"


def test_ids_need_no_tokenizer_with_saved_weights(runs, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(900, 1000))
    base = save_model(tmp_path / "base", vocab_size=1000)
    runs.train(model=base, from_scratch=None, data=tmp_path / "ids.npy", steps=1, ranks=1)
    assert not list(runs.out.glob("model/token*"))
    assert runs.weights()


@pytest.fixture
def added(inputs, tmp_path):
    """Flags for a tokenizer that has two tokens more than its model."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["times", "unused"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    records = [{"prompt": f"{n} times 7", "completion": f" is {n} times"} for n in range(10)]
    data = write_records(tmp_path / "a.jsonl", records)
    return {"from_scratch": None, "tokenizer": tmp_path / "tokenizer", "data": data, "seq_len": 16, "steps": 3}


@pytest.mark.parametrize(
    ("architecture", "lora", "layout"),
    [
        ("qwen3_moe", None, {"sharding": 2}),
        ("qwen3_moe", 2, {"tensor_parallel": 2}),
        ("granitemoe", 2, {"sharding": 2}),
    ],
)
@pytest.mark.long
def test_added_tokens_get_rows_that_train_alike_on_any_layout(inputs, tmp_path, added, architecture, lora, layout):
    base = save_model(tmp_path / "base", byte_tokenizer(), architecture)
    alone = Runs(inputs, tmp_path / "alone", model=base, lora=lora, optimizer="sgd", lr=0.3, **added).train(ranks=1)
    spread = alone.elsewhere(tmp_path / "spread").train(stop_after=1, **layout).train(**layout)
    torch.testing.assert_close(spread.weights(), alone.weights())
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (base, alone.out / "model"))
    for old, new in zip(*([m.get_input_embeddings().weight, m.lm_head.weight] for m in (before, after)), strict=True):
        assert len(new) == 258
        assert (new[256] - old.mean(0)).abs().max() > 1e-4
        assert torch.equal(new[:256], old) == bool(lora)
    if lora:
        from peft import PeftModel

        before.resize_token_embeddings(258)
        tokens, adapted = (
            torch.tensor([[49, 32, 256, 32, 257]]),
            PeftModel.from_pretrained(before, alone.out / "adapter"),
        )
        torch.testing.assert_close(adapted(input_ids=tokens).logits, after(input_ids=tokens).logits)
        assert (alone.out / "checkpoints/step-00000003/manifest.json").read_text().count("$base") > 20


def test_generate_grows_the_base_of_such_an_adapter(inputs, tmp_path, added, capfd):
    base = save_model(tmp_path / "base", byte_tokenizer())
    runs, said = Runs(inputs, tmp_path / "run", model=base, lora=2, **added).train(ranks=1), []
    for name in ("model", "adapter"):
        capfd.readouterr()
        main(["generate", "--model", str(runs.out / name), "--prompt", "3 times", "--max-new-tokens", "8"])
        said.append(capfd.readouterr().out)
    assert said[0] == said[1]


def test_a_config_with_an_infinite_number_is_exported(runs, tmp_path):
    config = tiny_config("granitemoe").to_dict() | {"model_type": "granitemoehybrid", "shared_intermediate_size": 8}
    config |= {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | {"mamba_chunk_size": 8}))
    runs.train(model=tmp_path, steps=1, ranks=1)
    assert AutoModelForCausalLM.from_pretrained(runs.out / "model").config.time_step_limit[1] == float("inf")
