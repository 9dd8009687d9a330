"""Tiny configs of the MoE architectures that the tests cover."""

from torch.distributed.tensor import DTensor
from transformers import AutoConfig

from spola.group.team import team_of
from spola.models.expert_layer import expert_layers
from spola.parallel.build import load
from spola.parallel.mesh import Mesh, mesh_of
from spola.parallel.recipe import Recipe
from spola.parallel.weights.drawn import Drawn
from spola.parallel.weights.pretrained import Pretrained

_COMMON = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "router_aux_loss_coef": 0.3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}

# Five experts leave the last of four ranks without any, and four do so for three ranks.
ARCHITECTURES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 12, "head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 7},
    "granitemoe": {"num_local_experts": 5, "tie_word_embeddings": True, "logits_scaling": 2.0},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 12,
        "first_k_dense_replace": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "gpt_oss": {"num_local_experts": 5, "head_dim": 8, "sliding_window": 4},
}


def tiny_config(architecture="qwen3_moe", **changes):
    return AutoConfig.for_model(architecture, **{**_COMMON, **ARCHITECTURES[architecture], **changes})


def spread(source, *, whole=False, expert_parallel=None):
    """A model whose experts are spread over the ranks, or that this process has `whole`, with its own forward."""
    recipe = Recipe(expert=expert_parallel)
    model = load(source, recipe, Mesh() if whole else mesh_of(recipe.degrees(team_of().size)))
    for layer in expert_layers(model).values() if whole else ():
        layer.exchange = None
    return model


def drawn(config, seed=0, **layout):
    return spread(Drawn(config, seed), **layout)


def loaded(folder, config, **layout):
    return spread(Pretrained(str(folder), config), **layout)


def own_part(tensor, whole):
    """The local values of `tensor`, and the slice of `whole` that they stand for."""
    if not isinstance(tensor, DTensor):
        return tensor, whole
    mesh = tensor.device_mesh
    for placement, size, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement.is_shard():
            each = -(-whole.shape[placement.dim] // size)
            whole = whole.movedim(placement.dim, 0)[each * index :][:each].movedim(0, placement.dim)
    return tensor.to_local(), whole
