import contextlib
import io
import json
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from spola.cli import main
from spola.data import byte_tokenizer
from spola.generate.model import load
from spola.generate.prompts import Prompt, Prompter
from spola.generate.run import print_text
from spola.generate.settings import Settings
from spola.generate.source import find_source
from tests.generate.test_models import PROMPT, plain, plain_tokens


@pytest.fixture(scope="module")
def adapters(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name in ("granitemoe", "gpt_oss"):
        torch.manual_seed(0)
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        config = LoraConfig(
            r=2, target_modules=["q_proj", "o_proj"], target_parameters=experts, init_lora_weights=False
        )
        get_peft_model(plain(saved / name), config).save_pretrained(folder / name)
    return folder


def test_command_prints_the_continuation_of_a_finished_run(saved, tmp_path, capfd):
    shutil.copytree(saved / "granitemoe", tmp_path / "model")
    expected = byte_tokenizer().decode(plain_tokens(plain(saved / "granitemoe"), max_new_tokens=20))
    main(["generate", "--model", str(tmp_path), "--prompt", "A shuttle", "--ranks", "2", "--max-new-tokens", "20"])
    out, err = capfd.readouterr()
    assert out == f"{expected}\n"
    assert "Read 9 tokens" in err


@pytest.mark.ranks(3, backend="spola")
@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss"])
def test_adapter_gives_the_logits_that_peft_gives(saved, adapters, name):
    ids = torch.tensor([PROMPT])
    with torch.no_grad():
        expected = PeftModel.from_pretrained(plain(saved / name), adapters / name)(input_ids=ids).logits
        assert (expected - plain(saved / name)(ids).logits).abs().max() > 0.1
        torch.testing.assert_close(
            load(find_source(str(adapters / name)), "float32")(ids).logits, expected, atol=2e-4, rtol=0
        )


@pytest.mark.ranks(1, backend="spola")
def test_adapter_that_is_not_whole_is_refused(adapters, tmp_path):
    weights = shutil.copytree(adapters / "granitemoe", tmp_path / "adapter") / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(dict(list(tensors.items())[1:]), weights)
    with pytest.raises(ValueError, match=r"does not fit its model: .*missing adapter keys"):
        load(find_source(str(weights.parent)))
    save_file(tensors | {"base_model.model.lm_head.lora_A.weight": torch.ones(2, 36)}, weights)
    with pytest.raises(ValueError, match=r"does not fit its model: .*unexpected adapter keys"):
        load(find_source(str(weights.parent)))
    weights.write_bytes(b"cut short")
    with pytest.raises(ValueError, match="is damaged"):
        load(find_source(str(weights.parent)))
    save_file(tensors, weights)
    config = weights.with_name("adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": "2"}))
    with pytest.raises(ValueError, match=r"is damaged .*'str'"):
        load(find_source(str(weights.parent)))
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(ValueError, match=r"has no adapter_model\.safetensors"):
        find_source(str(weights.parent))


@pytest.mark.ranks(3, backend="spola")
@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_adapter_on_tied_weights_gives_the_logits_that_peft_gives(saved, tmp_path, targets):
    ids, tmp_path = torch.tensor([PROMPT]), tmp_path / str(dist.get_rank())
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # PEFT warns of the tie.
        theirs = get_peft_model(plain(saved / "granitemoe"), LoraConfig(r=2, init_lora_weights=False, **targets))
        theirs.save_pretrained(tmp_path)
        ours = load(find_source(str(tmp_path)), "float32")
        torch.testing.assert_close(ours(ids).logits, theirs(input_ids=ids).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.ranks(1, backend="spola")
def test_adapter_is_used_however_it_was_saved(saved, adapters, tmp_path):
    def logits(folder):
        return load(find_source(str(folder)))(torch.tensor([PROMPT])).logits

    expected, folder = logits(adapters / "granitemoe"), shutil.copytree(adapters / "granitemoe", tmp_path / "adapter")
    text = (folder / "adapter_config.json").read_text()
    (folder / "adapter_config.json").write_text(text, "utf-8-sig", newline="\r\n")
    shutil.copy(saved / "granitemoe" / "config.json", folder)
    assert torch.equal(logits(folder), expected)
    (folder / "adapter_config.json").write_text(json.dumps(json.loads(text) | {"base_model_name_or_path": "./gone"}))
    shutil.copy(saved / "granitemoe" / "model.safetensors", folder)
    assert torch.equal(logits(folder), expected)


@pytest.mark.ranks(1, backend="spola")
def test_generation_config_gives_the_ends_but_not_the_sampling_and_is_never_dropped(saved, tmp_path):
    folder = shutil.copytree(saved / "granitemoe", tmp_path / "model")

    def text(fields, **settings):
        (folder / "generation_config.json").write_text(json.dumps(fields), "utf-8-sig")
        with contextlib.redirect_stdout(io.StringIO()) as out:
            print_text(find_source(str(folder)), Prompt(PROMPT, 0, {}), Settings("", "", 16, device="cpu", **settings))
        return out.getvalue()[:-1]

    tokens = plain_tokens(plain(saved / "granitemoe"), max_new_tokens=16)
    end = next(token for token in tokens[:-1] if 32 < token < 127)
    expected = byte_tokenizer().decode(tokens[: tokens.index(end) + 1])
    assert text({"eos_token_id": end, "penalty_alpha": 0.6, "top_k": 4, "max_time": 0}) == expected
    assert text({"stop_strings": [chr(end)]}) == expected
    assert text({"do_sample": True, "min_p": 1.0}, temperature=2.0) == text({}, temperature=2.0)
    (folder / "generation_config.json").write_text('{"eos_token_id": 3,}')
    with pytest.raises(ValueError, match=r"generation_config\.json of .* is not JSON: .* line 1"):
        load(find_source(str(folder)))


def test_chat_wraps_the_prompt_in_the_models_template(saved):
    source = find_source(str(saved / "mixtral"))
    source.tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    tokens = Prompter(source, Settings("", chat=True, system="Be brief.")).read("", {"prompt": "{{ 1 }} é"}).tokens
    assert bytes(tokens).decode() == "<system>Be brief.<user>{{ 1 }} é<assistant>"


def test_bad_input_is_one_message(saved, adapters, tmp_path):
    (tmp_path / "stopped" / "checkpoints").mkdir(parents=True)
    orphan = shutil.copytree(adapters / "granitemoe", tmp_path / "orphan") / "adapter_config.json"
    orphan.write_text(json.dumps(json.loads(orphan.read_text()) | {"base_model_name_or_path": "./gone"}))
    deeper = shutil.copytree(orphan.parent, tmp_path / "deeper") / "adapter_config.json"
    deeper.write_text(json.dumps(json.loads(deeper.read_text()) | {"layer_replication": [[0, 2], [1, 2]]}))
    marked = shutil.copytree(saved / "granitemoe", tmp_path / "marked") / "config.json"
    marked.write_text(marked.read_text(), "utf-8-sig")
    cases = {
        "sets layer_replication": ["--model", str(deeper.parent)],
        "no byte-order mark": ["--model", str(marked.parent)],
        "--max-new-tokens is 0": ["--max-new-tokens", "0"],
        "--temperature is nan": ["--temperature", "nan"],
        "but --temperature is 0": ["--top-p", "0.9"],
        "Add --chat": ["--system", "x"],
        "has none": ["--chat"],
        "--prompt is empty": ["--prompt", ""],
        "not UTF-8": ["--prompt", "caf\udce9"],
        "2049 tokens, but the model has only 2048": ["--prompt", "x" * 2049],
        "at least one rank": ["--ranks", "0"],
        "no folder with a config.json": ["--model", str(tmp_path / "nowhere")],
        "spola export": ["--model", str(tmp_path / "stopped")],
        "The base model of .*orphan is ./gone": ["--model", str(orphan.parent)],
    }
    for message, words in cases.items():
        with pytest.raises(SystemExit, match=message):
            main(["generate", "--model", str(saved / "granitemoe"), "--prompt", "x", *words])
