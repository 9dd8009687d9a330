import errno
import warnings

import pytest
import torch
import torch.distributed as dist

import spola
from spola import _core
from spola.group import hosts
from spola.group.team import team_of


@pytest.mark.ranks("abac")
def test_ranks_are_parted_by_host():
    assert hosts.connect(team_of(dist.group.WORLD)).members == [[0, 2], [1], [3]]


@pytest.mark.ranks(2)
def test_other_protocol_is_refused_with_both_named():
    ours = _core.PROTOCOL
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_core, "PROTOCOL", ours + dist.get_rank())
        with pytest.raises(spola.PeerError, match=f"Rank 0 .* protocol {ours}, but rank 1 speaks protocol {ours + 1}"):
            spola.Window(8)


def refuse(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("missing", ["_attach", "_machine"])
def test_rank_without_an_ability_falls_back_to_the_network_and_says_so_once(missing):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default")
        if dist.get_rank() == 1:
            patch.setattr(hosts, missing, refuse)
        assert hosts.connect(team_of(dist.group.WORLD)).members == [[0, 2], [1]]
        with spola.Window(3) as window:
            window.transfer((peer, torch.tensor(dist.get_rank() + 1).byte(), dist.get_rank()) for peer in range(3))
    assert window.memory.tolist() == [1, 2, 3]
    assert sum("separate hosts" in str(warning.message) for warning in said) == (dist.get_rank() == 1)
