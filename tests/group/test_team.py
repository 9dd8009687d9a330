import gc
import pickle
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spola
from spola import fleet
from spola.group.team import NOTE_BYTES, Team, team_of, write_note

everywhere = pytest.mark.ranks("aab", backend="spola")


@everywhere
@pytest.mark.ranks(3)
@pytest.mark.parametrize("lengths", [(0, 1, 2), (502, 503, 504), (0, 100_000, 3)])
def test_values_of_any_size_reach_every_rank(lengths):
    values = [{"k": "#" * length} for length in lengths]
    assert team_of().gather(values[dist.get_rank()]) == values
    assert team_of().gather("é\udc80 ") == ["é\udc80 "] * 3
    assert Team().gather(values) == [values]


@everywhere
def test_terms_that_differ_only_far_from_their_start_are_refused_and_named():
    rank, long = dist.get_rank(), "x" * 5000
    team_of().agree("f", dict(sorted({"a": long, "b": 1}.items(), reverse=bool(rank))))
    with pytest.raises(
        spola.PeerError, match=r"b: \.\.\.x{100}0 on rank 0, \.\.\.x{100}1 on rank 2\nMend it"
    ) as caught:
        team_of().agree("f", {"a": 1, "b": f"{long}{rank // 2}"}, "Mend it.")
    assert "a:" not in str(caught.value)
    with pytest.raises(ValueError, match="Rank 0 called f, but rank 1 called g"):
        team_of().agree("fgf"[rank])


def test_notes_differ_wherever_their_texts_do():
    notes = {write_note("é" * length + end) for length in (250, 255, 256, 5000) for end in "ab"}
    assert [len(note) for note in notes] == [NOTE_BYTES] * 8


@pytest.mark.ranks(2, backend="spola")
def test_fleet_refuses_strategies_that_differ_after_many_recompute_names():
    strategy = fleet.DistributedStrategy()
    strategy.recompute = strategy.gradient_merge = True
    strategy.recompute_configs = {"checkpoints": [f"model.layers.{number}.mlp" for number in range(24)]}
    strategy.gradient_merge_configs = {"k_steps": 2 + dist.get_rank()}
    with pytest.raises(ValueError, match="merge_steps: 2 on rank 0, 3 on rank 1"):
        fleet.init(is_collective=True, strategy=strategy)


@everywhere
def test_one_ranks_error_is_raised_on_all_in_its_own_kind_or_the_last():
    cases = [(KeyError("k"), LookupError, "On rank 1: 'k'"), (TypeError("t"), OSError, "On rank 1: TypeError: t")]
    for error, kind, message in cases:
        with pytest.raises(kind, match=f"^{message}$"), team_of().together((LookupError, OSError)):
            mock.Mock(side_effect=error if dist.get_rank() == 1 else None)()
    with team_of().together() as said:
        said.append(dist.get_rank())
    assert said == [0, 1, 2]


@pytest.mark.ranks(2)
def test_checkpoints_pass_no_pickles_between_ranks(tmp_path):
    model, refuse = torch.nn.Linear(2, 2), mock.Mock(side_effect=AssertionError("pickled"))
    torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[(model.weight, model.bias)[dist.get_rank()]]["own"] = torch.ones(3)  # As a sharded optimizer.
    with (
        mock.patch.multiple(pickle, load=refuse, loads=refuse, Unpickler=refuse),
        mock.patch.multiple(dist.distributed_c10d, _pickler=refuse, _unpickler=refuse),
    ):
        spola.save_checkpoint(tmp_path, model, optimizer, {"step": 1})
        assert spola.load_checkpoint(tmp_path, model, optimizer) == {"step": 1}
    assert len(optimizer.state) == 2


@pytest.mark.ranks(2, backend="spola")
def test_a_group_has_one_team_which_follows_its_timeout_and_does_not_keep_it():
    team = team_of(group := dist.new_group())
    group.set_timeout(timedelta(seconds=7))
    assert (team_of(group), team.timeout()) == (team, 7)
    spola.Exchange(2, group)
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    gc.collect()
    assert group() is None


@pytest.mark.ranks(2, backend="spola")
def test_all_wait_for_the_first_rank_past_the_timeout_and_get_its_result_or_error():
    team, beats = team_of(group := dist.new_group()), []
    group.set_timeout(timedelta(seconds=1.5))
    assert team.by_first(lambda: time.sleep(2) or dist.get_rank(), lambda: beats.append(1)) == 0
    assert bool(beats) == bool(dist.get_rank())
    with pytest.raises(spola.PeerError if dist.get_rank() else ZeroDivisionError, match="division by zero"):
        team.by_first(lambda: 1 / 0)
    assert team.by_first(list) == []
