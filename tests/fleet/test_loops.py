"""What users' loops do besides plain steps: penalise weights, save within a gradient merge, and generate."""

import pytest
import torch
import torch.distributed as dist

import spola
from spola import fleet
from tests.fleet.loops import assert_same, batch, distribute, share, start, summed_loss

ON_TWO = [{"ep": 2}, {"ep": 2, "sharding": 2}, {"sharding": 2, "stage": 1}, {"mp": 2}, {"mp": 2, "ep": 2}]
ON_FOUR = [{"ep": 2}, {"ep": 2, "sharding": 4, "stage": 2}, {"ep": 2, "sharding": 2, "stage": 3}, {"mp": 2, "ep": 4}]


def layouts():
    return ON_TWO if dist.get_world_size() == 2 else ON_FOUR


def penalty(model):
    return sum(fleet.full_tensor(weight.square().sum()) for weight in model.parameters() if weight.requires_grad)


@pytest.mark.ranks(2, 4, backend="spola")
@pytest.mark.parametrize("kind", ["moe", "qwen3_moe"])
def test_a_weight_penalty_counts_once_on_every_layout(kind):
    for layout in layouts():
        start(**layout)
        plain, model = distribute(kind)
        for step in range(2):  # The second adds to the first, and takes its penalty before the forward pass.
            tokens, labels = batch(step, 4)
            (summed_loss(plain, tokens, labels) + 0.3 * penalty(plain)).backward()
            before = penalty(model) if step else None
            loss = summed_loss(model, *share(tokens, labels)) * fleet.data_num()
            (loss + 0.3 * (before if step else penalty(model))).backward()
        assert_same(model, plain)


@pytest.mark.ranks(2, 4, backend="spola")
def test_a_checkpoint_within_a_gradient_merge_keeps_the_sum(tmp_path):
    def begin(layout, merge=3):
        start(**layout, merge=merge)
        plain, model = distribute("moe")
        return plain, model, fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=1))

    def take(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            optimizer.minimize(summed_loss(model, *share(*batch(step, 4))) * fleet.data_num())

    for layout, other in zip(layouts(), [*layouts()[1:], {}], strict=True):
        plain, model, optimizer = begin(layout)
        for step in range(3):
            (summed_loss(plain, *batch(step, 4)) / 3).backward()
        torch.optim.SGD(plain.parameters(), lr=0.01, weight_decay=1).step()
        take(model, optimizer, [0, 1])
        spola.save_checkpoint(tmp_path, model, optimizer)
        take(model, optimizer, [2])
        assert_same(model, plain)
        _, model, optimizer = begin(other)
        take(model, optimizer, [7])  # A merge of its own, which the load drops.
        spola.load_checkpoint(tmp_path, model, optimizer)
        take(model, optimizer, [2])
        assert_same(model, plain)
    with pytest.raises(ValueError, match="after 2 of a gradient merge's 3 steps, but this optimizer merges 2"):
        spola.load_checkpoint(tmp_path, *begin({}, merge=2)[1:])


@pytest.mark.ranks(2, 4, backend="spola")
def test_generate_ends_when_the_ranks_finish_at_different_times():
    for layout in layouts():
        start(**layout)
        plain, model = (one.eval() for one in distribute("qwen3_moe"))
        own = fleet.data_index()
        prompt, options = batch(own, 1 + own)[0], {"max_new_tokens": 2 + 3 * own, "num_beams": 1 + own % 2}
        with spola.record_routing(model) as routing:
            assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
        assert {ids.shape[1] for ids in routing.values()} == {4 + options["max_new_tokens"] - 1}


@pytest.mark.ranks(2, backend="spola")
def test_a_rank_whose_forward_needs_no_peer_generates_alone():
    start()
    plain, model = distribute("qwen3_moe")
    if dist.get_rank() == 0:
        assert torch.equal(*(one.generate(batch(0, 1)[0], max_new_tokens=3) for one in (model, plain)))
