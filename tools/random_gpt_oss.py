"""Writes random weights in the shape and format of gpt-oss-20b, 13 GB, to measure speed and memory on.

python tools/random_gpt_oss.py FOLDER TOKENIZER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GptOssConfig

KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def draw(name: str, shape: torch.Size) -> dict[str, torch.Tensor]:
    if len(shape) == 3:
        runs = (shape[0], shape[2], shape[1] // 32)
        codes, scales = (
            torch.randint(256, (*runs, 16), dtype=torch.uint8),
            torch.randint(118, 121, runs, dtype=torch.uint8),
        )
        return {f"{name}_blocks": codes, f"{name}_scales": scales}
    weight = torch.ones(shape, dtype=torch.bfloat16)
    return {name: weight if "norm" in name else weight.normal_(std=1 if "embed" in name else 0.02)}


def main(folder: Path, tokenizer: str) -> None:
    torch.manual_seed(0)
    config = GptOssConfig(num_hidden_layers=24, num_local_experts=32, architectures=["GptOssForCausalLM"])
    with torch.device("meta"):
        outlines = AutoModelForCausalLM.from_config(config).state_dict()
    config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": KEPT}
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    names, each = list(outlines), -(-len(outlines) // 4)
    homes: dict[str, str] = {}
    for number in range(4):
        own = names[number * each : (number + 1) * each]
        tensors = {key: tensor for name in own for key, tensor in draw(name, outlines[name].shape).items()}
        save_file(tensors, folder / (file := f"model-{number + 1:05d}-of-00004.safetensors"), {"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
        del tensors
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
