"""The parameters that several pipeline stages hold, such as an embedding that is tied to the head."""

from collections.abc import Container, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spola.compat.dtensor import values
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut
from spola.parallel.weights.given import copy_from_first_rank


class SharedParameters:
    """Each holder gets the sum of all their gradients, and so takes the same step."""

    def __init__(self, model: nn.Module, mesh: Mesh, cuts: Mapping[str, Cut]) -> None:
        self._device, self._is_summed = mesh.device, False
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._groups: dict[dist.ProcessGroup, list[nn.Parameter]] = {}
        self.copies: set[Tensor] = set()
        """Those that an earlier stage holds too."""
        shared = [(p, cuts[name]) for name, p in model.named_parameters() if len(cuts[name].stages) > 1]
        for parameter, cut in sorted(shared, key=lambda pair: len(pair[1].stages)):  # One order of groups on all.
            if not cut.is_absent and mesh.column is not None:
                group = mesh.column.ends if len(cut.stages) == 2 else mesh.column.down
                assert group is not None
                self._groups.setdefault(group, []).append(parameter)
                self.copies.update([parameter] if mesh.stage else [])

    def align(self, names: Container[str]) -> None:
        """Gives all holders the first one's values of the parameters that are named. Collective."""
        for group, parameters in self._groups.items():
            parts = [values(parameter.detach()) for parameter in parameters if self._names[parameter] in names]
            copy_from_first_rank(parts, group, self._device)

    @torch.no_grad()
    def reopen(self) -> None:
        """Before a backward pass. What is left of earlier ones will be summed once more, so this undoes that."""
        for group, parameters in self._trained() if self._is_summed else ():
            for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
                values(gradient).div_(group.size())
        self._is_summed = False

    @torch.no_grad()
    def sum(self) -> None:
        """Collective. A parameter that no stage has used keeps a gradient of None."""
        for group, parameters in () if self._is_summed else self._trained():
            users = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
            dist.all_reduce(users, group=group)
            for parameter in (parameter for parameter, count in zip(parameters, users, strict=True) if count):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
                dist.all_reduce(values(parameter.grad), group=group)
        self._is_summed = True

    def _trained(self) -> Iterator[tuple[dist.ProcessGroup, list[nn.Parameter]]]:
        for group, parameters in self._groups.items():
            if trained := [parameter for parameter in parameters if parameter.requires_grad]:
                yield group, trained
