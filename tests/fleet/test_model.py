import copy
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from transformers import AutoModelForCausalLM

import spola
from spola import fleet
from spola.parallel.apply import sharding
from spola.parallel.plan.tensor_plan import tensor_styles
from spola.parallel.recipe import Degrees
from spola.parallel.weights import pretrained
from tests.fleet.loops import assert_same, batch, build, distribute, held, share, start, summed_loss
from tests.parallel.models import tiny_config

two_ranks = pytest.mark.ranks(2, backend="spola")


def assert_same_gradients(model, plain, samples=4):
    summed_loss(model, *share(*batch(0, samples))).backward()
    (summed_loss(plain, *batch(0, samples)) / fleet.data_num()).backward()
    assert_same(model, plain)


def save(kind, folder):
    if dist.get_rank() == 0:
        build(kind).save_pretrained(folder)
    dist.barrier()
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").train()


@pytest.mark.ranks(4, backend="spola")
@pytest.mark.parametrize("architecture", ["mixtral", "granitemoe"])  # A key for each expert, and tied weights.
def test_load_model_keeps_each_ranks_part_and_trains_as_one_process(architecture, tmp_path):
    plain = save(architecture, tmp_path)
    start(sharding=2, mp=2, ep=2)
    arrived = []
    model = fleet.load_model(tmp_path, prepare=lambda model: arrived.append(held(model)))
    assert arrived == [held(model)] and held(model) < 0.35 * held(plain)  # noqa: PT018
    assert fleet.distributed_model(model) is model
    assert_same_gradients(model, plain)


@two_ranks
def test_peft_adapters_follow_the_tensor_plan_and_sharding(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    for layout in ({"mp": 2, "ep": 2}, {"sharding": 2}):
        start(**layout)
        plain = peft.get_peft_model(build("olmoe" if "mp" in layout else "mixtral"), copy.deepcopy(config))
        assert_same_gradients(fleet.distributed_model(copy.deepcopy(plain)), plain)

    def adapt(model):
        torch.manual_seed(dist.get_rank() * isinstance(model.lm_head.weight, DTensor))  # Rank 0's values count.
        peft.inject_adapter_in_model(copy.deepcopy(config), model)

    adapt(plain := save("mixtral", tmp_path))
    start(mp=2)
    assert_same_gradients(fleet.load_model(tmp_path, prepare=adapt), plain)


@pytest.mark.ranks(4, backend="spola")
def test_under_tensor_parallelism_each_tokens_experts_run_once():
    start(mp=2, ep=2)
    _, model = distribute("moe")
    model(share(*batch(0, 6))[0])
    rows = model.blocks[0].moe.experts.expert_layer.exchange.stats().rows.sum()
    dist.all_reduce(rows)
    assert rows == 6 * 4 * 2


@two_ranks
def test_a_users_plan_may_use_torchs_styles_and_peers_share_their_dropout():
    start(mp=2)
    plain = build("dense")
    plain.head.weight = nn.Parameter(plain.head.weight.detach().clone())
    plan = {
        "embed": ColwiseParallel(output_layouts=Replicate()),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "head": RowwiseParallel(input_layouts=Replicate()),
    }
    torch.manual_seed(dist.get_rank())
    model = fleet.distributed_model(copy.deepcopy(plain), tensor_plan=plan)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(0)))
    assert model.embed.weight.to_local().shape == model.head.weight.to_local().shape == (23, 4)
    assert_same_gradients(model, plain)


@two_ranks
def test_tensor_peers_with_different_inputs_all_raise():
    start(mp=2)
    _, model = distribute("dense")
    with pytest.raises(ValueError, match=r"Ranks \[0, 1\] are tensor-parallel peers, but were given different inputs"):
        model(batch(dist.get_rank(), 2)[0])


@pytest.mark.parametrize(
    ("kind", "plan", "message"),
    [
        ("qwen3_moe", None, r"size is 4, but it must divide the 2 heads of .*q_proj: use 1, 2\."),
        ("deepseek_v3", None, r"must divide the 2 heads of .*q_b_proj: use 1, 2\."),
        ("dense", {"rare": "colwise", "idle": "colwise"}, r"the 3 channels of idle: use 1\."),
        ("dense", {"block.*.up": "colwise"}, r"matches no layer .* begin with: embed, blocks\.0\.up"),
        ("dense", {"rare": "colwize"}, "but the styles are: colwise"),
        ("dense", {"blocks.0.norm": "rowwise"}, "a LayerNorm and no Linear"),
        ("dense", {"embed": "embedding_colwise", "head": "colwise_gather_output"}, "does not cut them alike"),
    ],
)
def test_a_plan_or_degree_that_does_not_fit_the_model_is_refused(kind, plan, message):
    with pytest.raises(ValueError, match=message):
        tensor_styles(build(kind), Degrees(tensor=4), plan)


@pytest.mark.ranks(4, backend="spola")
def test_degrees_that_do_not_fit_are_refused_before_any_weights_are_read(tmp_path):
    tiny_config().save_pretrained(tmp_path / str(dist.get_rank()))
    start(mp=4)
    with mock.patch.object(pretrained, "weight_files") as fetch, pytest.raises(ValueError, match=r"heads .* use 1, 2"):
        fleet.load_model(tmp_path / str(dist.get_rank()))
    assert not fetch.called
    with pytest.raises(ValueError, match="Linear has no tensor plan"):
        fleet.distributed_model(nn.Linear(4, 4))
    start(ep=2)
    with pytest.raises(ValueError, match="Net has no experts to spread"):
        fleet.distributed_model(build("dense"))
    with pytest.raises(ValueError, match="use 1, 2, 4"):
        start(ep=3)


@two_ranks
def test_models_that_differ_by_rank_or_cannot_be_distributed_are_refused():
    strategy = start()
    with pytest.raises(
        ValueError, match=r"weight: float32\[1, 2\], trained on rank 0, float32\[2, 2\], trained on rank 1"
    ):
        fleet.distributed_model(nn.Linear(2, 1 + dist.get_rank()))
    with pytest.raises(ValueError, match="weight has no values yet"):
        fleet.distributed_model(nn.Linear(2, 1, device="meta"))
    with pytest.raises(ValueError, match="0 is distributed already"):
        fleet.distributed_model(nn.Sequential(fleet.distributed_model(nn.Linear(2, 1))))
    handwritten = nn.Linear(2, 1)
    handwritten.exchange = spola.Exchange(2)
    with pytest.raises(ValueError, match="has an Exchange of its own"):
        fleet.distributed_model(handwritten)
    strategy.hybrid_configs["sharding_degree"] = 2
    with pytest.raises(ValueError, match=r"Set the degrees before fleet\.init"):
        fleet.distributed_model(nn.Linear(2, 1))
    start(sharding=2)
    with pytest.raises(ValueError, match="0 has sparse=True"):
        fleet.distributed_model(nn.Sequential(nn.EmbeddingBag(4, 2, sparse=True)))


@pytest.mark.parametrize(("names", "runs"), [([], [2, 2]), (["blocks.1"], [1, 2]), (["moe.experts"], [2, 2])])
def test_recompute_runs_the_named_modules_again_or_else_every_block(names, runs):
    strategy = start(recompute=True)
    strategy.recompute_configs = {"checkpoints": names}
    plain, model = distribute("moe")
    calls = []
    for block in model.blocks:
        block.moe.router.register_forward_hook(lambda module, *_: calls.append(module))
    assert_same_gradients(model, plain)
    assert [calls.count(block.moe.router) for block in model.blocks] == runs
    strategy.recompute_configs = {"checkpoints": ["x"]}
    with pytest.raises(ValueError, match="checkpoint 'x', but no module has that name"):
        distribute("moe")


class Choice(nn.Module):
    """Runs one of two layers, which differs by rank."""

    def __init__(self, name):
        super().__init__()
        self.add_module(name, nn.ModuleList(nn.Linear(3, 3) for _ in range(2)))

    def forward(self, x):
        return torch.cat([next(self.children())[int(row[0, 0] > 0)](row) for row in x.split(1)])


@two_ranks
def test_sharding_serves_handwritten_experts_and_changes_in_place_and_refuses_a_choice_of_blocks():
    start(sharding=2, stage=3)
    x = torch.tensor([[1.0, 2, 3], [-4, 5, 6]])
    torch.manual_seed(0)
    chain = nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 1))
    for plain in (Choice("experts"), chain):
        model = fleet.distributed_model(copy.deepcopy(plain))
        model(*share(x)).square().mean().backward()
        plain(x).square().mean().backward()
        assert_same(model, plain)
    with pytest.raises(ValueError, match="The ranks ran different blocks"):
        fleet.distributed_model(Choice("branches"))(*share(x))


@two_ranks
def test_ranks_may_use_different_parameters_where_torch_scatters_only_the_used():
    start(sharding=2, stage=3)
    torch.manual_seed(0)
    x, plain = torch.tensor([[1.0, 2, 3], [-4, 5, 6]]), Choice("experts")
    with mock.patch.object(sharding, "_SCATTERS_UNUSED", False):
        model = fleet.distributed_model(copy.deepcopy(plain))
    model(*share(x)).square().mean().backward()
    plain(x).square().mean().backward()
    assert_same(model, plain)


@two_ranks
def test_a_copy_of_a_distributed_model_runs_its_own_weights():
    start(ep=2, recompute=True, amp={"use_pure_bf16": True})
    _, model = distribute("moe")
    tokens = share(*batch(0, 4))[0]
    before, other = model(tokens).detach(), copy.deepcopy(model)
    model.blocks[0].down.bias.data += 1
    assert torch.equal(other(tokens), before)
    assert not torch.equal(model(tokens), before)


@pytest.mark.ranks(4, backend="spola")
def test_a_rank_without_samples_trains_on_after_inference_mode():
    for layout in ({"sharding": 2, "mp": 2, "ep": 4, "stage": 3}, {"ep": 2}):
        start(**layout, recompute=True)
        plain, model = distribute("moe")
        with torch.inference_mode():
            tokens = share(*batch(0, 4))[0]
            torch.testing.assert_close(model(tokens), plain(tokens))
        assert_same_gradients(model, plain, samples=1)
