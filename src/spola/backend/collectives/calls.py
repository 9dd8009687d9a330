"""torch's collectives, each checked and turned into a job for an engine."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from spola import _core
from spola.backend.collectives.call_queue import Job
from spola.backend.collectives.engine import NOTHING, Engine, Reduction, reduction_for
from spola.backend.collectives.staging import Staging
from spola.group.team import Team, digest
from spola.memory.tensors import NAMES, Span, check_memory, describe, row_bytes, spans


def _sized(tensor: Tensor) -> str:
    """Ranks must agree on the number of elements, not on the shape."""
    return f"{NAMES[tensor.dtype]}[{tensor.numel()}]"


def _sized_parts(parts: Sequence[Tensor]) -> str:
    counts = [part.numel() for part in parts]
    if counts.count(counts[0]) == len(counts):
        return _sized(parts[0])
    text = str(counts)
    if len(text) > 200:
        text = f"{text[:180]}... #{digest(text)}]"
    return f"{NAMES[parts[0].dtype]} of sizes {text}"


@lru_cache(maxsize=1024)
def reducing(name: str, dtype: torch.dtype, count: int, op: int) -> tuple[str, Reduction]:
    """The text of a reducing call whose result has `count` elements, and its reduction."""
    reduction = reduction_for(dtype, op)
    return f"{name}({NAMES[dtype]}[{count}], {reduction.name})", reduction


def gathering(tensor: Tensor) -> str:
    return f"all_gather({_sized(tensor)})"


def exchanging(tensor: Tensor) -> str:
    return f"all_to_all({NAMES[tensor.dtype]})"


def terms(name: str, tensor: Tensor, op: int) -> tuple[str, _core.Reduction | None] | None:
    """For the fast path: a call's text and its reduction. None if it is refused, which the long way tells all."""
    if name in ("all_gather", "all_to_all"):
        return gathering(tensor) if name == "all_gather" else exchanging(tensor), None
    try:
        call, reduction = reducing(name, tensor.dtype, tensor.numel(), op)
    except ValueError:
        return None
    return call, reduction.kernel


class Collectives:
    """Each method stages its tensors, and raises `ValueError` on arguments that cannot be right whatever the other
    ranks pass. Its job is to run between the staging's `fill` and `deliver`."""

    def __init__(self, engine: Engine, team: Team) -> None:
        self._engine, self._rank, self._size, self._names = engine, team.rank, team.size, team.names

    def barrier(self, stage: Staging) -> Job:
        return partial(self._engine.barrier, "barrier()")

    def all_reduce(self, stage: Staging, tensor: Tensor, op: int) -> Job:
        call, reduction = reducing("all_reduce", tensor.dtype, tensor.numel(), op)
        if tensor.is_sparse and tensor.is_cpu:
            if reduction.name != "SUM":
                raise ValueError(f"a sparse all_reduce takes SUM, but got {reduction.name}")
            check_memory(tensor, written=False)
            stage.keep(tensor)
            return partial(self._sum_sparse, tensor.detach(), tensor)
        return partial(self._engine.all_reduce, call, reduction, stage(tensor, read=True, write=True))

    def reduce(self, stage: Staging, tensor: Tensor, op: int, root: int) -> Job:
        reduction = reduction_for(tensor.dtype, op)
        call = f"reduce({_sized(tensor)}, {reduction.name}, dst={self._name(root)})"
        inputs = self._only(root, stage(tensor, read=True, write=self._rank == root))
        return partial(self._engine.reduce_scatter, call, reduction, inputs, inputs[self._rank])

    def broadcast(self, stage: Staging, tensor: Tensor, root: int) -> Job:
        call = f"broadcast({_sized(tensor)}, src={self._name(root)})"
        outputs = self._only(root, stage(tensor, read=self._rank == root, write=self._rank != root))
        return partial(self._engine.all_gather, call, outputs[self._rank], outputs)

    def all_gather(self, stage: Staging, outputs: Sequence[Tensor], tensor: Tensor) -> Job:
        self._check_parts("tensor_list", outputs, tensor, outputs[self._rank : self._rank + 1])
        parts = [stage(output, write=True) for output in outputs]
        data = stage(tensor, read=True, in_place=parts[self._rank])
        return partial(self._engine.all_gather, f"all_gather({_sized_parts(outputs)})", data, parts)

    def all_gather_single(self, stage: Staging, output: Tensor, tensor: Tensor) -> Job:
        self._check_whole("output", output, tensor)
        whole = stage(output, write=True)
        parts = spans(whole[0], [whole[1] // self._size] * self._size)
        data = stage(tensor, read=True, in_place=parts[self._rank])
        return partial(self._engine.all_gather, gathering(tensor), data, parts)

    def reduce_scatter(self, stage: Staging, output: Tensor, inputs: Sequence[Tensor], op: int) -> Job:
        self._check_parts("input_list", inputs, output, inputs[self._rank : self._rank + 1])
        reduction = reduction_for(output.dtype, op)
        call, target = f"reduce_scatter({_sized_parts(inputs)}, {reduction.name})", stage(output, write=True)
        return partial(self._engine.reduce_scatter, call, reduction, self._sources(stage, inputs, target), target)

    def reduce_scatter_single(self, stage: Staging, output: Tensor, tensor: Tensor, op: int) -> Job:
        self._check_whole("input", tensor, output)
        call, reduction = reducing("reduce_scatter", output.dtype, output.numel(), op)
        target = stage(output, write=True)
        whole = stage(tensor, read=True, in_place=target, offset=self._rank * target[1])
        return partial(self._engine.reduce_scatter, call, reduction, spans(whole[0], [target[1]] * self._size), target)

    def gather(self, stage: Staging, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Job:
        if self._rank != root:
            return self._gather(stage, [NOTHING] * self._size, tensor, root)
        self._check_parts("gather_list", outputs, tensor, outputs)
        return self._gather(stage, [stage(output, write=True) for output in outputs], tensor, root)

    def gather_single(self, stage: Staging, output: Tensor, tensor: Tensor, root: int) -> Job:
        if self._rank != root:
            return self.gather(stage, [], tensor, root)
        self._check_whole("output", output, tensor)
        whole = stage(output, write=True)
        return self._gather(stage, spans(whole[0], [whole[1] // self._size] * self._size), tensor, root)

    def scatter(self, stage: Staging, output: Tensor, inputs: Sequence[Tensor], root: int) -> Job:
        call = f"scatter({_sized(output)}, src={self._name(root)})"
        if self._rank == root:
            self._check_parts("scatter_list", inputs, output, inputs)
        target = stage(output, write=True)
        parts = self._sources(stage, inputs, target) if self._rank == root else [NOTHING] * self._size
        return partial(self._engine.all_to_all, call, parts, self._only(root, target))

    def all_to_all(self, stage: Staging, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Job:
        self._check_parts("input_tensor_list", inputs, None)
        self._check_parts("output_tensor_list", outputs, inputs[0])
        targets = [stage(output, write=True) for output in outputs]
        sources = self._sources(stage, inputs, targets[self._rank])
        return partial(self._engine.all_to_all, exchanging(inputs[0]), sources, targets)

    def all_to_all_single(
        self, stage: Staging, output: Tensor, tensor: Tensor, received: list[int], sent: list[int], purpose: str = ""
    ) -> Job:
        if output.dtype != tensor.dtype:
            raise ValueError(f"the output is {describe(output)} and the input {describe(tensor)}; their types differ")
        target, source = stage(output, write=True), stage(tensor, read=True)
        sources = spans(source[0], self._split_bytes("input", tensor, sent))
        targets = spans(target[0], self._split_bytes("output", output, received))
        return partial(self._engine.all_to_all, exchanging(tensor) + purpose, sources, targets)

    def _gather(self, stage: Staging, parts: list[Span], tensor: Tensor, root: int) -> Job:
        call = f"gather({_sized(tensor)}, dst={self._name(root)})"
        data = stage(tensor, read=True, in_place=parts[self._rank])
        return partial(self._engine.all_to_all, call, self._only(root, data), parts)

    def _sources(self, stage: Staging, inputs: Sequence[Tensor], own_output: Span) -> list[Span]:
        """Stages an input for each rank. That for this rank may be the very output that it goes to."""
        return [
            stage(tensor, read=True, in_place=own_output if peer == self._rank else None)
            for peer, tensor in enumerate(inputs)
        ]

    def _sum_sparse(self, terms: Tensor, result: Tensor) -> None:
        """Every rank gathers all entries, and adds them up in the order of the ranks."""

        def gather(entries: Tensor, counts: list[int]) -> Tensor:
            stage, everyone = Staging(), entries.new_empty((sum(counts), *entries.shape[1:]))
            job = self.all_gather(stage, everyone.split(counts), entries)
            stage.fill()
            job()
            stage.deliver()
            return everyone

        ours = terms.coalesce()
        self._engine.barrier(f"all_reduce(sparse {describe(terms)}, SUM)")
        counts = gather(torch.tensor([len(ours.values())], device="cpu"), [1] * self._size).tolist()
        indices, values = gather(ours.indices().T, counts), gather(ours.values(), counts)
        total = torch.sparse_coo_tensor(indices.T, values, terms.shape, check_invariants=False).coalesce()
        with torch.no_grad():
            result.copy_(total)

    def _name(self, root: int) -> int:
        if not 0 <= root < self._size:
            raise ValueError(f"the root is {root}, but the group's ranks are 0 to {self._size - 1}")
        return self._names[root]

    def _only(self, rank: int, part: Span) -> list[Span]:
        return [part if peer == rank else NOTHING for peer in range(self._size)]

    def _check_parts(
        self, name: str, parts: Sequence[Tensor], like: Tensor | None, same: Sequence[Tensor] = ()
    ) -> None:
        """One part a rank, all of `like`'s type, and those in `same` of its size."""
        if len(parts) != self._size:
            raise ValueError(f"{name} has {len(parts)} tensors, but it needs one for each of the {self._size} ranks")
        like = parts[0] if like is None else like
        if odd := [*(p for p in parts if p.dtype != like.dtype), *(p for p in same if p.numel() != like.numel())]:
            raise ValueError(f"{name} holds {describe(odd[0])} where {describe(like)} is to go")

    def _check_whole(self, name: str, whole: Tensor, part: Tensor) -> None:
        if whole.dtype != part.dtype or whole.numel() != part.numel() * self._size:
            raise ValueError(f"the {name} is {describe(whole)}, but it must hold {self._size} times {describe(part)}")

    def _split_bytes(self, name: str, tensor: Tensor, splits: list[int]) -> list[int]:
        rows = tensor.shape[0] if tensor.ndim else 1
        counts = splits or [rows // self._size] * self._size
        if len(counts) != self._size or sum(counts) != rows or min(counts) < 0:
            how = f"as {splits}" if splits else "evenly"
            raise ValueError(f"the {name}, {describe(tensor)}, cannot be split {how} among {self._size} ranks")
        width = row_bytes(tensor)
        return [count * width for count in counts]
