import pytest
import torch
import torch.distributed as dist

import spola
from spola.compat.dtensor import local
from tests.fleet.jobs import launched
from tests.parallel.models import drawn, own_part, tiny_config

FIRST, SECOND = "model.layers.0.mlp.experts", "model.layers.1.mlp.experts"
TOKENS = torch.randint(256, (4, 2, 9), generator=torch.Generator().manual_seed(0))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_outputs_stay_the_same_wherever_the_experts_move(architecture):
    rank, config = dist.get_rank(), tiny_config(architecture)
    model = drawn(config).eval()
    expected = drawn(config, whole=True).eval()(TOKENS.flatten(0, 1), output_router_logits=True)
    model(TOKENS[rank])
    loads = spola.expert_loads(model)
    for name, logits in zip((FIRST, SECOND), expected.router_logits, strict=True):
        assert torch.equal(loads[name], logits.topk(2).indices.flatten().bincount(minlength=5))
    balanced = {name: spola.balance(rows, 4, 3) for name, rows in loads.items()}
    for placement in (balanced, [[4], [], [0, 1, 2, 3, 4], [2, 0]], {SECOND: balanced[FIRST]}):
        spola.place_experts(model, placement)
        held = (placement[SECOND] if isinstance(placement, dict) else placement)[rank]
        assert model.get_submodule(SECOND).expert_layer.held == sorted(held)
        assert {len(weight) for weight in model.get_submodule(SECOND).parameters()} == {len(held)}
        torch.testing.assert_close(model(TOKENS[rank]).logits, expected.logits.chunk(4)[rank])


@pytest.mark.ranks(2)
def test_moved_model_refuses_to_train_or_save_until_it_moves_back(tmp_path):
    model, whole = drawn(tiny_config()), drawn(tiny_config(), whole=True)
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=1, foreach=False), model.get_submodule(FIRST).down_proj
    with torch.inference_mode():
        spola.place_experts(model, [[3, 4], [0, 1, 2, 3]])
    assert weight._local_tensor.numel() == 0, "the old copy must be freed"
    for refused in (lambda: model.train()(TOKENS[0]), model.state_dict):
        with pytest.raises(ValueError, match=r"place_experts\(model, None\)"):
            refused()
    with pytest.raises((ValueError, spola.CheckpointError), match="place_experts"):
        spola.save_checkpoint(tmp_path / "saved", model, optimizer, {})
    spola.place_experts(model, None)
    model(TOKENS[dist.get_rank()]).logits.mean().backward()
    optimizer.step()
    (2 * whole(TOKENS[:2].flatten(0, 1)).logits.mean()).backward()
    expected = whole.get_submodule(FIRST).down_proj
    torch.testing.assert_close(*own_part(model.state_dict()[f"{FIRST}.down_proj"], expected - expected.grad))


@pytest.mark.ranks(2)
def test_bad_placement_is_refused_on_every_rank_and_moves_nothing():
    model, rank, good = drawn(tiny_config()), dist.get_rank(), [[0, 1], [2, 3, 4]]
    cases = {
        "leaves out expert 3": {FIRST: good, SECOND: [[0, 1], [2, 4]]},
        "placement": good[:: 1 - 2 * rank],
        f"{FIRST}: moved on rank 0, none on rank 1": {(FIRST, SECOND)[rank]: good},
        "names 'mlp'": {"mlp": good},
    }
    for message, placement in cases.items():
        with pytest.raises(ValueError, match=message):
            spola.place_experts(model, placement)
        assert len(local(model.state_dict()[f"{FIRST}.down_proj"])) == 3 - rank
    with pytest.raises(ValueError, match="Linear has no experts"):
        spola.place_experts(torch.nn.Linear(1, 1), good)


def test_a_world_of_one_counts_its_loads_and_moves_its_experts():
    torch.manual_seed(0)
    layer, x = spola.MoE(4, 8, num_experts=3, top_k=2), torch.randn(9, 4)
    expected, chosen = layer(x), layer.router(x).topk(2).indices
    with launched({}):
        spola.fleet.init(is_collective=True)
        spola.fleet.distributed_model(layer).eval()(x)
        assert not dist.is_initialized()
        assert torch.equal(spola.expert_loads(layer)["experts"], chosen.flatten().bincount())
        for placement in (spola.balance([1, 2, 3], ranks=1), None):
            spola.place_experts(layer, placement)
            torch.testing.assert_close(layer(x), expected)
        layer.train()(x).sum().backward()
        assert layer.experts.down_proj.grad.any()
