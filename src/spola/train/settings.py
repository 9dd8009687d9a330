"""What a run is told. The docstrings are the command's help."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import ClassVar, Literal

from spola import limits
from spola.arguments import flag, template_arguments

DEMO_STEPS = 550
PATHS = ("model", "adapter", "tokenizer", "chat_template", "data", "eval_data", "out", "strategy")
"""Settings that may be spelt otherwise on each host."""


@dataclass(frozen=True)
class Settings:
    model: str | None = None
    """A transformers model, as a Hub id or a folder; the --out of a finished run; or a LoRA adapter, which then goes on
    training. Without one, a small new MoE that reads bytes."""
    from_scratch: bool = False
    """Take only the model's config, and draw the weights from --seed (pre-training)."""
    tokenizer: str | None = None
    """A Hub id or a folder, in place of the model's own tokenizer."""
    data: tuple[str, ...] = ()
    """Text, chats, prompts with completions, or token ids, as text files, JSON Lines, CSV, Parquet, .npy or .bin:
    files, folders, globs, URLs or Hub data sets. Without any, the source of Python's standard library."""
    column: str | None = None
    """The column or field to train on; by default `messages`, `prompt` with `completion`, `text` or `input_ids`."""
    chat_template: str | None = None
    """A Jinja file, in place of the tokenizer's chat template."""
    template_args: str | None = None
    """Variables for the chat template, as a JSON object such as '{"enable_thinking": false}'. A record's own
    `chat_template_kwargs` win."""
    skip_bad_records: bool = False
    """Leave out records that cannot be read or rendered, and count and list them, in place of refusing the data."""
    pack: bool = True
    """Put as many whole chats or completions in a sample as fit (sequence packing). They do not see each other."""
    token_type: Literal["uint16", "uint32"] | None = None
    """The type of the token ids in .bin files."""
    weights: tuple[float, ...] = ()
    """Mix the entries of --data in these proportions of samples (data blending), in place of joining them."""
    new_data: bool = False
    """Let the run in --out go on with other --data, --weights, --seq-len or packing, keeping its optimizer."""
    skip_positions: tuple[str, ...] = ()
    """Pass over the stream from one consumed_samples to another, as in 640:960, such as around a loss spike."""
    skip_samples: tuple[str, ...] = ()
    """Leave these sample ids out of every epoch, as in 17 or 100:200 (which ends before 200)."""
    out: str | None = None
    """A folder or storage URL for metrics, checkpoints and the model; by default one under runs/. The same command on
    the same --out goes on from the last checkpoint."""
    seed: int = 0
    """Decides the order of the samples, dropout, and a new model's weights."""

    steps: int | None = None
    """The length of the whole run and of its schedule."""
    epochs: int | None = None
    """The length in passes over the data, in place of --steps. With neither, one pass over --data."""
    stop_after: int | None = None
    """Save and leave once this step is done."""
    save_every: int = 200
    """Steps between checkpoints. With 0, only the last step is saved."""
    keep: int = 3
    """How many of the latest checkpoints to keep."""
    milestones: tuple[int, ...] = ()
    """Steps whose checkpoints are saved and never deleted."""
    keep_best: bool = False
    """Keep the checkpoint with the lowest held-out loss, and export that step in place of the last."""
    resume_from: int | None = None
    """Go back to this step's checkpoint, instead of the latest."""
    max_restarts: int = 0
    """If a local rank dies or hangs, start them all again from the last checkpoint, at most this often. Under
    torchrun, give the flag to torchrun."""

    global_batch: int = 16
    """Samples in a step, over all ranks."""
    micro_batch: int | None = None
    """The most samples that a rank runs at once (gradient accumulation); by default its whole share, which
    --pipeline cuts into four micro-batches for each stage."""
    seq_len: int = 128
    """Tokens in a sample."""

    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    """AdamW; SGD without momentum; or Muon for the blocks' matrices, each expert's apart, with AdamW for the rest."""
    betas: tuple[float, float] = (0.9, 0.95)
    """AdamW's."""
    lr: float | None = None
    """The peak learning rate; by default 2e-5, 2e-4 with --lora, 3e-4 with --from-scratch, and 3e-3 for the built-in
    model."""
    warmup_steps: int | None = None
    """Steps over which the learning rate rises to --lr; by default a twentieth of the run."""
    decay: Literal["cosine", "linear", "none", "wsd"] = "cosine"
    """How the learning rate falls after the warm-up. wsd (warm-up, stable, decay) holds it, then falls linearly."""
    decay_steps: int | None = None
    """Hold the peak, and fall only over this many last steps; by default a fifth of the run with wsd, and otherwise all
    that follow the warm-up."""
    min_lr: float | None = None
    """The learning rate at which the decay ends; by default a tenth of --lr."""
    weight_decay: float = 0.0
    """Weight decay, for matrices only."""
    clip: float = 1.0
    """The largest gradient norm (gradient clipping), or 0 for no limit."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type to compute in (mixed precision). Trained weights keep float32 masters."""
    train_only: tuple[str, ...] = ()
    """Train only the parameters whose names contain one of these patterns, such as 'layers.*.experts', and freeze the
    rest."""
    lora: int | None = None
    """Freeze the model and train LoRA adapters of this rank (PEFT)."""
    lora_alpha: float | None = None
    """An adapter counts alpha / rank times; by default twice."""
    lora_targets: tuple[str, ...] = ()
    """Which weights get adapters: attention, experts, or patterns as for --train-only. By default the first two."""
    adapter: str | None = None
    """A LoRA adapter to go on training over --model, if that is not where the adapter says."""
    merge: bool = True
    """Also write the model with the adapter merged in. --no-merge writes the adapter alone."""
    quantize: Literal["int8", "int4"] | None = None
    """With --lora, hold the frozen experts, linear layers and head in this type (QLoRA). Attention and the head get
    at least int8. Weights that are saved quantised stay so without it."""

    balance: Literal["sequence", "global", "none"] = "sequence"
    """The load-balancing (auxiliary) loss: for each sequence alone, by the previous global batch's load, or none."""
    balance_coef: float | None = None
    """The weight of the balance loss; by default the model's router_aux_loss_coef."""
    z_loss: float = 0.0
    """The weight of the router z-loss, such as 0.001."""
    bias_rate: float = 0.0
    """How far each step moves a router's bias, for models that balance by one (auxiliary-loss-free), such as 0.001."""

    eval_data: tuple[str, ...] = ()
    """Held-out (validation) data, of any kind that --data takes."""
    eval_share: float | None = None
    """Hold out this share of --data, such as 0.05, in place of --eval-data. A record's content decides its side."""
    eval_every: int = 200
    """Steps between evaluations. There is also one before the first step and one after the last."""
    eval_samples: int | None = None
    """Evaluate on only this many samples, evenly spaced."""
    stats_every: int = 50
    """Steps that a line of exchange.jsonl covers: each expert's load, and who waited for whom. With 0, none."""
    tensorboard: bool = False
    """Also log to TensorBoard, in tensorboard/ under --out."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""

    ranks: int | None = None
    """Local processes to start; by default one for each GPU, or on CPUs one for each NUMA node and at least two.
    Under torchrun it is ignored."""
    expert_parallel: int | None = None
    """Ranks over which the experts are spread; by default all."""
    sharding: int | None = None
    """Ranks over which weights, gradients and optimizer state are sharded (FSDP, ZeRO); by default 1."""
    sharding_stage: int | None = None
    """3, the default, gathers one block at a time. 2 keeps the weights whole until backward, and 1 the gradients
    too."""
    tensor_parallel: int | None = None
    """Ranks that share each sample, and cut attention and the dense layers among them; by default 1."""
    pipeline: int | None = None
    """Stages into which the blocks are cut, each on its own ranks (pipeline parallelism); by default 1. The other
    sizes then count within a stage. Only activations pass between stages, so this suits a slow network."""
    recompute: bool = False
    """Keep only each block's input, and run it again in backward (gradient checkpointing)."""
    strategy: str | None = None
    """A Fleet strategy (.prototxt) that gives the layout and precision. Flags win over it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train; auto takes GPUs if there are any."""
    timeout: float = 1800
    """Seconds that a rank waits for its peers before the run fails."""
    sample: str | None = None
    """A prompt for the finished model to continue; by default 'def ' for the built-in model and data."""

    TOPICS: ClassVar = {
        "Model": ("model", "from_scratch", "tokenizer", "train_only", "dtype"),
        "Data": (
            *("data", "column", "seq_len", "chat_template", "template_args", "pack", "skip_bad_records", "token_type"),
            *("weights", "seed"),
        ),
        "LoRA": ("lora", "lora_alpha", "lora_targets", "quantize", "merge", "adapter"),
        "Length and batch": ("steps", "epochs", "global_batch", "micro_batch"),
        "Optimizer": (
            *("optimizer", "lr", "warmup_steps", "decay", "decay_steps", "min_lr", "betas", "weight_decay", "clip"),
        ),
        "Balancing the experts": ("balance", "balance_coef", "z_loss", "bias_rate"),
        "Evaluation and logs": (
            *("eval_data", "eval_share", "eval_every", "eval_samples", "keep_best", "stats_every", "tensorboard"),
            *("wandb", "sample"),
        ),
        "Saving and resuming": (
            *("out", "save_every", "keep", "milestones", "stop_after", "resume_from", "new_data", "skip_positions"),
            *("skip_samples", "max_restarts"),
        ),
        "Layout": (
            *("ranks", "device", "expert_parallel", "sharding", "sharding_stage", "tensor_parallel", "recompute"),
            *("pipeline", "strategy", "timeout"),
        ),
    }

    def check(self) -> None:
        """Raises ValueError for a value that no run can use."""
        for name, least in _LEAST.items():
            value = getattr(self, name)
            for number in value if isinstance(value, tuple) else [] if value is None else [value]:
                if not least <= number < math.inf:
                    raise ValueError(f"{flag(name)} is {number}, but it must be a number of at least {least}.")
                if number > (most := _MOST.get(name, math.inf)):
                    raise ValueError(f"{flag(name)} is {number}, but the limit is {most:,}.")
        if (tokens := self.global_batch * self.seq_len) > limits.STEP_TOKENS:
            raise ValueError(
                f"--global-batch {self.global_batch} x --seq-len {self.seq_len} is {tokens:,} tokens a step, but the "
                f"limit is {limits.STEP_TOKENS:,}. Lower one of them."
            )
        for name in ("model", "adapter", "tokenizer", "out", "sample", "column", "chat_template", "wandb", "strategy"):
            if getattr(self, name) == "":
                raise ValueError(f"{flag(name)} is empty. Give it a value, or leave it out.")
        if self.sharding_stage not in (None, 1, 2, 3):
            raise ValueError(f"--sharding-stage is {self.sharding_stage}, but it must be 1, 2 or 3.")
        if self.steps is not None and self.epochs is not None:
            raise ValueError(f"--steps {self.steps} and --epochs {self.epochs} both give the run's length. Keep one.")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"--betas is {list(self.betas)}, but it must be two numbers from 0 to below 1.")
        if self.betas != Settings.betas and self.optimizer == "sgd":
            raise ValueError("--betas are AdamW's, but --optimizer is sgd. Keep one.")
        if self.decay_steps is not None and self.decay == "none":
            raise ValueError(f"--decay-steps is {self.decay_steps}, but --decay is none. Keep one.")
        if self.weights and (len(self.weights) != len(self.data) or not any(self.weights)):
            raise ValueError(
                f"--weights is {list(self.weights)} for {len(self.data)} entries of --data. Give one for each, not all "
                "0, and put a glob in quotes so that it stays one entry."
            )
        if self.eval_share is not None and not 0 < self.eval_share < 1:
            raise ValueError(f"--eval-share is {self.eval_share}, but it must lie between 0 and 1, as 0.05 does.")
        if self.max_restarts and self.resume_from is not None:
            raise ValueError(
                "With --resume-from, each of --max-restarts would go back to that step again. Go back first, with "
                "--stop-after, and then run without --resume-from."
            )
        if self.eval_share and self.eval_data:
            raise ValueError("--eval-share and --eval-data both give the held-out data. Keep one.")
        template_arguments(self.template_args)
        for name in ("skip_positions", "skip_samples"):
            spans(name, getattr(self, name))
        if self.balance == "none" and self.balance_coef:
            raise ValueError(f"--balance-coef is {self.balance_coef}, but --balance none has no loss. Keep one.")
        for name in ("tensorboard", "wandb"):
            if getattr(self, name) and find_spec(name) is None:
                raise ValueError(f"{flag(name)} needs a package that is not installed: pip install {name}")

    def check_together(self) -> None:
        """The same for settings that need each other, once an adapter has given its own."""
        if self.min_lr is not None and self.min_lr > self.peak_lr:
            raise ValueError(f"--min-lr is {self.min_lr}, but it must not exceed the peak, --lr {self.peak_lr}.")
        for name, needed in _NEEDS.items():
            if (value := getattr(self, name)) != getattr(Settings, name) and not any(getattr(self, n) for n in needed):
                given, choices = flag(f"no_{name}" if value is False else name), " or ".join(map(flag, needed))
                raise ValueError(f"{given} has no effect without {choices}. Add that, or leave it out.")
        for name in ("from_scratch", "train_only", "bias_rate"):
            if self.lora and getattr(self, name):
                raise ValueError(f"--lora keeps a saved model as it is, which {flag(name)} does not. Keep one of them.")

    @property
    def alpha(self) -> float:
        return 2.0 * (self.lora or 0) if self.lora_alpha is None else self.lora_alpha

    @property
    def draws_weights(self) -> bool:
        return self.model is None or self.from_scratch

    @property
    def peak_lr(self) -> float:
        if self.lr is not None:
            return self.lr
        return 3e-3 if self.model is None else 3e-4 if self.from_scratch else 2e-4 if self.lora else 2e-5

    def learning_rate(self, step: int, steps: int) -> float:
        """The rate of `step`, counted from 1, in a run of `steps`."""
        warmup = steps // 20 if self.warmup_steps is None else self.warmup_steps
        if step <= warmup:
            return self.peak_lr * step / warmup
        last = self.decay_steps or (-(-steps // 5) if self.decay == "wsd" else steps)
        peak = max(warmup + 1, steps - last)  # The last step at the full rate.
        done = max(0, step - peak) / max(1, steps - peak)
        fallen = {"cosine": (1 - math.cos(math.pi * done)) / 2, "none": 0.0}.get(self.decay, done)
        floor = self.peak_lr / 10 if self.min_lr is None else self.min_lr
        return self.peak_lr - (self.peak_lr - floor) * fallen


_LEAST = {
    **dict.fromkeys(["seed", "save_every", "lr", "warmup_steps", "min_lr", "weight_decay", "clip"], 0),
    "max_restarts": 0,
    **dict.fromkeys(["steps", "epochs", "stop_after", "keep", "milestones", "resume_from"], 1),
    **dict.fromkeys(["global_batch", "micro_batch", "ranks", "expert_parallel", "sharding", "tensor_parallel"], 1),
    **dict.fromkeys(["weights", "lora_alpha", "balance_coef", "z_loss", "bias_rate", "eval_every", "stats_every"], 0),
    **dict.fromkeys(["lora", "eval_samples", "timeout", "decay_steps", "pipeline"], 1),
    "seq_len": 2,
}
_MOST = {
    **dict.fromkeys(["steps", "epochs", "warmup_steps", "decay_steps"], limits.COUNT),
    **dict.fromkeys(["ranks", "expert_parallel", "sharding", "tensor_parallel", "pipeline"], limits.PLANNED_RANKS),
    "global_batch": limits.GLOBAL_BATCH,
    "seq_len": limits.SEQ_LEN,
    "lora": limits.LORA_RANK,
    "timeout": limits.TIMEOUT_SECONDS,
}
_NEEDS = {
    **dict.fromkeys(["adapter", "lora"], ("model",)),
    **dict.fromkeys(["lora_alpha", "lora_targets", "quantize", "merge"], ("lora",)),
    **dict.fromkeys(["eval_every", "eval_samples", "keep_best"], ("eval_data", "eval_share")),
}


def spans(name: str, texts: Sequence[str]) -> list[range]:
    """The ranges in a setting, each typed as FROM:TO or as one number."""
    ranges = []
    for text in texts:
        match = re.fullmatch(r"(\d{1,18})(?::(\d{1,18}))?", text.strip())
        if match is None or not (span := range(int(match[1]), int(match[2] or int(match[1]) + 1))):
            raise ValueError(
                f"{flag(name)} has {text!r}, but takes a number, or FROM:TO, which ends before a larger TO."
            )
        ranges.append(span)
    return ranges
