"""Parameters that a tensor plan leaves out, though each peer uses them on its own heads alone."""

import copy

import pytest
import torch
from torch import nn

from spola import fleet
from tests.fleet.loops import VOCABULARY, assert_same, batch, start, summed_loss

pytestmark = pytest.mark.ranks(2, backend="spola")


class Heads(nn.Module):
    tp_plan = {"up": "colwise", "down": "rowwise"}  # noqa: RUF012

    def __init__(self, gated=False):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(VOCABULARY, 8), nn.Linear(8, 12), nn.Linear(12, VOCABULARY)
        self.norm, self.gain, self.gated = nn.LayerNorm(3), nn.Parameter(torch.tensor(0.7)), gated

    def forward(self, tokens):
        x = self.embed(tokens)
        heads = self.norm(self.up(x).unflatten(-1, (-1, 3))).flatten(-2) * self.gain
        return self.down(heads * x[..., :1] if self.gated else heads)


def test_a_norm_over_each_head_gets_its_whole_gradient_in_each_pass():
    start(mp=2)
    torch.manual_seed(0)
    plain = Heads()
    model = fleet.distributed_model(copy.deepcopy(plain))
    for step in range(2):
        for one in (plain, model):
            summed_loss(one, *batch(step, 2)).backward()
        assert_same(model, plain)


def test_whole_activations_in_a_part_are_refused():
    start(mp=2)
    model = fleet.distributed_model(Heads(gated=True))
    with pytest.raises(ValueError, match="cuts down by rows, but a part of its input comes from whole activations"):
        summed_loss(model, *batch(0, 2))
