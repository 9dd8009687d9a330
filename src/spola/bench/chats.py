"""Times turning a file of chats into packed samples, beside TRL's SFTTrainer and the tokenizer alone."""

import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import transformers

from spola.bench import options
from spola.bench.runner import Contender, Record, Results, extra_mib, take_turns
from spola.data import Examples, load_samples, standard_library
from spola.models.pretrained.files import read_tokenizer

try:
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer
except ModuleNotFoundError:
    sys.exit("This benchmark needs TRL: pip install trl")

_SEQ_LEN = 4096

_Prepare = Callable[[], int]
"""Gives the number of tokens."""


class _Turn(NamedTuple):
    seconds: float
    tokens: int
    extra_mib: float


def _write(path: Path, count: int) -> Path:
    """One to three rounds of about 300 and 900 characters of Python's own source. No two messages are the same."""
    text, chance = "".join(Path(name).read_text(errors="replace") for name in standard_library()), random.Random(0)

    def message(role: str, mean: int) -> dict[str, str]:
        start = chance.randrange(len(text) - 2 * mean)
        return {"role": role, "content": text[start : start + chance.randint(mean // 4, mean * 7 // 4)].strip() or "?"}

    with path.open("w") as file:
        for _ in range(count):
            chat = [m for _ in range(chance.randint(1, 3)) for m in (message("user", 300), message("assistant", 900))]
            file.write(json.dumps({"messages": chat}) + "\n")
    return path


def _spola(tokenizer: Any, path: Path, cache: str) -> _Prepare:
    def prepare() -> int:
        samples = load_samples(path, tokenizer, _SEQ_LEN, cache=cache)
        assert isinstance(samples, Examples)
        return samples.num_tokens

    return prepare


def _trl(processes: int | None, tokenizer: Any, path: Path, cache: str) -> _Prepare:
    """It labels every token and packs nothing, which is its least work."""
    datasets.disable_progress_bars()
    warnings.filterwarnings("ignore", "OMP_NUM_THREADS")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **sizes))
    options = SFTConfig(cache, max_length=_SEQ_LEN, dataset_num_proc=processes, use_cpu=True, bf16=False, report_to=[])

    def prepare() -> int:
        rows = datasets.Dataset.from_json(str(path), cache_dir=cache)
        trainer: Any = SFTTrainer(model, options, train_dataset=rows, processing_class=tokenizer)
        return sum(len(chunk.flatten()) for chunk in trainer.train_dataset.data["input_ids"].chunks)

    return prepare


def _tokenizer_alone(tokenizer: Any, path: Path, cache: str) -> _Prepare:
    """Given the rendered texts, on all cores, and with nothing to write."""
    with path.open() as file:
        texts = [tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False) for line in file]
    encode = partial(tokenizer.backend_tokenizer.encode_batch_fast, add_special_tokens=False)
    return lambda: sum(len(ids) for start in range(0, len(texts), 256) for ids in encode(texts[start : start + 256]))


def _turn(contender: Callable[[Any, Path, str], _Prepare], model: str, path: Path) -> _Turn:
    transformers.logging.set_verbosity_error()
    cache, tokens = tempfile.mkdtemp(dir=path.parent), []
    prepare = contender(read_tokenizer(model), path, cache)
    start = time.perf_counter()
    extra = extra_mib(lambda: tokens.append(prepare()), 0)
    seconds = time.perf_counter() - start
    shutil.rmtree(cache)
    return _Turn(seconds, tokens[0], extra)


def measure(given: options.Chats, folder: Path) -> list[Record]:
    """A record for each contender. Each turn is a new process with an empty cache."""
    tokenizer, cores = read_tokenizer(given.model), len(os.sched_getaffinity(0))
    if tokenizer is None or not tokenizer.chat_template:
        raise ValueError(f"{given.model} has no tokenizer with a chat template. Give another --model.")
    small, large = _write(folder / "small.jsonl", given.chats), _write(folder / "large.jsonl", 10 * given.chats)
    ways: dict[str, Any] = {
        "the tokenizer alone": _tokenizer_alone,
        "SFTTrainer": partial(_trl, None),
        f"SFTTrainer, {cores} processes": partial(_trl, cores),
        "spola": _spola,
    }
    contenders = {name: Contender(partial(_turn, way, given.model, small)) for name, way in ways.items()}
    turns = take_turns(contenders, given.rounds)
    turns |= take_turns({"spola, ten times the chats": Contender(partial(_turn, _spola, given.model, large))}, 1)
    rates = {name: own[0].tokens / statistics.median(turn.seconds for turn in own) for name, own in turns.items()}
    best_peer = max(rate for name, rate in rates.items() if name.startswith("SFTTrainer"))
    return [
        {
            "contender": name,
            "tokens": own[0].tokens,
            "tokens_per_s": rates[name],
            "speedup": rates[name] / best_peer,
            "extra_MiB": max(turn.extra_mib for turn in own) if name.startswith("spola") else None,
        }
        for name, own in turns.items()
    ]


def run(given: options.Chats) -> Results:
    with tempfile.TemporaryDirectory(prefix="spola-bench-") as folder:
        yield f"{given.chats:,} chats for {given.model}", measure(given, Path(folder))
