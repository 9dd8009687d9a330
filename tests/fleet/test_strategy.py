import copy
import json
import pickle
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

from spola import fleet
from spola.parallel.recipe import Degrees, LossScaling, Recipe
from spola.strategy.to_recipe import read_strategy

SAMPLES = Path(__file__).parent / "samples"  # paddlepaddle 3.3.1 wrote them.
FIELDS = [line.split("\t") for line in (SAMPLES / "strategy_fields.tsv").read_text().splitlines()[1:]]
LISTS = ("refined_ops_patterns", "downpour_table_param", "table_accessor_save_param")


def strategy_with(**fields):
    strategy = fleet.DistributedStrategy()
    for name, value in fields.items():
        setattr(strategy, name, value)
    return strategy


def loaded(path):
    strategy = fleet.DistributedStrategy()
    strategy.load_from_prototxt(path)
    return strategy


def text_for(path, kind, default):
    """A file that sets one field to something other than its default."""
    *outer, leaf = path.split(".")
    other = {"bool": "false" if default == "true" else "true", "string": '"x"', "enum": "1" if outer else "PIPELINE"}
    return "".join(f"{name} {{ " for name in outer) + f"{leaf}: {other.get(kind.strip('[]'), 7)}" + " }" * len(outer)


@pytest.mark.parametrize("name", ["default", "hybrid", "recompute"])
def test_paddles_files_come_back_byte_for_byte(name, tmp_path):
    path = SAMPLES / f"strategy_{name}.prototxt"
    strategy = loaded(path)
    strategy.load_from_prototxt(path)  # A second load appends to no list.
    strategy.save_to_prototxt(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_every_field_of_paddle_has_its_default_round_trips_and_is_never_ignored_silently(tmp_path):
    plain = read_strategy(fleet.DistributedStrategy())
    for path, kind, default in FIELDS:
        value = fleet.DistributedStrategy()
        for name in path.split("."):
            if name in LISTS:
                setattr(value, name, [{}])
            value = getattr(value, name)[0] if name in LISTS else getattr(value, name)
        if kind != "enum":
            assert value == (pytest.approx(float(default)) if kind == "float" else json.loads(default)), path
        (tmp_path / "one").write_text(text_for(path, kind, default))
        strategy = loaded(tmp_path / "one")
        strategy.save_to_prototxt(tmp_path / "two")
        assert loaded(tmp_path / "two") == strategy != fleet.DistributedStrategy()
        try:
            recipe, said = read_strategy(strategy)
        except ValueError as error:
            recipe, said = None, str(error)
        named = next((path.partition(name)[0] + name for name in LISTS if name in path), path)
        # Servers follow a_sync, and the other two switches ask for a degree of 1 by default.
        is_followed = recipe != plain[0] or path in ("a_sync", "tensor_parallel", "gradient_merge")
        assert named in said if said else is_followed, path


def test_dicts_merge_lists_replace_and_changes_in_place_are_kept():
    strategy = strategy_with(amp_configs={"decr_ratio": 0.3, "custom_white_list": ["a"]})
    strategy.amp_configs = {"custom_white_list": ["b"]}
    strategy.amp_configs["use_pure_bf16"] = True
    strategy.amp_configs["custom_white_list"].append("c")
    strategy.hybrid_configs["pp_configs"].delay_scale_loss = True
    strategy.amp_configs = strategy.amp_configs
    assert strategy.amp_configs.given() == {"decr_ratio": 0.3, "custom_white_list": ["b", "c"], "use_pure_bf16": True}
    assert strategy.hybrid_configs["pp_configs"]["delay_scale_loss"]
    assert strategy.gradient_merge_configs == {"k_steps": 1, "avg": True}
    for other in (copy.copy(strategy), copy.deepcopy(strategy), pickle.loads(pickle.dumps(strategy))):
        assert other == strategy
        other.amp = True
        assert not strategy.amp


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("recompte", True, "no field recompte. Did you mean recompute?"),
        ("hybrid_configs", {"mp_degree": 2, "ep_degre": 2}, "hybrid_configs.ep_degre. Did you mean ep_degree?"),
        ("recompute", 1, "recompute is 1, but it must be True or False"),
        ("hybrid_configs", {"ep_degree": True}, "must be a whole number"),
        ("hybrid_configs", {"ep_degree": 2.5}, "must be a whole number"),
        ("hybrid_configs", {"ep_degree": 1 << 40}, "must be from"),
        ("hybrid_configs", 2, "hybrid_configs is 2, but it must be a dict"),
        ("recompute_configs", {"checkpoints": "block"}, "must be a list"),
        ("recompute_configs", {"checkpoints": ["a", 3]}, "is 3, but it must be text"),
    ],
)
def test_a_faulty_assignment_is_named_and_changes_nothing(field, value, message):
    strategy = fleet.DistributedStrategy()
    with pytest.raises((ValueError, AttributeError), match=message):
        setattr(strategy, field, value)
    assert strategy == fleet.DistributedStrategy()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"amp: true\nhybrid_configs {\n  ep_degre: 2\n}",
            "line 3 has the unknown field ep_degre. Did you mean ep_degree",
        ),
        (b"amp: true\namp: false", "2:6 .* multiple"),
        (b"amp: true\nhybrid_configs { ep_degree: 2", 'Expected "}"'),
        ("amp: true".encode("utf-16"), "not UTF-8"),
        (b"#" * (2 << 20), "over 1 MiB"),
    ],
    ids=["misspelt", "twice", "cut short", "utf-16", "huge"],
)
def test_a_faulty_file_is_named_and_changes_nothing(content, message, tmp_path):
    (tmp_path / "file").write_bytes(content)
    strategy = fleet.DistributedStrategy()
    with pytest.raises(ValueError, match=message):
        strategy.load_from_prototxt(tmp_path / "file")
    assert strategy == fleet.DistributedStrategy()


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_byte_order_mark_and_other_line_ends_change_nothing(end, tmp_path):
    path = SAMPLES / "strategy_hybrid.prototxt"
    (tmp_path / "file").write_bytes(f"# A comment\n{path.read_text()}".replace("\n", end).encode("utf-8-sig"))
    assert loaded(tmp_path / "file") == loaded(path)


def test_both_spellings_of_a_degree_mean_the_same():
    switched = strategy_with(
        sharding=True,
        sharding_configs={"sharding_degree": 2, "stage": 3},
        tensor_parallel=True,
        tensor_parallel_configs={"tensor_parallel_degree": 4},
    )
    hybrid = strategy_with(hybrid_configs={"sharding_degree": 2, "mp_degree": 4}, sharding_configs={"stage": 3})
    assert read_strategy(switched) == read_strategy(hybrid) == (Recipe(sharding=2, tensor=4), None)
    assert read_strategy(strategy_with(sharding=True))[0].degrees(6) == Degrees(1, 6, 1, 6)
    switched.hybrid_configs["mp_degree"] = 2
    with pytest.raises(ValueError, match=r"mp_degree is 2, but .*tensor_parallel_degree is 4"):
        read_strategy(switched)


def test_amp_is_float16_with_loss_scaling_unless_it_says_bfloat16():
    recipe, _ = read_strategy(strategy_with(amp=True, amp_configs={"init_loss_scaling": 8}))
    assert (recipe.amp, recipe.loss_scaling) == ("float16", LossScaling(initial=8))
    assert read_strategy(strategy_with(amp=True, amp_configs={"use_pure_bf16": True}))[0].amp == "bfloat16"


def test_init_refuses_all_that_would_change_the_result_by_name():
    refused = strategy_with(pipeline_configs={"schedule_mode": "F-then-B"}, hybrid_configs={"sep_degree": 2})
    with pytest.raises(ValueError, match=r"(?s)(?=.*schedule_mode = .* another schedule)(?=.*sep_degree = 2)"):
        fleet.init(is_collective=True, strategy=refused)
    with pytest.raises(ValueError, match="number of stages is not given"):
        fleet.init(is_collective=True, strategy=strategy_with(pipeline=True))
    assert read_strategy(loaded(SAMPLES / "strategy_hybrid.prototxt"))[0].pipeline == 2
    with pytest.raises(ValueError, match="k_steps is 0, but it must be at least 1"):
        fleet.init(strategy=strategy_with(gradient_merge=True, gradient_merge_configs={"k_steps": 0}))


@pytest.mark.ranks(2, backend="spola")
def test_fields_without_effect_give_one_warning_in_all():
    strategy = strategy_with(nccl_comm_num=2, pipeline=False, gradient_merge_configs={"k_steps": 2})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fleet.init(is_collective=True, strategy=strategy)
        fleet.state.state().follow()
    assert len(caught) == (dist.get_rank() == 0)
    assert all(str(one.message).endswith(": nccl_comm_num, gradient_merge_configs.k_steps.") for one in caught)


@pytest.mark.ranks(2, backend="spola")
def test_ranks_with_different_strategies_all_raise():
    with pytest.raises(ValueError, match=r"expert: 1 on rank 0, 2 on rank 1"):
        fleet.init(is_collective=True, strategy=strategy_with(hybrid_configs={"ep_degree": 1 + dist.get_rank()}))


@pytest.mark.parametrize(
    ("ranks", "degrees", "message"),
    [
        (4, {"expert": 3}, "expert-parallel size is 3, but it must divide the 4 ranks: use 1, 2, 4"),
        (2048, {"expert": 48}, "use 16, 32, 64, 128"),
        (6, {"tensor": 2, "sharding": 2}, "sharding size is 2, but it must divide 3, which .* use 1, 3"),
        (4, {"data": 4, "tensor": 2}, "data-parallel size is 4, .* use 2, or leave it out"),
        (1, {"tensor": 0}, "tensor-parallel size is 0"),
    ],
)
def test_degrees_that_do_not_fit_the_world_are_refused_with_the_nearest_that_do(ranks, degrees, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**degrees).degrees(ranks)
