"""Where a model and its values come from. Each source gives a rank only its own part of them."""

from collections.abc import Mapping
from typing import Protocol

from torch import nn

from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut


class Source(Protocol):
    def outline(self) -> nn.Module:
        """The whole model, which need not have values."""

    def fill(self, model: nn.Module, cuts: Mapping[str, Cut], mesh: Mesh) -> None:
        """Gives the outline its values, the same on all ranks that hold them. It may cut parameters. Collective."""
