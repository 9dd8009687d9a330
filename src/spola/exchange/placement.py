"""Which rank holds which experts. Pure."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

Held = list[list[int]]
"""For each rank, the ids of the experts that it holds, ascending."""


def deal(num_experts: int, ranks: int) -> Held:
    """Experts as `torch.chunk` parts them, so that their weights are plain `Shard(0)` DTensors."""
    share = -(-num_experts // ranks)
    return [list(range(num_experts)[rank * share : (rank + 1) * share]) for rank in range(ranks)]


def read_placement(placement: Iterable[Iterable[int]]) -> Held | None:
    """A caller's lists, tensors or ranges as plain lists. None if they are anything else."""
    try:
        return [sorted(map(operator.index, ids)) for ids in placement]
    except TypeError:
        return None


@dataclass(frozen=True)
class Placement:
    num_experts: int
    shared_experts: int
    held: Held

    @classmethod
    def of(cls, num_experts: int, shared_experts: int, ranks: int, held: Held | None) -> "Placement":
        """Checks `held`, or gives the default in its place."""
        every = range(num_experts + shared_experts)
        if held is None:
            return cls(num_experts, shared_experts, [[*ids, *every[num_experts:]] for ids in deal(num_experts, ranks)])
        if len(held) != ranks:
            raise ValueError(f"placement has {len(held)} lists, but it needs one for each of the {ranks} ranks.")
        for rank, ids in enumerate(held):
            for before, expert in zip([None, *ids], ids, strict=False):
                if expert not in every:
                    raise ValueError(f"placement gives rank {rank} expert {expert}, but the ids are 0 to {every[-1]}.")
                if expert == before:
                    raise ValueError(f"placement gives rank {rank} expert {expert} twice; a rank holds one copy.")
        if missing := sorted(set(every).difference(*held)):
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            shared = f" Shared experts have the ids from {num_experts} on." if missing[-1] >= num_experts else ""
            raise ValueError(f"placement leaves out expert {missing[0]}{more}; each needs a rank.{shared}")
        return cls(num_experts, shared_experts, held)

    def copies(self, source: int) -> list[list[tuple[int, int]]]:
        """For each id, the copies (rank, position among its experts) that take turns at the tokens of rank `source`.

        Token t goes to `copies[id][t % len(copies[id])]`.
        """
        copies: list[list[tuple[int, int]]] = [[] for _ in range(self.num_experts + self.shared_experts)]
        for rank, ids in enumerate(self.held):
            for position, expert in enumerate(ids):
                copies[expert].append((rank, position))
        for expert, places in enumerate(copies):
            own = [place for place in places if place[0] == source and expert >= self.num_experts]
            first = source % len(places)  # So that even single tokens are spread.
            copies[expert] = own or places[first:] + places[:first]
        return copies
