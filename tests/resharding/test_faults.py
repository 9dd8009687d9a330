"""A fault on one rank raises on all, with both values, and leaves the group in working order."""

import itertools
import os
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard

import spola
from spola import Layout, plan_reshard, reshard, reshard_into
from spola.resharding.runtime import handshake
from tests.ranks import Ranks
from tests.resharding.cases import messages, numbered
from tests.resharding.test_reshard import LINE, mesh_of, on_four_ranks, spread, wrap

ROWS, COLUMNS = Layout(LINE, [Shard(0)]), Layout(LINE, [Shard(1)])


@contextmanager
def refused(message):
    with pytest.raises(ValueError, match=message):
        yield
    whole, rank = numbered((4, 8)), dist.get_rank()
    assert torch.equal(plan_reshard((4, 8), ROWS, COLUMNS).run(whole.chunk(4)[rank]), whole.chunk(4, 1)[rank])


def unless_rank(rank, usual, odd):
    return odd if dist.get_rank() == rank else usual


@on_four_ranks
def test_a_local_shard_of_the_wrong_size():
    local = torch.ones(unless_rank(2, (1, 8), (2, 8)))
    message = r"rank 2 has the shape \[2, 8\], but its shard of a \[4, 8\] tensor .* has the shape \[1, 8\]"
    with refused(message):
        plan_reshard((4, 8), ROWS, COLUMNS).run(local)
    with refused(message):
        reshard(wrap(local, LINE, [Shard(0)], (4, 8)), mesh_of(LINE), [Replicate()])
    with refused(r"rank 3 has the shape \[1, 8\].* has the shape \[0\]"):
        plan_reshard((3, 8), Layout([0, 1, 2], [Shard(0)]), COLUMNS).run(torch.ones(1, 8))


@on_four_ranks
def test_a_mesh_with_an_unknown_rank():
    with refused("unknown rank 7.*ranks 0 to 3"):
        plan_reshard((4, 8), ROWS, unless_rank(1, COLUMNS, Layout([0, 7], [Shard(1)]))).run(torch.ones(1, 8))


@on_four_ranks
def test_a_placement_that_does_not_fit():
    x = spread(numbered((4, 8)), LINE, [Shard(0)])
    for odd, message in (
        ([Shard(2)], r"dimension 2.*\[4, 8\] has 2"),
        ([], "0 placements.*needs 1"),
        (Shard(0), "list"),
        ([[Shard(0)]], "list"),
    ):
        with refused(message):
            reshard(x, mesh_of(LINE), unless_rank(0, [Shard(1)], odd))


@on_four_ranks
@pytest.mark.parametrize("fan_out", [16, 2])
def test_ranks_that_disagree_on_the_plan(fan_out):
    x, mesh = spread(numbered((4, 8)), LINE, [Shard(0)]), mesh_of(LINE)
    with mock.patch.object(handshake, "FAN_OUT", fan_out):
        reshard(x, mesh, [Shard(1)])
        with refused(r"the target: rank 0 has .*Shard\(dim=1\).*, but rank 3 has .*Replicate"):
            reshard(x, mesh, unless_rank(3, [Shard(-1)], [Replicate()]))
        with refused(r"the shape: rank 0 has \[4, 8\], but rank 1 has \[4, 9\]"):
            reshard(spread(numbered(unless_rank(1, (4, 8), (4, 9))), LINE, [Shard(0)]), mesh, [Shard(1)])
        with refused("the dtype: rank 0 has torch.float32, but rank 2 has torch.int32"):
            reshard(x.to(unless_rank(2, torch.float32, torch.int32)), mesh, [Shard(1)])
        with refused("scratch_bytes: rank 0 has 999, but rank 1 has 1000"):
            reshard(x, mesh, [Shard(1)], scratch_bytes=unless_rank(0, 1000, 999))


@on_four_ranks
def test_ranks_that_disagree_on_who_takes_part():
    for odd, forgotten in itertools.permutations(LINE, 2):
        source = Layout([odd], [Replicate()])
        others = [rank for rank in LINE if rank != forgotten]
        plan = plan_reshard((4,), source, Layout(unless_rank(odd, LINE, others), [Replicate()]))
        with refused(rf"disagree on the target: .*rank {odd} has Layout\({re.escape(str(others))}"):
            plan.run(torch.ones(source.local_shape((4,), dist.get_rank())))


@on_four_ranks
def test_plans_that_send_nothing_are_compared_on_first_use_or_on_request():
    x, mesh = spread(numbered((5, 11)), LINE, [Replicate()]), mesh_of(LINE)
    odd = unless_rank(1, [Shard(0)], [Shard(1)])
    with refused("disagree on the target"):
        reshard(x, mesh, odd)
    for placement in (Shard(0), Shard(1)):
        reshard(x, mesh, [placement])
    with refused("disagree on the target"):
        reshard(x, mesh, odd, check=True)


@on_four_ranks
def test_a_difference_among_repeated_plans_that_send_nothing_stops_the_next_call():
    mesh, whole = mesh_of(LINE), numbered((7, 11))
    x, rows = spread(whole, LINE, [Replicate()]), spread(whole, LINE, [Shard(0)])
    for placement in (Shard(0), Shard(1)):
        reshard(x, mesh, [placement])
    reshard(x, mesh, unless_rank(1, [Shard(0)], [Shard(1)]))
    reshard(x, mesh, [Shard(0)])
    with refused("earlier calls that only sliced local tensors: rank 0 has 2 .* rank 1 has 2 "):
        reshard_into({"x": x}, {"x": rows})
    # Rank 2 is a call ahead, and would otherwise mix its second tensor into the others' first.
    if dist.get_rank() == 2:
        reshard(x, mesh, [Shard(1)])
    with refused(r"rank 0 has none, but rank 2 has 1 .*\[7, 11\] of torch.float.* to .*Shard\(dim=1\)"):
        reshard(unless_rank(2, rows, -rows), mesh, [Shard(1)])


@on_four_ranks
def test_an_argument_of_the_wrong_kind_on_one_rank():
    x, mesh = spread(numbered((4, 8)), LINE, [Shard(0)]), mesh_of(LINE)
    with refused("was given a Tensor and a DeviceMesh"):
        reshard(unless_rank(1, x, x.to_local()), mesh, [Shard(1)])
    with refused("was given a DTensor and a list"):
        reshard(x, unless_rank(3, mesh, list(LINE)), [Shard(1)])
    with refused("meta device"):
        reshard(unless_rank(2, x, wrap(x.to_local(), LINE, [Shard(0)], x.shape).to("meta")), mesh, [Shard(1)])
    with refused("two dicts, but was given a Linear and a dict"):
        reshard_into(torch.nn.Linear(1, 1), {})
    for odd in (None, x):
        with refused(f"plain local tensor, but was given a {type(odd).__name__}"):
            plan_reshard((4, 8), ROWS, COLUMNS).run(unless_rank(0, x.to_local(), odd))


@on_four_ranks
def test_without_the_check_only_data_travels():
    whole = numbered((4, 8))
    x = spread(whole, LINE, [Shard(0)])
    with messages() as sizes:
        assert torch.equal(reshard(x, mesh_of(LINE), [Replicate()], check=False).to_local(), whole)
    assert set(sizes) <= {whole.nbytes // 4}
    with messages() as sizes:
        reshard(x, mesh_of(LINE), [Replicate()])
    assert set(sizes) - {whole.nbytes // 4}


@on_four_ranks
def test_arguments_that_cannot_work():
    mesh = mesh_of(LINE)
    with refused("takes a DTensor and a DeviceMesh, but was given a Tensor"):
        reshard(torch.ones(4), mesh, [Shard(0)])
    with refused("scratch_bytes is 0.*256"):
        reshard(spread(numbered((4,)), LINE, [Shard(0)]), mesh, [Replicate()], scratch_bytes=0)
    for reduction, dtype in (("avg", torch.int64), ("max", torch.complex64), ("sum", torch.float8_e4m3fn)):
        with refused(f"a reduction that {dtype} does not have"):
            reshard(wrap(torch.ones(4).to(dtype), LINE, [Partial(reduction)], (4,)), mesh, [Shard(0)])


@on_four_ranks
def test_state_dicts_that_do_not_match_are_left_as_they_were():
    sources = {key: spread(numbered((4, 8)), LINE, [Shard(0)]) for key in "ab"}
    targets = {key: spread(torch.zeros(4, 8), LINE, [Shard(1)]) for key in "ab"}
    odd_targets = {
        "'b': targets has no such tensor": {"a": targets["a"]},
        "'b': the source is a DTensor and the target a Tensor": targets | {"b": torch.zeros(4, 8)},
        r"'b': .* \[4, 8\], but the target has \[8, 4\]": targets | {"b": targets["b"].t()},
        "'b': A tensor is on the meta device": targets | {"b": targets["b"].to("meta")},
        r"'b': .* rank 1 has the shape \[4, 3\]": targets | {"b": wrap(torch.ones(4, 3), LINE, [Shard(1)], (4, 8))},
        "the key 'b': rank 0 has .*float32, but rank 1 has .*float16": targets | {"b": targets["b"].half()},
    }
    for message, odd in odd_targets.items():
        with refused(message):
            reshard_into(unless_rank(1, targets, odd), sources)
    with refused("the key 'b': rank 0 has .*, but rank 2 has none"):
        reshard_into(*unless_rank(2, (targets, sources), ({"a": targets["a"]}, {"a": sources["a"]})))
    assert not any(tensor.to_local().any() for tensor in targets.values())


def run_unless_last():
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    plan_reshard((2, 2), Layout([0, 1], [Shard(0)]), Layout([0, 1], [Shard(1)])).run(torch.ones(1, 2))


@pytest.mark.parametrize("backend", ["gloo", "spola"])
def test_a_dead_peer_is_a_peer_error(backend):
    with Ranks(2, backend, timeout=10) as ranks:
        failure, _ = ranks.attempt(run_unless_last)
    assert issubclass(failure.kind, spola.PeerError)
    assert "ranks [1]" in failure.message or "ank 1" in failure.message
