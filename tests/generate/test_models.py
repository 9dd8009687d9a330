import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from spola.generate.model import load
from spola.generate.native import NativeCache, NativeSteps, is_native
from spola.generate.run import Clock, continue_tokens
from spola.generate.source import find_source
from spola.generate.tensor_parallel import LinearShard
from tests.generate.conftest import MODELS
from tests.parallel.models import tiny_config

PROMPT = list(b"A shuttle")
NATIVE = {"granitemoe", "mixtral", "qwen3_moe"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 100.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def plain_tokens(model, **options):
    return model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()


@pytest.mark.ranks(1, 2, 3, backend="spola")
def test_greedy_tokens_equal_those_of_transformers(saved):
    for name in MODELS:
        expected = plain_tokens(plain(saved / name), max_new_tokens=8, do_sample=False)
        assert len(set(expected)) > 2, name
        for dtype in ("float32", "auto") if dist.get_world_size() == 2 else ("float32",):
            model = load(find_source(str(saved / name)), dtype)
            assert is_native(model) == (name in NATIVE)
            assert continue_tokens(model, PROMPT, Clock(), max_new_tokens=8, do_sample=False) == expected, (name, dtype)


@pytest.mark.ranks(1, 3, backend="spola")
@pytest.mark.ranks(2)
def test_native_steps_give_the_logits_of_transformers_as_their_cache_grows(saved):
    tokens, threads = torch.randint(256, (1, 80), generator=torch.Generator().manual_seed(0)), torch.get_num_threads()
    for name in sorted(NATIVE):
        steps, cache, text = NativeSteps(load(find_source(str(saved / name)))), NativeCache(), tokens[0].tolist()
        with torch.inference_mode():
            logits = [steps.start(text[:3], cache), *(steps([token], [cache]) for token in text[3:-2])]
            torch.set_num_threads(2)
            logits += [steps([token], [cache]) for token in text[-2:]]
            torch.set_num_threads(threads)
            torch.testing.assert_close(torch.cat(logits), plain(saved / name)(tokens).logits[0, 2:], atol=2e-4, rtol=0)
            other = [*text[:40], 1, 2, 3]  # As a chat's next turn, which reads only what is new.
            with mock.patch.object(LinearShard, "forward", autospec=True, side_effect=LinearShard.forward) as linear:
                found = steps.start(other, cache)
            assert max(call.args[1].shape[1] for call in linear.call_args_list) == 3
            torch.testing.assert_close(
                found, plain(saved / name)(torch.tensor([other])).logits[:, -1], atol=2e-4, rtol=0
            )


@pytest.mark.ranks(1, 2, backend="spola")
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_sequence_has_the_same_bits_beside_any_others(saved, quantize):
    steps = NativeSteps(load(find_source(str(saved / "qwen3_moe")), quantize=quantize))
    prompts, caches = [PROMPT[: 1 + number % 9] for number in range(13)], [NativeCache() for _ in range(26)]
    with torch.inference_mode():
        for prompt, cache in zip(prompts * 2, caches, strict=True):
            steps.start(prompt, cache)
        alone = torch.cat([steps([token], [cache]) for token, cache in enumerate(caches[:13])])
        assert torch.equal(steps(list(range(13)), caches[13:]), alone)


@pytest.mark.ranks(1, backend="spola")
@pytest.mark.parametrize(
    ("name", "changes", "native"),
    [
        ("granitemoe", {"attention_multiplier": 0.3, "rope_parameters": YARN}, True),
        ("mixtral", {"max_position_embeddings": 6, "head_dim": 6, "rope_parameters": DYNAMIC}, True),
        ("qwen3_moe", {"norm_topk_prob": True, "rms_norm_eps": 0.1, "num_experts_per_tok": 3}, True),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}, False),
        ("qwen3_moe", {"hidden_act": "gelu"}, False),
        ("mixtral", {"attention_chunk_size": 4}, False),
    ],
)
def test_native_steps_follow_an_option_or_leave_the_model_to_transformers(saved, tmp_path, name, changes, native):
    config = shutil.copytree(saved / name, tmp_path / name) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    model = load(find_source(str(config.parent)))
    assert is_native(model) == native
    if native:
        prompt, steps = torch.tensor([PROMPT[:3]]), NativeSteps(model)
        theirs = plain(config.parent).generate(
            prompt, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
        )
        with torch.inference_mode():
            logits = [steps.start(PROMPT[:3], cache := NativeCache())]
            logits += [steps([token], [cache]) for token in theirs.sequences[0, 3:-1].tolist()]
        torch.testing.assert_close(torch.cat(logits), torch.cat(theirs.logits), atol=2e-4, rtol=0)


@pytest.mark.ranks(2, backend="spola")
@pytest.mark.parametrize("name", ["mixtral", "olmoe"])
def test_sampling_penalties_and_the_end_token_work_as_in_transformers(saved, name):
    options = {"max_new_tokens": 12, "do_sample": True, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 3.0}
    model, theirs = load(find_source(str(saved / name))), plain(saved / name)
    torch.manual_seed(1)
    expected = plain_tokens(theirs, **options)
    torch.manual_seed(1)
    assert continue_tokens(model, PROMPT, Clock(), eos_token_id=expected[7], **options) == expected[:8]


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.ranks(4, backend="spola")
@pytest.mark.parametrize("architecture", ["mixtral", "granitemoe"])  # A key for each expert, and one for all.
def test_peak_memory_follows_the_ranks_share_of_the_experts(saved, tmp_path, architecture):
    config = tiny_config(
        architecture, num_local_experts=32, hidden_size=128, intermediate_size=256, num_hidden_layers=8
    )
    experts_bytes = 8 * 32 * 3 * 128 * 256 * 4
    if dist.get_rank() == 0:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    continue_tokens(load(find_source(str(saved / architecture))), PROMPT, Clock(), max_new_tokens=2)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, now that the code is in memory.
    before = resident("VmRSS")
    continue_tokens(load(find_source(str(tmp_path)), "float32"), PROMPT, Clock(), max_new_tokens=2)
    # A quarter in float32, plus one layer in the making and pages of the file.
    share = (resident("VmHWM") - before) / experts_bytes
    assert share < 0.7, share
