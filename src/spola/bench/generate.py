"""Times prefill and decoding beside transformers or llama.cpp, and beside the limit that memory sets."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle, islice, takewhile
from operator import eq
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM
from transformers.distributed.configuration_utils import DistributedConfig

from spola.bench import options
from spola.bench.runner import Contender, Results, take_turns, time_in_turn
from spola.bench.training import machine
from spola.generate.model import load
from spola.generate.run import Clock, continue_tokens
from spola.generate.source import ModelFiles, find_source
from spola.kernels.quantised.tensor import Quantised
from spola.launch import choose_devices
from spola.models.expert_layer import expert_layer
from spola.parallel.weights.pretrained import Pretrained

_WARM_UP_TOKENS = 48  # Enough to reach nearly every expert, whose pages are read on first use.
_READ_BYTES = 1 << 29  # What each rank reads to measure the bandwidth: far more than a cache holds.
_LIMIT = "memory bandwidth"

Continue = Callable[[list[int], int, Clock], list[int]]


def _step_bytes(source: ModelFiles, given: options.Generate) -> float:
    """The weights that a decode step must read: its own experts, and all else but the embedding."""
    dtype = getattr(torch, given.dtype)
    model = Pretrained(
        source.weights, source.config, dtype, keeps_packed=True, quantize=given.quantize
    ).packed_outline()
    config, total = model.config.get_text_config(), 0.0
    for module in model.modules():
        for weight in () if isinstance(module, torch.nn.Embedding) else module.parameters(recurse=False):
            size = weight.packed_bytes if isinstance(weight, Quantised) else weight.nbytes
            total += size * (config.num_experts_per_tok / len(weight) if expert_layer(module) else 1)
    return total


def _spola(source: ModelFiles, given: options.Generate) -> Continue:
    model = load(source, given.dtype, given.device, given.quantize)
    return lambda prompt, count, clock: continue_tokens(model, prompt, clock, **_greedy(count))


def _llama_cpp(_: ModelFiles, given: options.Generate) -> Continue:
    """With flash attention, which is its default, and a greedy choice that costs next to nothing."""
    llama, threads = import_module("llama_cpp"), torch.get_num_threads()
    positions = given.prompt_tokens + given.new_tokens + 1
    model = llama.Llama(
        given.gguf, n_ctx=positions, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )

    def run(prompt: list[int], count: int, clock: Clock) -> list[int]:
        model.reset()
        clock.put(torch.tensor(prompt))
        tokens: list[int] = []
        for _ in range(count):
            model.eval(tokens[-1:] or prompt)
            logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            tokens.append(int(logits.argmax()))
            clock.put(torch.tensor(tokens[-1:]))
        return tokens

    return run


def _transformers(source: ModelFiles, given: options.Generate) -> Continue:
    """Its defaults, and on several ranks its own tensor and expert parallelism."""
    ranks = dist.get_world_size()
    layout = DistributedConfig(tp_size=ranks, ep_size=ranks) if ranks > 1 else None
    model: Any = AutoModelForCausalLM.from_pretrained(
        source.weights, dtype=given.dtype, distributed_config=layout, use_safetensors=True
    )
    if layout is None:
        model.to(given.device)

    def run(prompt: list[int], count: int, clock: Clock) -> list[int]:
        ids = torch.tensor([prompt], device=model.device)
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **_greedy(count))
        return list(tokens[0, len(prompt) :].tolist())

    return run


def _greedy(count: int) -> dict[str, Any]:
    return {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}


def _turn(prepare: Callable[..., Continue], source: ModelFiles, given: options.Generate) -> tuple[float, float, Any]:
    """Seconds to the first token, mean seconds for each further one, and the tokens."""
    transformers.logging.disable_progress_bar()
    # English text from Python's own help, since the routing depends on what is read.
    text = source.tokenizer(topics["execmodel"], add_special_tokens=False, verbose=False).input_ids
    run, prompt, clock = prepare(source, given), list(islice(cycle(text), given.prompt_tokens)), Clock()
    run(prompt[:_WARM_UP_TOKENS], 2, Clock())
    tokens = run(prompt, given.new_tokens + 1, clock)
    start, first, *_, last = clock.times
    return first - start, (last - first) / given.new_tokens, tokens


def _bandwidth(device: str) -> float:
    """Bytes a second that all ranks read together."""
    data = torch.ones(_READ_BYTES // 4, device=device)
    return data.nbytes * dist.get_world_size() / time_in_turn({"sum": data.sum})["sum"]


def run(given: options.Generate) -> Results:
    """One record for each contender. They take turns, each in new processes and with all the cores."""
    devices, source = choose_devices(given.device, given.ranks), find_source(given.model)
    given = replace(given, device=devices.type)
    if source.adapter:
        raise ValueError(f"--model {source.adapter} is an adapter. Time its model, {source.weights}.")
    if given.gguf and not (find_spec("llama_cpp") and Path(given.gguf).is_file()):
        raise ValueError(f"--gguf {given.gguf} must be a file, and needs a package: pip install llama-cpp-python")
    peer, both = "llama.cpp" if given.gguf else "transformers", (devices.ranks, 1)
    sizes, peers_way = ((1,), _llama_cpp) if given.gguf else (both, _transformers)
    ways = {
        "spola": (_spola, devices.backend, both),
        peer: (peers_way, devices.backend.replace("spola", "gloo"), sizes),
    }
    contenders = {
        (name, size): Contender(partial(_turn, way, source, given), size, backend)
        for name, (way, backend, own_sizes) in ways.items()
        for size in own_sizes
    }
    contenders[_LIMIT, devices.ranks] = Contender(partial(_bandwidth, devices.type), devices.ranks, devices.backend)
    bandwidths = (turns := take_turns(contenders, given.rounds)).pop((_LIMIT, devices.ranks))
    prefill = {key: given.prompt_tokens / statistics.median(t[0] for t in runs) for key, runs in turns.items()}
    decode = {key: 1 / statistics.median(t[1] for t in runs) for key, runs in turns.items()}
    best = [max(speeds[peer, size] for size in sizes) for speeds in (prefill, decode)]
    ours, step_bytes = turns["spola", devices.ranks][0][2], _step_bytes(source, given)
    decode[_LIMIT, devices.ranks] = statistics.median(bandwidths) / step_bytes
    records = [
        {
            "contender": key[0],
            "ranks": key[1],
            "prefill_tokens_per_s": prefill.get(key),
            "prefill_speedup": prefill[key] / best[0] if key in turns else None,
            "decode_tokens_per_s": speed,
            "decode_speedup": speed / best[1],
            "weights_GB_per_s": speed * step_bytes / 1e9,
            "tokens_in_common": sum(takewhile(bool, map(eq, ours, turns[key][0][2]))) if key in turns else None,
        }
        for key, speed in decode.items()
    ]
    title = f"{given.model}, {given.quantize or given.dtype}, on {machine(devices.type)}: "
    title += f"{given.prompt_tokens} tokens in, {given.new_tokens} out."
    yield f"{title} Speed-ups are over the best set-up of {peer}.", records
