"""Times a LoRA step on packed examples, beside transformers with PEFT in one process on the same cores."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from spola.bench import options
from spola.bench.runner import Results
from spola.bench.training import (
    SPOLA,
    TYPES,
    SetUp,
    english_tokens,
    machine,
    peer_types,
    race,
    records_of,
    share_of,
)
from spola.data.batch import IGNORED, Batch
from spola.models.expert_layer import expert_layer
from spola.models.pretrained.files import read_config
from spola.models.pretrained.language_model import meta_model
from spola.train.model.build import weights_to_adapt
from spola.train.settings import Settings
from spola.train.step.trainer import make_trainer

_LR = 2e-4
_PEER = "transformers with PEFT"
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}  # Of the first loss, which no adapter has changed yet.

Step = Callable[[], tuple[float, int]]
"""Gives the loss, and how many parameters it trains."""


def _batch(given: options.Finetune) -> Batch:
    """Two examples a sample, of which the second halves are answers."""
    vocabulary = read_config(given.model, "--model").get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (given.global_batch, given.seq_len), generator=torch.Generator().manual_seed(0))
    if given.real_text:
        tokens = english_tokens(given.model, given.global_batch, given.seq_len)
    positions = (torch.arange(given.seq_len) % -(-given.seq_len // 2)).expand_as(tokens)
    return Batch(tokens, tokens.masked_fill(positions < given.seq_len // 4, IGNORED), positions)


def operations(given: options.Finetune, batch: Batch) -> float:
    """In the matrix products of a step. A frozen weight is in two of them, and the head sees only labelled tokens."""
    model: Any = meta_model(read_config(given.model, "--model"))
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    adapted, token = set(weights_to_adapt(model, ())), 0.0
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        layer = expert_layer(owner)
        if weight.ndim == (3 if layer else 2) and owner is not head and not isinstance(owner, torch.nn.Embedding):
            sides = weight.shape[-2:]
            each = 4 * sides.numel() + 6 * given.lora * sum(sides) * (name in adapted)
            token += each * (config.num_experts_per_tok if layer else 1)
    width = config.num_attention_heads * (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    attention = 12 * config.num_hidden_layers * width * int((batch.positions + 1).sum())
    return float(
        token * batch.tokens.numel() + attention + 4 * head.weight.numel() * int((batch.labels != IGNORED).sum())
    )


def _spola(given: options.Finetune, batch: Batch, set_up: SetUp) -> Step:
    settings = Settings(model=given.model, lora=given.lora, dtype=set_up.dtype, balance="none")
    trainer = make_trainer(settings, read_config(given.model, "--model"))
    share = share_of(batch, trainer.mesh)
    trained = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    return lambda: (trainer.step(share, _LR).loss, trained)


def peft_config(model: Any, rank: int) -> LoraConfig:
    """For the weights that `spola train` would adapt."""
    names = weights_to_adapt(model, ())
    linears = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    experts = [name for name in names if not name.endswith(".weight")]
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=linears, target_parameters=experts)


def _peft(given: options.Finetune, batch: Batch, set_up: SetUp) -> Step:
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(
        given.model, dtype=getattr(torch, set_up.dtype), experts_implementation=set_up.experts
    )
    model = get_peft_model(base, peft_config(base, given.lora)).train()
    forward = torch.compile(model) if set_up.is_compiled else model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=_LR, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step() -> tuple[float, int]:
        optimizer.zero_grad()
        loss = forward(input_ids=batch.tokens, position_ids=batch.positions, labels=batch.labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss.item(), sum(parameter.numel() for parameter in trained)

    return step


def _prepare(given: options.Finetune, batch: Batch, set_up: SetUp) -> Step:
    return (_spola if set_up.name == SPOLA else _peft)(given, batch, set_up)


def run(given: options.Finetune) -> Results:
    if given.seq_len < 4:
        raise ValueError(f"--seq-len is {given.seq_len}, but it must be at least 4.")
    transformers.logging.disable_progress_bar()
    batch, peers = (
        _batch(given),
        [SetUp(_PEER, dtype, 1, "grouped_mm") for dtype in peer_types("cpu", given.peer_bfloat16)],
    )
    set_ups = [*(SetUp(SPOLA, dtype, given.ranks) for dtype in TYPES), *peers]
    turns, rates = race(
        partial(_prepare, given, batch),
        set_ups,
        "spola",
        "cpu",
        rounds=given.rounds,
        steps=given.steps,
        compiles=given.compile,
    )
    peers_loss, peers_trained = turns[peers[0]][0].results[0]
    for set_up, (turn, *_) in turns.items():
        loss, trained = turn.results[0]
        if trained != peers_trained or not abs(loss / peers_loss - 1) <= _TOLERANCE[set_up.dtype]:
            raise RuntimeError(
                f"{set_up.name} in {set_up.dtype} trains {trained:,} parameters from a loss of {loss}, but PEFT in "
                f"float32 trains {peers_trained:,} from {peers_loss}."
            )
    records = records_of(turns, rates, batch.tokens.numel(), operations(given, batch))
    for record, (turn, *_) in zip(records, turns.values(), strict=False):
        record["first_loss"] = turn.results[0][0]
    title = f"{given.model}, LoRA of rank {given.lora}; {given.global_batch} x {given.seq_len} tokens a step"
    yield f"{title}; {machine('cpu')}", records
