"""Spola's kernels in a model, against the model's own modules."""

import contextlib
import copy
import importlib.util
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from spola import _core
from spola.data import Batch
from spola.kernels import cross_entropy
from spola.kernels.attention import span_mask
from spola.memory import pool
from spola.models.expert_layer import ExpertLayer, expert_layers
from spola.models.fused.attention import SpanMask
from spola.models.fused.embedding import fuse_embeddings
from spola.models.fused.norm import fuse_norms
from spola.models.moe import Experts
from spola.train.step import objective
from tests.parallel.models import _COMMON, drawn, tiny_config
from tests.train.trainers import make_trainer

KERNELS = {"_Fused", "_Attended", "_Turned", "_Normalised", "_Loss"}
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4], list(range(12))])
TOKENS = torch.randint(256, POSITIONS.shape, generator=torch.Generator().manual_seed(0))
BATCH = Batch(TOKENS, TOKENS.masked_fill(POSITIONS < 2, -100), POSITIONS)
_SMALL = _COMMON | {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "expert_ffn_hidden_size"), 12),
    **dict.fromkeys(
        ("head_dim", "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8
    ),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("moe_k", "moe_topk", "top_k_experts"), 2),
    "sliding_window": 5,
}


def nodes_of(loss):
    seen, left = set(), [loss.grad_fn]
    while left:
        if (node := left.pop()) is not None and node not in seen:
            seen.add(node)
            left += [parent for parent, _ in node.next_functions]
    return {node.name().removesuffix("Backward") for node in seen}


def plain_twin(trainer):
    plain = AutoModelForCausalLM.from_config(trainer.model.config, experts_implementation="eager").eval()
    plain.load_state_dict(trainer.model.state_dict())
    return plain


def compare(trainer, plain, batch=BATCH):
    """Gives the kernels that ran."""
    trainer.model.eval()
    trainer.objective.begin(batch)
    loss = trainer.objective.loss(batch)
    logits = plain(input_ids=batch.tokens, position_ids=batch.positions, use_cache=False).logits
    expected = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch.labels[:, 1:].flatten())
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    used = nodes_of(loss) & KERNELS
    loss.backward()
    expected.backward()
    largest = max(p.grad.abs().max() for p in plain.parameters() if p.grad is not None)
    for name, parameter in plain.named_parameters():
        if parameter.grad is not None and (ours := trainer.model.get_parameter(name)).requires_grad:
            tolerance = 2e-4 * parameter.grad.abs().max() + 1e-6 * largest
            assert (ours.grad - parameter.grad).abs().max() <= tolerance, name
    return used


@pytest.fixture(autouse=True)
def _own_products(monkeypatch):
    monkeypatch.setenv("SPOLA_CPU_PRODUCTS", _core.units()[-1])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("architecture", "changes", "kept"),
    [
        ("qwen3_moe", {"num_key_value_heads": 1}, set()),
        ("mixtral", {"sliding_window": 5, "hidden_act": "tanh"}, {"_Fused"}),
        ("granitemoe", {}, set()),
        ("gpt_oss", {}, {"_Turned"}),
    ],
)
def test_a_model_gets_the_kernels_that_compute_what_it_does(architecture, changes, kept, recompute):
    trainer = make_trainer(tiny_config(architecture, **changes), balance="none", recompute=recompute)
    assert compare(trainer, plain_twin(trainer)) == KERNELS - kept


def moe_architectures():
    folder = Path(importlib.util.find_spec("transformers.models").origin).parent
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        name = model_type_to_module_name(kind)
        if (
            file := folder / name / f"modeling_{name}.py"
        ).exists() and "use_experts_implementation" in file.read_text():
            yield kind


def small_config(kind):
    """None for an architecture that these few sizes do not make small, or that then does not run."""
    with contextlib.suppress(Exception):
        known = AutoConfig.for_model(kind).to_dict()
        config = AutoConfig.for_model(kind, **{name: value for name, value in _SMALL.items() if name in known})
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config)
        if outline.num_parameters() < 3e6 and expert_layers(outline):
            AutoModelForCausalLM.from_config(config, experts_implementation="eager")(
                input_ids=TOKENS, position_ids=POSITIONS, use_cache=False
            )
            return config
    return None


@pytest.mark.long
@pytest.mark.timeout(600)
def test_transformers_moe_architectures_take_their_own_step_and_float32_routers_keep_their_choice():
    used = Counter()
    for kind in moe_architectures():
        if (config := small_config(kind)) is None:
            continue
        trainer = make_trainer(config, balance="none")
        print(kind, kernels := compare(trainer, plain_twin(trainer)))
        used.update(["models", *kernels])
        narrow = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
        expected, found = router_types(narrow), router_types(make_trainer(config, dtype="bfloat16").model)
        assert found >= expected, kind
        used["float32 routers"] += bool(expected)
    print(used)
    assert used["models"] >= 40
    assert min(used.values()) >= 15


def router_types(model):
    """The routers whose product is in float32."""
    wide, running = set(), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if running and function is nn.functional.linear and result.dtype == torch.float32:
                wide.add(running[-1])
            return result

    def note(_linear, _args, result):
        wide.update(running[-1:] if result.dtype == torch.float32 else ())

    for name, module in model.named_modules():
        if type(module) is nn.Linear:
            module.register_forward_hook(note)
        if type(module).__name__.endswith(("Router", "Gate")):
            module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
            module.register_forward_hook(lambda *_: running.pop() and None)
    with Watching(), torch.no_grad():
        model.eval()(input_ids=TOKENS, use_cache=False)
    return wide


def test_only_a_router_that_widens_its_input_stays_in_float32():
    wide, narrow = (make_trainer(tiny_config(kind), dtype="bfloat16").model for kind in ("deepseek_v3", "qwen3_moe"))
    assert router_types(wide) == {"model.layers.1.mlp.gate"}
    assert router_types(narrow) == set()


def with_logits(model, change):
    own = model.forward

    def forward(*args, **kwargs):
        outputs = own(*args, **kwargs)
        outputs.logits = change(outputs.logits)
        return outputs

    model.forward = forward


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda logits: 3 * (logits.float() * 0.7).tanh(), True),
        (lambda logits: logits + torch.arange(256) / 99, False),
        (lambda logits: logits.clamp(max=1), False),
        (lambda logits: logits.view(2, 12, 256), False),
    ],
)
def test_a_model_that_does_more_to_its_logits_than_scale_and_cap_keeps_its_own_loss(monkeypatch, change, is_fused):
    def fuse_loss(model, own=objective.fuse_loss):
        with_logits(model, change)
        return own(model)

    monkeypatch.setattr(objective, "fuse_loss", fuse_loss)
    trainer = make_trainer(balance="none")
    with_logits(plain := plain_twin(trainer), change)
    batch = Batch.of(TOKENS)
    assert ("_Loss" in compare(trainer, plain, batch)) == is_fused
    assert trainer.objective.counts.sum() == 2 * 2 * TOKENS.numel()


def test_the_loss_holds_the_logits_of_a_few_tokens_at_a_time(monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_BYTES", 5 * 4096 * 4)
    trainer = make_trainer(tiny_config(vocab_size=4096))
    made, empty = [], pool.empty
    monkeypatch.setattr(pool, "empty", lambda shape, dtype: made.append(tuple(shape)) or empty(shape, dtype))
    trainer.step(BATCH, 0.0)
    assert [rows for rows, *rest in made if rows and rest == [4096]] == [5, 5, 5, 3]  # The 18 labels.


def test_a_label_outside_the_head_is_an_error():
    with pytest.raises(ValueError, match="A label is 256, but the model's head has the tokens 0 to 255"):
        make_trainer().step(Batch(TOKENS, torch.full_like(TOKENS, 256), POSITIONS), 0.0)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_that_changes_its_mask_keeps_torchs_attention(in_place):
    def hide_third_key(_module, args, kwargs):
        mask = kwargs["attention_mask"] if in_place else kwargs["attention_mask"].clone()
        mask[:, :, 3:, 2] = False
        return args, kwargs | {"attention_mask": mask}

    plain = plain_twin(trainer := make_trainer(balance="none"))
    for model in (trainer.model, plain):
        for layer in model.model.layers:
            layer.self_attn.register_forward_pre_hook(hide_third_key, with_kwargs=True)
    assert "_Attended" not in compare(trainer, plain)


def test_packed_examples_never_get_a_square_mask():
    masks, trainer = [], make_trainer()
    attention = trainer.model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _m, _a, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    trainer.step(BATCH, 0.0)
    assert [(type(mask), "dense" in vars(mask)) for mask in masks] == [(SpanMask, False)]
    assert torch.equal(masks[0].clone(), span_mask(torch.arange(12) - POSITIONS))


@pytest.mark.parametrize(("centres", "offset", "is_fused"), [(False, 0, True), (False, 1, True), (True, 0, False)])
def test_a_norm_is_replaced_only_if_it_computes_the_same(centres, offset, is_fused):
    class OddRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.small = nn.Parameter(torch.zeros(8)), 1e-3

        def forward(self, x):
            x = x - centres * x.mean(-1, keepdim=True)
            return (x * (x.square().mean(-1, keepdim=True) + self.small).rsqrt() * (self.weight + offset)).to(x.dtype)

    fuse_norms(norm := OddRMSNorm())
    nn.init.normal_(norm.weight)
    x = torch.randn(3, 8)
    torch.testing.assert_close(y := norm(x), OddRMSNorm.forward(norm, x))
    assert ("_Normalised" in nodes_of(y)) == is_fused
    assert norm(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.ranks(2, backend="spola")
def test_a_waiting_ranks_core_is_borrowed_and_changes_no_bit():
    config = tiny_config(hidden_size=256, moe_intermediate_size=256, num_experts=8, num_hidden_layers=1)
    layer = next(iter(make_trainer(config).layers.values()))
    torch.manual_seed(0)
    x, ids, weights = torch.randn(1024, 256), torch.randint(4, (1024, 2)), torch.rand(1024, 2)  # All for rank 0.
    results = [layer(x, ids, weights) for _ in range(5)]
    if torch.distributed.get_rank() == 0:
        assert "spola-borrower\n" in [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
    assert all(torch.equal(results[0], result) for result in results)
    whole = drawn(config, whole=True).model.layers[0].mlp.experts
    torch.testing.assert_close(results[0], type(whole).forward(whole, x, ids, weights), atol=1e-3, rtol=1e-4)


def test_a_step_that_falls_back_to_the_models_own_loss_keeps_its_dropout(monkeypatch):
    own = objective.fuse_loss
    monkeypatch.setattr(objective, "fuse_loss", lambda model: with_logits(model, torch.sin) or own(model))
    trainer, losses = make_trainer(tiny_config(attention_dropout=0.5)), []
    for _ in range(2):
        trainer.reseed(1)
        losses.append(trainer.step(BATCH, 0.0).loss)
    assert losses[0] == losses[1]


@pytest.mark.parametrize("part", [None, nn.Dropout(0.5), nn.PReLU(init=1.0), nn.Parameter(torch.ones(()))], ids=type)
def test_an_activation_with_parameters_or_dropout_is_never_fused(part):
    class Own(Experts):
        def _apply_gate(self, gate_up):
            inner = super()._apply_gate(gate_up)
            return inner if part is None else part(inner) if callable(part) else inner * part

    experts = Own(8, 4, 2)
    experts.part = part
    assert (ExpertLayer(experts.eval()).activation is None) == (part is not None)
    assert not any(module.training for module in experts.modules())


def test_tokens_may_change_in_place_after_their_experts_have_run():
    layer, gradients = next(iter(make_trainer().layers.values())), []
    for in_place in (False, True):
        x = torch.arange(80.0).view(5, 16).sin()
        y = layer(x, torch.tensor([[0, 1]] * 5), torch.ones(5, 2))
        gradients += torch.autograd.grad((x.add_(y) if in_place else x + y).sum(), layer.module.gate_up_proj)
    assert torch.equal(*gradients)


def test_an_embedding_adds_later_micro_batches_to_a_dense_gradient_by_rows():
    plain = torch.nn.Embedding(9, 4, padding_idx=2)
    fuse_embeddings(fused := copy.deepcopy(plain))
    layouts = []
    fused.weight.register_hook(lambda gradient: layouts.append(gradient.layout))
    for ids in torch.tensor([[[1, 2, 1]], [[2, 1, 8]], [[8, 8, 0]]]):
        for embedding in (plain, fused):
            embedding(ids).square().sum().backward()
    torch.testing.assert_close(fused.weight.grad, plain.weight.grad)
    assert layouts == [torch.strided, torch.sparse_coo, torch.sparse_coo]
