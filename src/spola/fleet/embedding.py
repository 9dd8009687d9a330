"""`fleet.SparseEmbedding`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from spola.fleet import worker
from spola.memory.tensors import describe
from spola.sparse.table import Spec


class SparseEmbedding(nn.Module):
    """A float32 table with a row of `dim` numbers for every 64-bit id, spread over the servers.

    A row starts uniform within `init_range` of zero, as a function of `name`, `seed` and its id. The step of
    `fleet.distributed_optimizer` pushes the gradients, and the servers apply `optimizer`, "sgd" or "adagrad", at the
    rate `lr`, which may be changed at any time. Modules of one name share a table, and must agree in all but `mode`.
    A job of one process holds the table itself. The rows are no parameters: `fleet.save_tables` saves them.

    Called with integer `ids` of any shape, it gives [*ids.shape, dim], like `nn.Embedding`. With `offsets` [B] it gives
    the "sum", "mean" or "max" of each bag, [B, dim], like `nn.EmbeddingBag`.

    Example:
        from spola import fleet

        strategy = fleet.DistributedStrategy()
        strategy.a_sync = False  # The workers' steps add up to those of one process.
        fleet.init(fleet.PaddleCloudRoleMaker(), strategy=strategy)
        if fleet.is_server():
            fleet.init_server()
            fleet.run_server()
        else:
            fleet.init_worker()
            table = fleet.SparseEmbedding("items", 8, optimizer="adagrad", lr=0.05)
            model = fleet.distributed_model(torch.nn.Sequential(table, torch.nn.Linear(8, 1)))
            optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()))
            optimizer.minimize(model(torch.tensor([7, 2**62, -3], device=fleet.device())).square().mean())
            fleet.save_tables("tables")
            fleet.stop_worker()
    """

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        optimizer: str = "sgd",
        lr: float = 0.01,
        mode: str = "sum",
        seed: int = 0,
        init_range: float = 0.01,
    ) -> None:
        super().__init__()
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode is {mode!r}, but it must be 'sum', 'mean' or 'max'.")
        self._spec = Spec(name, dim, str(optimizer).lower(), seed, float(init_range))
        self.lr, self.mode = lr, mode
        self._rate()

    def forward(self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise ValueError(f"ids is {describe(ids)}, but it must be a tensor of integers.")
        if offsets is None and per_sample_weights is not None:
            raise ValueError("per_sample_weights weigh the ids of bags, but no offsets are given.")
        places, rows = self._pull(ids)
        if offsets is None:
            return functional.embedding(places, rows)
        return functional.embedding_bag(places, rows, offsets, mode=self.mode, per_sample_weights=per_sample_weights)

    def extra_repr(self) -> str:
        return f"{self._spec.name!r}, {self._spec.dim}, optimizer={self._spec.optimizer!r}, lr={self.lr}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pull(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        ours = worker.current()
        distinct, rows = ours.client.pull(self._spec, ids.to("cpu", torch.int64).flatten().contiguous())

        def collect(leaf: Tensor) -> None:
            assert leaf.grad is not None
            gradient, leaf.grad = leaf.grad.detach().cpu().contiguous(), None
            ours.collect(worker.Gradient(self._spec, self._rate, distinct, gradient))

        rows = rows.to(ids.device)
        if torch.is_grad_enabled():
            rows.requires_grad_().register_post_accumulate_grad_hook(collect)
        return distinct.places.view(ids.shape).to(ids.device), rows

    def _rate(self) -> float:
        if not 0 <= self.lr < math.inf:
            raise ValueError(f"lr is {self.lr!r}, but it must be a number of at least 0.")
        return float(self.lr)
