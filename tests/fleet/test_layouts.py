"""Every combination gives the gradients, norm and step of one process."""

import itertools

import pytest
import torch.distributed as dist

from tests.fleet.loops import assert_trains_as_one_process, build, held
from tests.parallel.models import ARCHITECTURES


def layouts(ranks):
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for sharding, mp, ep in itertools.product(divisors, repeat=3):
        if ranks % (sharding * mp) == 0:
            yield {"sharding": sharding, "mp": mp, "ep": ep}


def check(kind, **layout):
    try:
        return assert_trains_as_one_process(kind, **layout)
    except Exception as error:
        error.add_note(f"{kind} with {layout}")
        raise


@pytest.mark.ranks(1, 2, 3, 4, backend="spola")
@pytest.mark.long
def test_every_mesh_trains_a_users_moe_as_one_process():
    for number, layout in enumerate(layouts(dist.get_world_size())):
        stage = {"stage": 1 + number % 3} if layout["sharding"] > 1 else {}
        check("moe", **layout, **stage, recompute=True, merge=2, steps=2 if dist.get_world_size() < 4 else 1)
        check("moe", **layout, steps=1)


@pytest.mark.ranks(2)
def test_every_mesh_trains_a_dense_model_as_one_process_over_gloo():
    for layout in layouts(2):
        if layout["ep"] == 1:
            check("dense", **layout, merge=2)


def test_no_process_group_is_a_world_of_one():
    check("moe", recompute=True, merge=2)
    assert not dist.is_initialized()


@pytest.mark.ranks(4, backend="spola")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_transformers_models_train_as_one_process_by_their_own_tensor_plan(architecture):
    model = check(architecture, sharding=2, mp=2, ep=2, stage=3, recompute=True, merge=2, steps=1)
    assert held(model) < 0.4 * held(build(architecture))
    check(architecture, mp=2, ep=4, steps=1)


@pytest.mark.ranks("aabb", backend="spola")
def test_the_combination_holds_between_hosts():
    check("moe", sharding=2, ep=4, recompute=True)
    check("moe", sharding=2, mp=2, ep=2, merge=2)
