"""Makes each backward pass of a distributed model leave the gradients that one process would have."""

import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spola.compat.autograd import at_end_of_backward, fills_grad, in_backward
from spola.compat.dtensor import like, values
from spola.compat.tensors import multiply_each, tree_leaves
from spola.kernels.grouped.accumulation import accumulating_into
from spola.parallel.apply.sharding import Sharding
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut
from spola.parallel.step.shared import SharedParameters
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
    """Hooks into a model, so that backward ends with the sum of the ranks' gradients, each times its one of `factors`.

    Buckets are summed as they fill, while backward goes on. `.grad` is the only state that counts, so it may be
    cleared in any of torch's ways. A parameter that no rank has used keeps a gradient of None.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        cuts: Mapping[str, Cut],
        factors: Mapping[str, float],
        sharding: Sharding | None,
    ) -> None:
        self.sync = True
        """False lets backward passes add to this rank's own gradients, until one runs with True."""
        self.overlaps = True
        """False leaves all buckets until backward has ended."""
        self.fuses_accumulation = False
        """True lets kernels add to `.grad` themselves, which hides those gradients from a user's hooks."""
        self.passes = 0
        """How many backward passes have begun."""
        self.parameters = dict.fromkeys(model.parameters())
        self._mesh, self._sharding = mesh, sharding
        self._factors = {parameter: factors[name] for name, parameter in model.named_parameters()}
        sharded: Collection[Tensor] = () if sharding is None else sharding.parameters
        whole = ((p, cuts[name]) for name, p in model.named_parameters() if p not in sharded)
        self._copies = {parameter: _copies(cut, mesh) for parameter, cut in whole if not cut.is_absent}
        self._fusable = [p for name, p in model.named_parameters() if not _may_be_summed_in_backward(cuts[name])]
        self.shared = SharedParameters(model, mesh, cuts)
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

    def accumulating(self) -> AbstractContextManager[None]:
        """Around a backward pass. One that syncs needs autograd's hooks to start its buckets, as FSDP2 always does."""
        fuses = self.fuses_accumulation and not self.sync and self._sharding is None
        return accumulating_into(self._fusable if fuses else ())

    def hold(self, parameters: Iterable[nn.Parameter]) -> None:
        """Puts gradients out of the reach of `zero_grad`, until the next backward pass or `settle`."""
        for parameter in parameters:
            if parameter.grad is not None:
                self._held[parameter], parameter.grad = parameter.grad, None

    def sum_now(self) -> None:
        """Makes `.grad` the sum so far over all ranks, within a gradient merge. Later passes add to it. Collective."""
        self._give_back()
        if not self._summed:
            sync, self.sync = self.sync, True
            if self._sharding is not None:
                self._sharding.sum_now()
            self._end()
            self.sync = sync
        self.shared.sum()

    def reopen_stages(self) -> None:
        """Before the backward passes of a pipeline, which end with `sum_stages` if they `sync`."""
        self._give_back()
        self.shared.reopen()

    def sum_stages(self) -> None:
        self.shared.sum()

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
        for parameter in {one for one in self.parameters if one.requires_grad} - self._hooked:
            parameter.register_hook(partial(self._on_arrival, parameter))
            self._hooked.add(parameter)

    def _on_arrival(self, parameter: nn.Parameter, gradient: Tensor | None) -> Tensor | None:
        """A loss may reach a parameter by another way than the model's results, as a penalty does."""
        if fills_grad():
            self._begin()
            self._used.add(parameter)
        if (
            isinstance(parameter, DTensor)
            and isinstance(gradient, DTensor)
            and gradient.placements != parameter.placements
        ):
            return gradient.redistribute(placements=parameter.placements)  # DTensor's operations choose their own.
        return None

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

    def _begin(self) -> None:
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
                scale_gradients([parameter], 1 / (self._factors[parameter] * (1 if group is None else group.size())))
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
        while self.overlaps and self._started < len(self._buckets) - 1 and not self._buckets[self._started].awaited:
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
            for factor in set(self._factors.values()):
                scale_gradients([p for p in self._copies if p.requires_grad and self._factors[p] == factor], factor)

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


def held_by_earlier_stages(models: Iterable[Gradients]) -> set[Tensor]:
    return {parameter for model in models for parameter in model.shared.copies}


def _may_be_summed_in_backward(cut: Cut) -> bool:
    """By `PartialGradients`, whose hooks see only what goes through autograd."""
    return cut.degrees.tensor > 1 and cut.inner is None and not cut.expert and not cut.partial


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
