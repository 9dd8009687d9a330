"""Makes each backward pass of a distributed model leave the gradients that one process would have."""

import weakref
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spola.compat.autograd import at_end_of_backward, fills_grad, in_backward
from spola.compat.dtensor import like, values
from spola.compat.tensors import multiply_each, tree_leaves
from spola.parallel.apply.sharding import Sharding
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut
from spola.tracing import traced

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


class Gradients:
    """Hooks into a model, so that backward ends with `factor` times the sum of the data ranks' gradients.

    Buckets are summed as they fill, while backward goes on. `.grad` is the only state that counts, so it may be
    cleared in any of torch's ways. A parameter that no rank has used keeps a gradient of None.
    """

    def __init__(
        self, model: nn.Module, mesh: Mesh, cuts: Mapping[str, Cut], factor: float, sharding: Sharding | None
    ) -> None:
        self.sync = True
        """False lets backward passes add to this rank's own gradients, until one runs with True."""
        self.passes = 0
        """How many backward passes have begun."""
        self.parameters = dict.fromkeys(model.parameters())
        self._mesh, self._factor, self._sharding = mesh, factor, sharding
        sharded: Collection[Tensor] = () if sharding is None else sharding.parameters
        self._copies = {p: _copies(cuts[name], mesh) for name, p in model.named_parameters() if p not in sharded}
        self._signature: list[tuple[bool, torch.dtype]] = []
        self._hooked: set[Tensor] = set()
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[Tensor, int] = {}
        self._started = 0
        self._used: set[Tensor] = set()
        self._held: dict[Tensor, Tensor] = {}
        self._running, self._summed = False, True
        if sharding is not None:
            sharding.on_gradient = self._on_gradient
        self._prepare()
        self._model = weakref.ref(model)
        model.register_forward_hook(self._after_forward)

    def __deepcopy__(self, _memo: object) -> "Gradients":
        """A copy of the model, such as a moving average, runs in the same layout but is not trained."""
        return self

    def hold(self, parameters: Iterable[nn.Parameter]) -> None:
        """Puts gradients out of the reach of `zero_grad`, until the next backward pass or `settle`."""
        for parameter in parameters:
            if parameter.grad is not None:
                self._held[parameter], parameter.grad = parameter.grad, None

    def settle(self) -> None:
        """Readies the model for an update."""
        self._give_back()
        if not self._summed and self._mesh.degrees.ranks > 1:
            raise RuntimeError(
                "The gradients have not been summed over the ranks, as the step that ends a gradient merge came "
                "without a backward pass of its own. Call backward before every step."
            )
        if self._sharding is not None:
            self._sharding.reshard()

    def _give_back(self) -> None:
        while self._held:
            parameter, gradient = self._held.popitem()
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def _prepare(self) -> None:
        """Follows parameters that have been frozen, thawed or cast."""
        signature = [(parameter.requires_grad, parameter.dtype) for parameter in self.parameters]
        if signature == self._signature:
            return
        self._signature = signature
        trained = [parameter for parameter in reversed(self._copies) if parameter.requires_grad]
        self._buckets = fill_buckets((p, group) for p in trained if (group := self._copies[p]) is not None)
        self._bucket_of = {member: index for index, bucket in enumerate(self._buckets) for member in bucket.members}
        for parameter in set(trained) - self._hooked:
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
            parameter.register_hook(self._begin)  # Should the loss reach it by another way than the model's results.
            self._hooked.add(parameter)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, module: nn.Module, _args: object, output: Any) -> None:
        if not torch.is_grad_enabled() or in_backward() or module is not self._model():
            return
        if self._running:  # The last backward pass raised.
            self._running, self._started = False, 0
            for bucket in self._buckets:
                bucket.wait()
        self._prepare()
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(self._on_result)

    def _on_result(self, _gradient: Tensor) -> None:
        """Beginning here ties the end to the outermost backward pass, even under reentrant checkpoints."""
        if fills_grad():
            self._begin()

    def _begin(self, _gradient: Tensor | None = None) -> None:
        if self._running:
            return
        self._running, self.passes = True, self.passes + 1
        at_end_of_backward(partial(at_end_of_backward, self._end))  # After FSDP2's own, whenever that is queued.
        self._give_back()
        if self._sharding is not None:
            self._sharding.set_sync(self.sync)
        if self._summed:
            # What is left of earlier passes will be summed and scaled once more, so this undoes that beforehand.
            self._used = {parameter for parameter in self.parameters if parameter.grad is not None}
            for parameter, group in self._copies.items() if self._used else ():
                scale_gradients([parameter], 1 / (self._factor * (1 if group is None else group.size())))
            self._summed = False

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        self._begin()
        self._used.add(parameter)
        if not self.sync or (index := self._bucket_of.get(parameter)) is None:
            return
        if index < self._started:
            raise RuntimeError(
                f"A parameter of shape {list(parameter.shape)} got a second gradient in one backward pass, as weights "
                "shared by reentrant checkpoints do. Use use_reentrant=False, or the strategy's recompute."
            )
        with torch.no_grad():
            self._buckets[index].take(parameter)
        # In one order on every rank. The last bucket has nothing left to overlap with.
        while self._started < len(self._buckets) - 1 and not self._buckets[self._started].awaited:
            self._buckets[self._started].start(in_background=True)
            self._started += 1

    @traced("gradient sync")
    @torch.no_grad()
    def _end(self) -> None:
        started, self._started, self._running = self._started, 0, False
        if not self.sync:
            return
        for bucket in self._buckets[started:]:
            bucket.start(in_background=False)
        for bucket in self._buckets:
            bucket.wait()
        self._summed = True
        if self._mesh.degrees.ranks > 1:
            self._agree_on_unused()
            scale_gradients([parameter for parameter in self._copies if parameter.requires_grad], self._factor)

    def _agree_on_unused(self) -> None:
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        users = torch.ones(len(trained), dtype=torch.int32, device=self._mesh.device)
        if unused := [index for index, parameter in enumerate(trained) if parameter not in self._used]:
            users[unused] = 0
        self._mesh.sum_all(users)
        for index, count in zip(unused, users[unused].tolist() if unused else [], strict=True):
            if count == 0:
                trained[index].grad = None
            elif trained[index].grad is None:
                trained[index].grad = torch.zeros_like(trained[index])


def _copies(cut: Cut, mesh: Mesh) -> dist.ProcessGroup | None:
    """The ranks whose gradients of a parameter add up to the whole, if there are several."""
    if mesh.experts is None:
        return None
    if cut.expert and mesh.degrees.expert > 1:  # Its gradient already covers every token of its expert group.
        return mesh.experts.get_group("replica") if mesh.experts.ndim > 1 else None
    group = mesh.team.group() if cut.expert or cut.partial else mesh.data
    return group if group is not None and group.size() > 1 else None


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if abs(factor - 1) > 1e-12 and (gradients := [values(p.grad) for p in parameters if p.grad is not None]):
        multiply_each(gradients, factor)
