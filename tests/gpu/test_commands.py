"""The commands with `--device cuda`, against the same on the CPU. On the stand-in, each run also checks that its ranks
have made their collectives in one order."""

import dataclasses
import json
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import spola.generate.call  # noqa: F401  (imported once, before any fork)
from spola.bench import experts, options
from spola.cli import main
from spola.data import byte_tokenizer
from spola.launch import launch
from tests.gpu.conftest import need_gpus
from tests.parallel.models import tiny_config
from tests.train.runs import Runs
from tests.train.test_finetuning import everything
from tests.train.test_layouts import check

LAYOUTS = [
    {"ranks": 1},
    {"ranks": 2},
    {"ranks": 2, "expert_parallel": 1, "micro_batch": 1},
    {"ranks": 2, "sharding": 2, "recompute": True},
    {"ranks": 2, "tensor_parallel": 2},
    {"ranks": 2, "pipeline": 2},
    {"ranks": 4, "expert_parallel": 2, "sharding": 2, "sharding_stage": 1, "micro_batch": 1},
    {"ranks": 4, "pipeline": 2, "sharding": 2},
]


def assert_same_steps(ours, theirs, tolerance):
    assert ours.column("samples") == theirs.column("samples")
    for name in ("loss", "balance_loss", "grad_norm", "eval_loss"):
        columns = (np.array(run.column(name), float) for run in (ours, theirs))
        np.testing.assert_allclose(*columns, tolerance, err_msg=name)


@pytest.fixture(scope="module")
def on_cpu(inputs, tmp_path_factory):
    """Packed chats and text, with grouped queries and tied embeddings."""
    folder = tmp_path_factory.mktemp("cpu")
    tiny_config("granitemoe", num_attention_heads=4, intermediate_size=16).save_pretrained(folder / "model")
    return everything(inputs, folder / "out", model=folder / "model", steps=3, lr=1e-3).train(ranks=1)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: ",".join(f"{k}={v}" for k, v in layout.items()))
def test_a_run_in_any_layout_stops_goes_on_and_ends_on_the_cpu_with_the_cpus_steps(on_cpu, tmp_path, layout):
    need_gpus(layout["ranks"])
    runs = on_cpu.elsewhere(tmp_path).train(device="cuda", stop_after=1, **layout)
    runs.train(device="cuda", stop_after=2, **layout).train(ranks=1)
    assert_same_steps(runs, on_cpu, 1e-4)
    torch.testing.assert_close(runs.weights(), on_cpu.weights(), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [("bfloat16", LAYOUTS[0]), ("float16", LAYOUTS[0]), ("bfloat16", LAYOUTS[3]), ("bfloat16", LAYOUTS[6])],
)
def test_16_bits_take_about_the_same_steps(on_cpu, tmp_path, dtype, layout):
    need_gpus(layout["ranks"])
    runs = on_cpu.elsewhere(tmp_path).train(device="cuda", dtype=dtype, sample="a", **layout)
    assert runs.column("loss") == pytest.approx(on_cpu.column("loss"), rel=0.02)
    assert runs.column("grad_norm") == pytest.approx(on_cpu.column("grad_norm"), rel=0.1)


@pytest.mark.parametrize("flags", [{"ranks": 1, "quantize": "int8"}, {"ranks": 2, "sharding": 2}])
def test_lora_takes_the_cpus_steps(inputs, tmp_path, flags):
    need_gpus(flags["ranks"])
    runs = everything(inputs, tmp_path / "cpu", model=inputs / "plain", from_scratch=None, lora=2, steps=2, **flags)
    assert_same_steps(runs.elsewhere(tmp_path / "gpu").train(device="cuda"), runs.train(), 1e-4)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gpt_oss", {"ranks": 1}),
        ("gpt_oss", {"ranks": 1, "dtype": "bfloat16"}),
        ("deepseek_v3", {"ranks": 2, "sharding": 2, "dtype": "bfloat16"}),
        ("qwen3_moe", {"ranks": 2, "tensor_parallel": 2}),
    ],
)
def test_check_finds_the_gradients_of_the_models_own_modules(inputs, tmp_path, capfd, kind, flags):
    need_gpus(flags["ranks"])
    tiny_config(kind, intermediate_size=16, moe_intermediate_size=16).save_pretrained(tmp_path / "model")
    records = check(everything(inputs, tmp_path, model=tmp_path / "model", balance=None), capfd, device="cuda", **flags)
    assert {record["verdict"] for record in records.values()} == {"same"}


def test_a_run_on_tritons_kernels_takes_the_cpus_step(inputs, tmp_path, monkeypatch):
    runs = Runs(inputs, tmp_path / "cpu", model=inputs / "plain", steps=1, global_batch=2, ranks=1).train()
    monkeypatch.setenv("SPOLA_TEST_INTERPRET", "1")
    assert_same_steps(runs.elsewhere(tmp_path / "gpu").train(device="cuda"), runs, 1e-4)


@pytest.mark.parametrize(("kind", "ranks"), [("qwen3_moe", 1), ("granitemoe", 2), ("gpt_oss", 2)])
def test_generate_writes_what_transformers_does(tmp_path, capfd, kind, ranks):
    need_gpus(ranks)
    torch.manual_seed(0)
    (model := AutoModelForCausalLM.from_config(tiny_config(kind)).eval()).save_pretrained(tmp_path)
    prompts, tokenizer = ["The loom", "A"], byte_tokenizer()
    (tmp_path / "prompts").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    words = f"generate --model {tmp_path} --prompts {tmp_path}/prompts --max-new-tokens 6 --device cuda --ranks {ranks}"
    main(words.split())
    written = (model.generate(torch.tensor([[*prompt.encode()]]), max_new_tokens=6)[0, -6:] for prompt in prompts)
    texts = [json.loads(line)["text"] for line in re.findall("{.*", capfd.readouterr().out)]
    assert texts == [tokenizer.decode(tokens) for tokens in written]


def test_the_benchmark_of_experts_compares_with_transformers():
    given = dataclasses.replace(options.Experts(), tokens=64, hidden=16, experts=4, expert_hidden=8, top_k=2, rounds=1)
    records = launch(experts.measure, given, "cuda", ranks=1, backend="cpu:gloo,cuda:nccl")
    assert [record["experts"] for record in records] == ["spola", "grouped_mm"]
