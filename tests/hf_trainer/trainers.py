"""transformers' and TRL's trainers on a tiny model, with the mixin and without."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file

import spola
from spola.data import byte_tokenizer
from tests.parallel.models import tiny_config

SAMPLES = 24
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def save_model(folder):
    torch.manual_seed(0)
    config = tiny_config("qwen3_moe", eos_token_id=0, pad_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@contextlib.contextmanager
def launched(size=None):
    """As torchrun's ranks see the world, or with size 1 as a process alone does."""
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "CI": "1", "OMP_NUM_THREADS": "1"}
    if (size or dist.get_world_size()) > 1:
        rank = str(dist.get_rank())
        variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(dist.get_world_size())}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}  # The group exists, so nobody calls there.
    with mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def words(number, length):
    return "".join(chr(97 + (number * 7 + place * place) % 26) for place in range(length))


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def rows(kind):
    for n in range(SAMPLES):
        prompt, answer = f"{n:02d}{words(n, n % 3)}:", words(n + 1, 2 + n % 5)
        yield {
            "plain": {
                "input_ids": [n + 1, *words(n, 6).encode()],
                "labels": [-100] * (1 + n % 3) + [*words(n, 6).encode()][n % 3 :],
            },
            "sft": {"prompt": prompt, "completion": answer},
            "dpo": {"prompt": prompt, "chosen": answer, "rejected": words(n + 2, 4)},
            "grpo": {"prompt": prompt},
        }[kind]


class PromptSampled(transformers.LogitsProcessor):
    """Draws each row's token from that row's own text and its place in its group, so that ranks do not matter."""

    def __call__(self, ids, scores):
        for place, (row, own) in enumerate(zip(ids.tolist(), scores, strict=True)):
            seed = hash((tuple(token for token in row if token), place % 2)) % 2**31
            own += 3 * torch.randn(len(own), generator=torch.Generator().manual_seed(seed))
            own[0] += 5  # So that the texts end at different times.
        return torch.full_like(scores, -torch.inf).scatter(1, scores.argmax(1, keepdim=True), 0)


class Stop(transformers.TrainerCallback):
    """Stops a run after a step."""

    def __init__(self, stop):
        self.stop = stop

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.stop:
            control.should_training_stop = control.should_save = True


def make(kind, model, out, *, mixin=True, lora=False, batch=2, merge=1, stop=None, extra=None, **settings):
    base, arguments = {
        "plain": (transformers.Trainer, transformers.TrainingArguments),
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
    }[kind]
    defaults = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": merge, "max_steps": 3}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.5, "logging_steps": 1, "bf16": False}
    defaults |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    options = {"train_dataset": Dataset.from_list(list(rows(kind))), "callbacks": [Stop(stop)], **(extra or {})}
    if kind == "grpo":
        defaults |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
        options["reward_funcs"] = reward
    if lora:
        options["peft_config"] = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=EXPERTS)
    if isinstance(model, os.PathLike):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    options.setdefault("processing_class", byte_tokenizer())
    options["processing_class"].pad_token_id = 0

    class Trainer(*[spola.TrainerMixin] * mixin, base):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            self.drawn = [*getattr(self, "drawn", ()), [sample for one in batches for sample in numbers(kind, one)]]
            return batches, count

    trainer = Trainer(model=model, args=arguments(str(out), **defaults | settings), **options)
    trainer.remove_callback(transformers.PrinterCallback)
    if kind == "grpo":
        generate = trainer.model.generate
        trainer.model.generate = lambda **inputs: generate(**inputs, logits_processor=[PromptSampled()])
    return trainer


def numbers(kind, batch):
    if kind == "grpo":
        return [int(row["prompt"][:2]) for row in batch]
    ids = batch["input_ids"]
    return (ids[:, 0] - 1).tolist() if kind == "plain" else [int(bytes(row[:2].tolist())) for row in ids]


def outcome(trainer, folder, resume=None):
    """Trains and saves. Gives the logged figures, and each step's samples over all ranks."""
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder)
    drawn = [getattr(trainer, "drawn", [])]
    if trainer.args.world_size > 1:
        dist.all_gather_object(drawn := [None] * dist.get_world_size(), getattr(trainer, "drawn", []))
    figures = [
        (line["loss"], line["grad_norm"], line["learning_rate"]) for line in trainer.state.log_history if "loss" in line
    ]
    return figures, [sorted(sample for own in step for sample in own) for step in zip(*drawn, strict=True)]


def run(kind, model, out, resume=None, **options):
    with launched(None if dist.is_initialized() else 1):
        return outcome(make(kind, model, out, **options), out / "final", resume)


def weights(out):
    (file,) = (out / "final").glob("*.safetensors")
    return load_file(file)
