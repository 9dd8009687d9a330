"""Times a LoRA step on packed examples, beside transformers with PEFT in one process on the same cores."""

import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model

from spola.data.batch import IGNORED, Batch
from spola.launch import launch
from spola.models.expert_layer import expert_layer
from spola.models.pretrained.files import read_config
from spola.train.settings import Settings
from spola.train.step.trainer import make_trainer

_LR = 2e-4
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}  # Of the first loss, which no adapter has changed yet.

Step = Callable[[], tuple[float, int]]
"""Gives the loss, and how many parameters it trains."""


@dataclass(frozen=True)
class Workload:
    model: str
    lora: int
    global_batch: int
    seq_len: int

    def batch(self) -> Batch:
        """Two examples a sample, of which the second halves are answers. Random ids load the experts about evenly."""
        vocabulary = read_config(self.model, "--model").get_text_config().vocab_size
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocabulary, (self.global_batch, self.seq_len), generator=generator)
        positions = (torch.arange(self.seq_len) % -(-self.seq_len // 2)).expand_as(tokens)
        return Batch(tokens, tokens.masked_fill(positions < self.seq_len // 4, IGNORED), positions)


class _Turn(NamedTuple):
    seconds: list[float]
    first_loss: float
    trained: int
    peak_bytes: int


def _spola(workload: Workload, dtype: Literal["float32", "bfloat16"]) -> Step:
    settings = Settings(model=workload.model, lora=workload.lora, dtype=dtype, balance="none")
    mesh = (trainer := make_trainer(settings, read_config(workload.model, "--model"))).mesh
    share = Batch(*(whole.tensor_split(mesh.data_size)[mesh.data_rank] for whole in vars(workload.batch()).values()))
    trained = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
    return lambda: (trainer.step(share, _LR).loss, trained)


def _peft(workload: Workload, dtype: Literal["float32", "bfloat16"]) -> Step:
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=getattr(torch, dtype))
    linears, experts = [], []
    for name, module in base.named_modules():
        if layer := expert_layer(module):
            experts += [f"{name}.{leaf}" for leaf in layer.projections]
        elif type(module).__name__.endswith("Attention"):
            linears += [f"{name}.{leaf}" for leaf, child in module.named_children() if type(child) is torch.nn.Linear]
    config = LoraConfig(
        r=workload.lora, lora_alpha=2 * workload.lora, target_modules=linears, target_parameters=experts
    )
    model, batch = get_peft_model(base, config).train(), workload.batch()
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


def _turn(prepare: Callable[[], Step], steps: int) -> _Turn:
    step, seconds = prepare(), []
    first_loss, trained = step()  # Untimed: it also makes the optimizer's state.
    for _ in range(steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    dist.all_reduce(peak)
    return _Turn(seconds, first_loss, trained, int(peak))


def measure(workload: Workload, *, ranks: int, steps: int, slow_peer: bool) -> list[dict[str, object]]:
    """A record for each contender. Each runs in new processes, with as many threads in all as there are ranks."""
    transformers.logging.disable_progress_bar()
    read_config(workload.model, "--model")
    contenders: list[tuple[str, Any, Any, int]] = [
        ("transformers with PEFT", _peft, "float32", 1),
        *[("transformers with PEFT", _peft, "bfloat16", 1)] * slow_peer,
        ("spola", _spola, "float32", ranks),
        ("spola", _spola, "bfloat16", ranks),
    ]
    turns: list[_Turn] = []
    for name, prepare, dtype, size in contenders:
        turn = launch(
            _turn, partial(prepare, workload, dtype), steps, ranks=size, backend="spola", threads=ranks // size
        )
        assert turn is not None
        turns.append(turn)
        if turn.trained != turns[0].trained or not abs(turn.first_loss / turns[0].first_loss - 1) <= _TOLERANCE[dtype]:
            raise RuntimeError(
                f"{name} in {dtype} trains {turn.trained:,} parameters from a loss of {turn.first_loss}, but PEFT in "
                f"float32 trains {turns[0].trained:,} from {turns[0].first_loss}."
            )
    seconds = [statistics.median(turn.seconds) for turn in turns]
    return [
        {
            "contender": name,
            "dtype": dtype,
            "ranks": size,
            "step_s": own,
            "tokens_per_s": workload.global_batch * workload.seq_len / own,
            "speedup": min(seconds[:-2]) / own,
            "peak_GiB": turn.peak_bytes / 2**30,
            "first_loss": turn.first_loss,
        }
        for (name, _, dtype, size), turn, own in zip(contenders, turns, seconds, strict=True)
    ]
