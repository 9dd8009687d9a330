"""Tiny models in the Hub's quantised formats."""

import json
import re

import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.parallel.models import tiny_config

_SIZES = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
_LATENT = {
    "moe_intermediate_size": 64,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32, "actorder": None}
CONFIGS = {
    "mxfp4": {  # gpt-oss
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
    "int4": {  # Kimi K2
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4, "input_activations": None}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    },
}


def _mxfp4(key, weight, _exact):
    if re.search(r"experts\.\w+_proj$", key):
        shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(120, 124, shape)
        return {f"{key}_blocks": blocks.to(torch.uint8), f"{key}_scales": scales.to(torch.uint8)}
    return None


def _scales(rows, columns, size, exact):
    """If `exact`, their products with codes are in bfloat16, so that no type rounds them."""
    return (torch.randint(4, 8, (rows, columns)) if exact else 4 + 4 * torch.rand(rows, columns)) * size


def _fp8(key, weight, exact):
    if re.search(r"_proj(_with_mqa)?\.weight$", key):
        scales = _scales(len(weight) // 32, weight.shape[1] // 32, 2.0**-12, exact)
        return {key: (weight * 600).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
    return None


def _int4(key, weight, exact):
    if re.search(r"\.experts\.\d", key):
        codes = pack_to_int32(torch.randint(-8, 8, weight.shape, dtype=torch.int8), 4)
        scales = _scales(len(weight), weight.shape[1] // 32, 2.0**-8, exact).bfloat16()
        return {f"{key}_packed": codes, f"{key}_scale": scales, f"{key}_shape": torch.tensor(weight.shape)}
    return None


def save_quantised(folder, name, *, exact=True):
    torch.manual_seed(0)
    config = tiny_config("gpt_oss", **_SIZES) if name == "mxfp4" else tiny_config("deepseek_v3", **_SIZES, **_LATENT)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    pack, tensors = {"mxfp4": _mxfp4, "fp8": _fp8, "int4": _int4}[name], {}
    for key, weight in load_file(folder / "model.safetensors").items():
        tensors |= pack(key, weight, exact) or {key: weight.clone()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": CONFIGS[name]}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def dequantised(folder, name):
    """In bfloat16, by transformers, which for int4 calls compressed-tensors."""
    from transformers import CompressedTensorsConfig, FineGrainedFP8Config, Mxfp4Config

    kind = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config, "int4": CompressedTensorsConfig}[name]
    loaded = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=kind(dequantize=True)
    )
    vars(loaded.config).pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(loaded.config, dtype=torch.bfloat16)
    weights = loaded.state_dict()
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model
