"""Times a LoRA step on packed examples, beside transformers with PEFT in one process on the same cores."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import transformers
from peft import LoraConfig, get_peft_model

from spola.bench import options
from spola.bench.runner import Contender, Results, take_turns, time_steps
from spola.data.batch import IGNORED, Batch
from spola.models.expert_layer import expert_layer
from spola.models.pretrained.files import read_config
from spola.train.settings import Settings
from spola.train.step.trainer import make_trainer

_LR = 2e-4
_PEER = "transformers with PEFT"
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}  # Of the first loss, which no adapter has changed yet.

Step = Callable[[], tuple[float, int]]
"""Gives the loss, and how many parameters it trains."""


def _batch(given: options.Finetune) -> Batch:
    """Two examples a sample, of which the second halves are answers. Random ids load the experts about evenly."""
    vocabulary = read_config(given.model, "--model").get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (given.global_batch, given.seq_len), generator=torch.Generator().manual_seed(0))
    positions = (torch.arange(given.seq_len) % -(-given.seq_len // 2)).expand_as(tokens)
    return Batch(tokens, tokens.masked_fill(positions < given.seq_len // 4, IGNORED), positions)


def _spola(given: options.Finetune, dtype: Literal["float32", "bfloat16"]) -> Step:
    settings = Settings(model=given.model, lora=given.lora, dtype=dtype, balance="none")
    mesh = (trainer := make_trainer(settings, read_config(given.model, "--model"))).mesh
    share = Batch(*(whole.tensor_split(mesh.data_size)[mesh.data_rank] for whole in vars(_batch(given)).values()))
    trained = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    return lambda: (trainer.step(share, _LR).loss, trained)


def _peft(given: options.Finetune, dtype: Literal["float32", "bfloat16"]) -> Step:
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=getattr(torch, dtype))
    linears, experts = [], []
    for name, module in base.named_modules():
        if layer := expert_layer(module):
            experts += [f"{name}.{leaf}" for leaf in layer.projections]
        elif type(module).__name__.endswith("Attention"):
            linears += [f"{name}.{leaf}" for leaf, child in module.named_children() if type(child) is torch.nn.Linear]
    config = LoraConfig(r=given.lora, lora_alpha=2 * given.lora, target_modules=linears, target_parameters=experts)
    model, batch = get_peft_model(base, config).train(), _batch(given)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=_LR, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step() -> tuple[float, int]:
        optimizer.zero_grad()
        loss = model(input_ids=batch.tokens, position_ids=batch.positions, labels=batch.labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss.item(), sum(parameter.numel() for parameter in trained)

    return step


def run(given: options.Finetune) -> Results:
    """Each contender has as many threads in all as there are ranks. Its first step makes the optimizer's state."""
    if given.seq_len < 4:
        raise ValueError(f"--seq-len is {given.seq_len}, but it must be at least 4.")
    transformers.logging.disable_progress_bar()
    read_config(given.model, "--model")
    ways: list[tuple[str, Any, str, int]] = [
        *((_PEER, _peft, dtype, 1) for dtype in ("float32", "bfloat16")[: 1 + given.peer_bfloat16]),
        *(("spola", _spola, dtype, given.ranks) for dtype in ("float32", "bfloat16")),
    ]
    contenders = {
        (name, dtype, size): Contender(
            partial(time_steps, partial(way, given, dtype), 1, given.steps), size, "spola", given.ranks // size
        )
        for name, way, dtype, size in ways
    }
    turns = {key: turn for key, (turn,) in take_turns(contenders, 1).items()}
    seconds = {key: statistics.median(turn.seconds) for key, turn in turns.items()}
    peers_loss, peers_trained = turns[_PEER, "float32", 1].results[0]
    records = []
    for key, turn in turns.items():
        (name, dtype, size), (loss, trained) = key, turn.results[0]
        if trained != peers_trained or not abs(loss / peers_loss - 1) <= _TOLERANCE[dtype]:
            raise RuntimeError(
                f"{name} in {dtype} trains {trained:,} parameters from a loss of {loss}, but PEFT in float32 trains "
                f"{peers_trained:,} from {peers_loss}."
            )
        speedup = min(theirs for other, theirs in seconds.items() if other[0] == _PEER) / seconds[key]
        rates = {"step_s": seconds[key], "tokens_per_s": given.global_batch * given.seq_len / seconds[key]}
        others = {"speedup": speedup, "peak_GiB": turn.peak_bytes / 2**30, "first_loss": loss}
        records.append({"contender": name, "dtype": dtype, "ranks": size, **rates, **others})
    yield f"{given.model}, LoRA of rank {given.lora}; {given.global_batch} x {given.seq_len} tokens a step", records
