"""Stores what a release promises. With that release installed: python -m tests.promises.record FOLDER

Each run is stored as it stood after STOP steps, beside the metrics and the model with which the release finished it.
"""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from spola import fleet
from spola.cli import main
from tests.promises import interface

STOP = 2
COMMON = "train --model base --data text.txt --seq-len 8 --global-batch 5 --steps 5 --lr 0.01 --device cpu"
RUNS = {
    "full": f"{COMMON} --from-scratch --seed 3 --weight-decay 0.1 --balance global --out full",
    "lora": f"{COMMON} --lora 2 --lora-alpha 3 --out lora",
}
IDS = torch.tensor([7, 2**62, -3, 7, 0])


def step_table(folder=None):
    """The rows of a table before and after a step of Adagrad, whose size depends on the steps before."""
    fleet.init()
    fleet.init_server(folder)
    table = fleet.SparseEmbedding("items", 4, optimizer="adagrad", lr=0.5, seed=1)
    model = fleet.distributed_model(torch.nn.Sequential(table, torch.nn.LayerNorm(4)))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), lr=0))
    before = table(IDS)
    optimizer.minimize((before - torch.arange(20.0).view(5, 4)).square().sum() + 0 * model(IDS).sum())
    with torch.no_grad():
        return {"before": before.detach(), "after": table(IDS), "unseen": table(IDS + 1)}


def strategy():
    made = fleet.DistributedStrategy()
    made.hybrid_configs = {"ep_degree": 2, "sharding_degree": 2}
    made.recompute, made.recompute_configs = True, {"checkpoints": ["mlp"]}
    made.amp, made.amp_configs = True, {"init_loss_scaling": 128.0}
    return made


def write_inputs():
    sizes = {"hidden_size": 4, "head_dim": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 128}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=1, initializer_range=0.3, **sizes, **experts)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    Path("text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=123)))


def record():
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface.names().items()]
    Path("names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface.commands().items()]
    Path("commands.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_inputs()
    for name, command in RUNS.items():
        main(command.split())
        Path(name).rename(finished := Path(f"{name}-finished"))
        shutil.rmtree(finished / "checkpoints")
        main([*command.split(), "--stop-after", str(STOP)])
        for path in [Path(name, "lock"), *finished.rglob("*")]:
            if path.is_file() and path.suffix != ".safetensors" and path.name != "metrics.jsonl":
                path.unlink()
    step_table()
    fleet.save_tables("tables")
    save_file(step_table("tables"), "tables-finished.safetensors")
    strategy().save_to_prototxt("strategy.prototxt")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    record()
