"""Turns micro-batches into their shares of a global batch's losses.

Each term is summed over tokens or examples, so that no split of the batch can change the total. A micro-batch has T
tokens, padding included, for which `real` [T] is False. Its L layers choose K of E experts each.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spola.data.batch import IGNORED, Batch
from spola.models.fused.loss import Labelled, fuse_loss
from spola.parallel.build import ParallelModel
from spola.train.settings import Settings
from spola.train.step.routing import Routing


class Objective:
    """A step is `begin`, any number of `loss`, `own_sums`, `end`, and `commit` if the optimizer took it.

    `counts` [L, E] holds the tokens that chose each expert of each layer in the step, over all ranks once it has ended.
    """

    def __init__(self, parallel: ParallelModel, settings: Settings) -> None:
        self._model = model = parallel.module
        self._mesh, self._settings = parallel.mesh, settings
        self.fuses_loss = fuse_loss(model)
        self.routing = Routing(model, parallel.layers)
        self._has_own_balance = hasattr(model, "router_aux_loss_coef")
        own = getattr(model, "router_aux_loss_coef", 0.0)
        self.balance_coef: float = own if settings.balance_coef is None else settings.balance_coef
        asked = settings.balance == "global" or settings.balance_coef is not None
        self._balance = settings.balance if asked or self._has_own_balance else "none"
        if not self.routing.names and (settings.balance == "global" or settings.z_loss or settings.balance_coef):
            raise ValueError(
                f"--balance global, --balance-coef and --z-loss need experts in transformers' common convention, but "
                f"{type(model).__name__} has none. Leave them out."
            )
        if settings.bias_rate and not self.routing.has_biases:
            raise ValueError(f"--bias-rate moves the routers' biases, but {type(model).__name__} has none. Use 0.")
        shape = len(self.routing.sizes), max(self.routing.sizes, default=0)
        self.counts = self._before = torch.zeros(shape, dtype=torch.int64, device=parallel.mesh.device)

    def begin(self, batch: Batch) -> int:
        """Takes this rank's whole share of the global batch, and gives the samples of the largest share. Collective."""
        sizes = torch.zeros(3 + self._mesh.data_size, dtype=torch.int64)
        sizes[:3] = torch.stack([batch.labels != IGNORED, batch.positions >= 0, batch.positions == 0]).sum((1, 2))
        sizes[3 + self._mesh.data_rank] = len(batch)
        self._labelled, self._tokens, self._examples, *shares = self._mesh.sum(sizes.to(self._mesh.device)).tolist()
        self._sums = torch.zeros(3, dtype=torch.float64, device=self._mesh.device)
        self.counts = torch.zeros_like(self.counts)
        return int(max(shares))

    def loss(self, batch: Batch) -> Tensor:
        """What to call backward on. Summed over micro-batches and data ranks, it is the global batch's objective."""
        routes = self._balance != "none" or bool(self._settings.z_loss)
        chosen: list[tuple[int, Tensor]] = []
        self.routing.chosen = chosen
        summed, router_logits, positions = self._forward(batch, routes)
        self.routing.chosen = None  # A recomputed layer must not count again.
        real = positions >= 0
        for layer, ids in chosen:
            self.counts[layer].scatter_add_(0, ids.flatten().long(), real[:, None].expand(ids.shape).flatten().long())
        loss = summed / max(1, self._labelled)
        balance = z_loss = torch.zeros_like(loss)
        if routes and router_logits:
            logits = torch.stack([layer.flatten(0, -2) for layer in router_logits]).float()
            if self._balance != "none":
                balance = self._balance_loss(logits, chosen, positions)
            if self._settings.z_loss:
                z_loss = summed_z_loss(logits, real) / max(1, self._tokens)
        elif routes and chosen and (self._settings.z_loss or self._settings.balance_coef):
            raise ValueError(f"{type(self._model).__name__} gives no router logits. Leave out the losses on them.")
        self._sums += torch.stack([loss, balance, z_loss]).detach()
        return loss + self.balance_coef * balance + self._settings.z_loss * z_loss

    def own_sums(self) -> Tensor:
        """What `end` needs, summed over all ranks. Tensor peers have the same figures, so only the first gives them."""
        self.routing.padding = None
        sums = torch.cat([self._sums, self.counts.flatten().double()])
        return sums if self._mesh.team.rank % self._mesh.degrees.tensor == 0 else sums.zero_()

    def end(self, sums: Tensor) -> dict[str, float]:
        """The global batch's figures."""
        self.counts = sums[3:].long().view_as(self.counts)
        loss, balance, z_loss = sums[:3].tolist()
        figures = {"loss": loss, "balance_loss": balance, **({"z_loss": z_loss} if self._settings.z_loss else {})}
        if self.routing.names and self._tokens:
            means = self.counts.sum(1).clamp(min=1) / self.counts.new_tensor(self.routing.sizes)
            figures["imbalance"] = float((self.counts.amax(1) / means).max())
        return figures | {"tokens": self._tokens, "labelled_tokens": self._labelled}

    def commit(self) -> None:
        """Keeps what the next step needs of this one."""
        if self._tokens:
            self._before = self.counts
            if self._settings.bias_rate:
                self.routing.move_biases(self.counts, self._settings.bias_rate)

    @property
    def state(self) -> list[list[int]]:
        """The last step's counts, for a checkpoint. The routers' biases are in the model."""
        return self._before.tolist()

    @state.setter
    def state(self, counts: list[list[int]]) -> None:
        self._before = self._before.new_tensor(counts).view_as(self._before)

    def summed_token_loss(self, batch: Batch) -> Tensor:
        """The language model's loss alone, outside any step."""
        summed, _, _ = self._forward(batch, routes=False)
        self.routing.padding = None
        return summed

    def _forward(self, batch: Batch, routes: bool) -> tuple[Tensor, Any, Tensor]:
        """The summed token loss, the layers' router logits, and the positions [T] of the tokens that ran."""
        # With no samples of our own, our peers' tokens still need our experts.
        batch = batch.trimmed() if len(batch) else Batch.padding(1, 2)
        is_packed, is_padded = bool((batch.positions[:, 1:] == 0).any()), bool((batch.positions < 0).any())
        targets = functional.pad(batch.labels[:, 1:], (0, 1), value=IGNORED)
        batch = batch.to(self._mesh.device)
        inputs = {"input_ids": batch.tokens, "use_cache": False, "output_router_logits": routes}
        if is_packed:  # Where the positions restart, transformers keeps attention from looking back.
            inputs["position_ids"] = batch.positions.clamp(min=0)
        self.routing.padding = batch.positions.flatten() < 0 if is_padded else None
        results = self._fused_loss(inputs, targets.flatten()) if self.fuses_loss else None
        summed, router_logits = results or self._loss_of_logits(inputs, targets)
        return summed, router_logits, batch.positions.flatten()

    def _fused_loss(self, inputs: dict[str, Any], targets: Tensor) -> tuple[Tensor, Any] | None:
        """None, on every rank and from then on, if the model does more to its logits than scale and cap them."""
        places, random_state = (targets != IGNORED).nonzero()[:, 0], torch.get_rng_state()
        results: tuple[Tensor, Any] | None = self._model(**inputs, labelled=Labelled(places, targets[places]))
        if results is None:
            self.fuses_loss = False
            torch.set_rng_state(random_state)  # Or the first step after a resume would get other dropout.
            (self.routing.chosen or []).clear()
        return results

    def _loss_of_logits(self, inputs: dict[str, Any], targets: Tensor) -> tuple[Tensor, Any]:
        is_dense, targets = bool((targets[:, :-1] != IGNORED).all()), targets.to(self._mesh.device)
        if not is_dense:  # The logits are the largest activation, and a prompt's are of no use.
            inputs = inputs | {"logits_to_keep": (kept := targets != IGNORED)}
            kept[0, 0] = True
        outputs = self._model(**inputs)
        if outputs.logits.shape[:-1] != targets.shape:
            targets = targets[inputs["logits_to_keep"]]
        return summed_token_loss(outputs.logits, targets), getattr(outputs, "router_logits", None)

    def _balance_loss(self, logits: Tensor, chosen: list[tuple[int, Tensor]], positions: Tensor) -> Tensor:
        if self.routing.has_biases and not self._has_own_balance:  # Such routers score each expert by itself.
            probabilities = functional.logsigmoid(logits).softmax(-1)
        else:
            probabilities = logits.softmax(-1)
        if self._balance == "sequence":
            if self._has_own_balance and (self.routing.has_biases or len(chosen) != len(logits)):
                ids = probabilities.detach().topk(self._model.num_experts_per_tok, sorted=False).indices
            else:
                ids = torch.stack([ids for _, ids in chosen]).long()
            return summed_example_balance(probabilities, ids, positions) / max(1, self._examples)
        before = self._before[[layer for layer, _ in chosen]].float()
        before += before.sum(1, keepdim=True) == 0  # A run's first step takes the load to be even.
        shares = before * (chosen[0][1].shape[1] / before.sum(1, keepdim=True))
        return summed_global_balance(probabilities, shares, positions >= 0) / max(1, self._tokens)


def summed_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy of `logits` [..., V] over the `targets` [...] that are not IGNORED."""
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


def summed_example_balance(probabilities: Tensor, chosen: Tensor, positions: Tensor) -> Tensor:
    """transformers' auxiliary loss of each example alone, from [L, T, E], the experts [L, T, K] and `positions` [T]."""
    _, tokens, experts = probabilities.shape
    real, example = positions >= 0, (positions == 0).cumsum(0)
    places = (example[:, None] * experts + chosen).flatten()
    counts = places.new_zeros((tokens + 1) * experts)  # Integers, whose sums do not depend on a GPU's order.
    counts.scatter_add_(0, places, real[:, None].long().expand(chosen.shape).flatten())
    own = counts.view(-1, experts)[example].float() * real[:, None]  # [T, E]: those of each token's example.
    rows = own.sum(1, keepdim=True).clamp(min=1) / chosen.shape[-1]  # The example's tokens in all layers.
    return (probabilities.sum(0) * (own / rows.square())).sum() * experts


def summed_global_balance(probabilities: Tensor, shares: Tensor, real: Tensor) -> Tensor:
    """The same loss for each layer, averaged, but with given `shares` [L, E] of the tokens that chose each expert."""
    return ((probabilities * real[:, None]).sum(1) * shares).sum() * (shares.shape[1] / len(shares))


def summed_z_loss(router_logits: Tensor, real: Tensor) -> Tensor:
    """The squared log-sum-exp of `router_logits` [L, T, E], averaged over the layers."""
    return (router_logits.logsumexp(-1).square() * real).sum() / len(router_logits)
