"""Flat buffers in which gradients are summed over the ranks that hold copies of their parameters."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spola.compat.dtensor import like, values

BUCKET_BYTES = 25 << 20


class Bucket:
    """Its members' gradients become views of one buffer, so they take no memory twice."""

    def __init__(self, members: list[nn.Parameter], group: dist.ProcessGroup) -> None:
        self._group = group
        parts = [values(member).detach() for member in members]
        self._flat = parts[0].new_zeros(sum(part.numel() for part in parts))
        self._views: dict[nn.Parameter, Tensor] = {}
        for member, part, piece in zip(members, parts, self._flat.split([p.numel() for p in parts]), strict=True):
            strides = torch.empty_like(part, device="meta").stride()  # A fused optimizer needs the parameter's.
            self._views[member] = like(member, piece.as_strided(part.shape, strides))
        self.members = members
        self.awaited = set(members)
        """The members for which this backward pass has yet to give a gradient."""
        self._work: dist.Work | None = None

    def take(self, member: nn.Parameter) -> None:
        view = self._views[member]
        if member.grad is None:
            values(view).zero_()
        elif member.grad is not view:
            values(view).copy_(values(member.grad).to_dense())
        member.grad = view
        self.awaited.discard(member)

    def start(self, *, in_background: bool) -> None:
        for member in list(self.awaited):
            self.take(member)
        self._work = dist.all_reduce(self._flat, group=self._group, async_op=in_background)

    def wait(self) -> None:
        work, self._work, self.awaited = self._work, None, set(self.members)
        if work is not None:
            work.wait()


def fill_buckets(parameters: Iterable[tuple[nn.Parameter, dist.ProcessGroup]]) -> list[Bucket]:
    """Takes parameters in the order in which backward reaches them, and gives buckets in the order they fill up."""
    filling: dict[tuple[dist.ProcessGroup, torch.dtype], tuple[list[nn.Parameter], int]] = {}
    buckets = []
    for parameter, group in parameters:
        members, size = filling.pop((group, parameter.dtype), ([], 0))
        members.append(parameter)
        if (size := size + values(parameter).nbytes) >= BUCKET_BYTES:
            buckets.append(Bucket(members, group))
        else:
            filling[group, parameter.dtype] = members, size
    return buckets + [Bucket(members, group) for (group, _), (members, _) in filling.items()]
