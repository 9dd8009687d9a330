"""Finds every MoE language architecture in the installed transformers, and makes a tiny copy of each."""

import contextlib
import itertools
import re

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto as auto

VOCABULARY = 320
_CLASSES = (
    auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)
_EXPERTS = r"(moe_)?(num|n)_(local_|routed_)?experts"
_LAYERS = r"num_hidden_layers|n_layers|num_layers|depth|encoder_layers"
_SIZES = {  # The first pattern that matches a field's name gives its largest value.
    _EXPERTS: 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|(moe_)?top_k(_experts)?|zero_expert_num": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r".*key_value_heads|kv_n_heads|linear_num_key_heads|n_groups|o_groups|heads_per_ngram|split_ngram_parts": 2,
    r".*heads(_per_layer)?": 4,
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"ngram_vocab_size_base": 50,
    r"qk_(no|ro)pe_head_dim|rotary_dim|mamba_d_state|ssm_state_size|d_rel|.*_rank|hc_lowrank": 8,
    r"make_ngram_vocab_size_divisible_by|.*chunk_size|block_size|index_block_size|hidden_size_per_layer_input": 8,
    r"sliding_window(_size)?": 6,
    r"hc_sinkhorn_iters": 2,
    r".*head_dim|mamba_d_head|kv_channels": 16,
    r".*intermediate_size.*|.*ffn_(hidden_size|dim)|share_expert_dim|mlp_dim": 24,
    r".*hidden_(sizes?|dim)|d_model|(downsample|output)_channels|ple_embed_dim": 32,
    r"adapter_.*(dim|size)|.*output_(dim|size)|.*input_dim|decoder_dim": 32,
    r"max_position_embeddings|model_max_length|num_position_embeddings|position_embedding_size": 256,
}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_EQUAL_PROJECTIONS = (
    "nemotron3_5_transcribe_asr_audio",
    "nemotron3_5_transcribe_word_timestamp",
    "nemotron3_diarization_audio",
)
_LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1, "loop_num_passes": 2}


def _mrope(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **others}}


_CHANGES = {  # What the rules cannot know, and options that are off by default but that real models use.
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "doge": {"is_moe": True},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {2: {"head_dim": 16, "kv_lora_rank": 12}}},
    "ernie4_5_vl_moe_text": _mrope(1, 1, 2),
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "glm4_moe": {"use_qk_norm": True},
    "glm4v_moe_text": _mrope(1, 0, 1, partial_rotary_factor=0.5),
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2, "head_dim": 8},
    "hy_v4_vl_text": _mrope(2, 1, 1),
    "inkling2_loop_text": _LOOP,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "mlp_only_layers": [0], "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mistral_large4_text": {"kv_source_layers": [0, 1]},
    **{tower: {"num_key_value_heads": 4} for tower in _EQUAL_PROJECTIONS},
    "olmoe": {"clip_qkv": 1.0},
    "phimoe": {"router_jitter_noise": 0.0},  # In training it would draw which experts a token gets.
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 24},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "qwen4_exp_text": _INDEXER | {"ple_layer_ids": [1], "eos_token_id": 0, "number_of_conv_states": 3},
    "step3p5": {"sliding_window": 6},
}


def _fields(config):
    for name, value in config.items():
        yield from _fields(value) if isinstance(value, dict) else [name]


def architectures():
    """The model types that have a class which writes text, and a number of experts in their config."""
    found = []
    for kind in sorted(set().union(*_CLASSES)):
        with contextlib.suppress(Exception):  # A few configs have no defaults.
            if any(re.fullmatch(_EXPERTS, str(name)) for name in _fields(AutoConfig.for_model(kind).to_dict())):
                found.append(kind)
    return found


def class_of(kind):
    """The one that published checkpoints name."""
    return getattr(transformers, next(names[kind] for names in _CLASSES if kind in names))


def tiny_config(kind):
    default = AutoConfig.for_model(kind)
    return type(default).from_dict(_shrink(default.to_dict(), itertools.count(VOCABULARY - 1, -1)))


def _shrink(fields, spare_ids):
    layers = next((fields[name] for name in fields if re.fullmatch(_LAYERS, str(name))), 0)
    layers = len(fields.get("layers_block_type") or ()) or layers
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == layers}
    kinds = list(zip(*(value for value in lists.values() if value and isinstance(value[0], str)), strict=True))
    kept = sorted({0, *map(kinds.index, kinds), *[len(kinds) - 1] * (len(set(kinds)) == 1)}) if kinds else [0, 1]
    small = {}
    for name, value in fields.items():
        limit = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, str(name))), None)
        if name == "per_layer_config":
            own = {int(layer): changes for layer, changes in value.items()}
            small[name] = {new: _shrink(own[old], spare_ids) for new, old in enumerate(kept) if old in own}
        elif limit and isinstance(value, list):
            small[name] = [min(size, limit) for size in ([value[index] for index in kept] if name in lists else value)]
        elif isinstance(value, dict):
            small[name] = _shrink(value, spare_ids)
        elif name in lists:
            small[name] = [value[index] for index in kept]
        elif re.fullmatch(_LAYERS, str(name)):
            small[name] = len(kept)
        elif value is not None and re.search(r"token_(id|index)$", str(name)):
            small[name] = next(spare_ids)
        elif name != "qk_head_dim":
            small[name] = min(value, limit) if limit and type(value) is int else value
    if "qk_nope_head_dim" in fields:  # Latent attention has no groups of heads.
        is_rotary = fields.get("head_dim") == fields.get("qk_rope_head_dim")
        small |= {"num_key_value_heads": 4, "head_dim": 8 if is_rotary else 16}
    return small | _CHANGES.get(fields.get("model_type"), {})


def tiny_model(kind):
    """With noise on every weight, so that no path is shut by a zero and every gradient is large enough to compare."""
    torch.manual_seed(0)
    model = class_of(kind)(tiny_config(kind))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter += 0.1 * torch.randn_like(parameter)
    return model
