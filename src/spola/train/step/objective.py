"""Turns micro-batches into their shares of a global batch's losses.

Each term is summed over tokens or examples, so that no split of the batch can change the total. A micro-batch has T
tokens, padding included. Its L layers choose K of E experts each.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spola.data.batch import IGNORED, Batch
from spola.models.fused.loss import Labelled, fuse_loss
from spola.models.wrapping import names_in_forward
from spola.parallel.build import ParallelModel
from spola.train.settings import Settings
from spola.train.step import router_losses
from spola.train.step.router_losses import Tallies
from spola.train.step.routing import Routing

_GPU_WIDTHS = 128  # cuDNN plans its attention anew for each width, which takes about a second.


class Objective:
    """A step is `begin`, a pipeline's run of `loss`, `own_sums`, `end`, and `commit` if the optimizer took it.

    `counts` [L, E] holds the tokens that chose each expert of each layer in the step, over all ranks once it has ended.
    """

    def __init__(self, parallel: ParallelModel, settings: Settings) -> None:
        self._model = model = parallel.module
        self._mesh, self._settings = parallel.mesh, settings
        self._pipeline, self._paddings = parallel.pipeline, deque[Tensor | None]()
        self.fuses_loss = self._pipeline.is_last and fuse_loss(model)
        self.routing = Routing(model, parallel.layers)
        self.joins_samples = False
        """Whether packed samples run as one row, with the boundaries that recurrent and convolutional layers take."""
        own = _own_balance_coef(model)
        self._has_own_balance, own = own is not None, own or 0.0
        self.balance_coef: float = own if settings.balance_coef is None else settings.balance_coef
        asked = settings.balance == "global" or settings.balance_coef is not None
        self._balance = settings.balance if asked or self._has_own_balance else "none"
        needs_experts = settings.balance == "global" or (not self._has_own_balance and settings.balance_coef)
        if not self.routing.names and (needs_experts or settings.z_loss):
            raise ValueError(
                f"--balance global, --z-loss and a balance loss that the model lacks need experts in transformers' "
                f"common convention, but {type(model).__name__} has none. Leave them out."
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
        self._paddings.clear()
        return int(max(shares))

    def loss(self, batch: Batch) -> Tensor | None:
        """Summed over micro-batches and data ranks, it is the global batch's objective. Only the last stage has it."""
        routes = self._balance != "none" or bool(self._settings.z_loss)
        chosen: list[tuple[int, Tensor]] = []
        self.routing.chosen = chosen
        summed, router_logits, positions = self._forward(batch, routes)
        self.routing.chosen = None  # A recomputed layer must not count again.
        self._paddings.append(self.routing.padding)
        for layer, ids in chosen:
            counted = (positions[:, None] >= 0) & (ids >= 0)
            self.counts[layer].scatter_add_(0, ids.flatten().long().clamp(min=0), counted.flatten().long())
        if routes and router_logits:
            logits = torch.stack([layer.flatten(0, -2) for layer in router_logits]).float()
            own = self._tallies(logits, chosen, positions, int((batch.positions == 0).sum()))
            self._pipeline.tallies = router_losses.add(self._pipeline.tallies, own)
        elif routes and chosen and (self._settings.z_loss or self._settings.balance_coef):
            raise ValueError(f"{type(self._model).__name__} gives no router logits. Leave out the losses on them.")
        if summed is None:
            return None
        loss, tallies = summed / max(1, self._labelled), self._pipeline.tallies
        balance, z_loss = (
            tallies[name] / tallies["layers"] / max(1, self._tokens) if name in tallies else torch.zeros_like(loss)
            for name in ("global", "z")
        )
        if "counts" in tallies:
            balance = router_losses.summed_example_balance(tallies, positions) / max(1, self._examples)
        self._sums += torch.stack([loss, balance, z_loss]).detach()
        return loss + self.balance_coef * balance + self._settings.z_loss * z_loss

    def before_backward(self) -> None:
        """Of the oldest micro-batch. Later ones may have run since, and a recomputed layer needs its own padding."""
        self.routing.padding = self._paddings.popleft()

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

    def summed_token_loss(self, batch: Batch) -> Tensor | None:
        """The language model's loss alone, outside any step. Only the last stage has it."""
        summed, _, _ = self._forward(batch, routes=False)
        self.routing.padding = None
        return summed

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """The model's arguments for a batch on the CPU."""
        tensors, positions, longest = {"input_ids": batch.tokens}, batch.positions.clamp(min=0), {}
        is_packed = bool((batch.positions[:, 1:] == 0).any())
        if is_packed:  # Where the positions restart, transformers keeps attention from looking back.
            tensors["position_ids"] = positions
        if is_packed and self.joins_samples:  # As transformers' DataCollatorWithFlattening has them.
            tensors = {name: tensor.reshape(1, -1) for name, tensor in tensors.items()}
            begins = positions.flatten() == 0
            bounds = functional.pad(begins.nonzero()[:, 0], (0, 1), value=len(begins)).int()
            tensors |= {"seq_idx": (begins.cumsum(0) - 1).int()[None], "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            longest = dict.fromkeys(("max_length_q", "max_length_k"), int(positions.max()) + 1)
        return {name: tensor.to(self._mesh.device) for name, tensor in tensors.items()} | longest | {"use_cache": False}

    def _forward(self, batch: Batch, routes: bool) -> tuple[Tensor | None, Any, Tensor]:
        """The summed token loss, the layers' router logits, and the positions [T] of the tokens that ran."""
        # With no samples of our own, our peers' tokens still need our experts.
        batch = (
            batch.trimmed(1 if self._mesh.device.type == "cpu" else _GPU_WIDTHS) if len(batch) else Batch.padding(1, 2)
        )
        is_padded = bool((batch.positions < 0).any())
        targets = functional.pad(batch.labels[:, 1:], (0, 1), value=IGNORED)
        inputs: dict[str, Any] = self.inputs(batch) | {"output_router_logits": routes}
        targets, batch = targets.view_as(inputs["input_ids"]), batch.to(self._mesh.device)
        self.routing.padding = batch.positions.flatten() < 0 if is_padded else None
        if not self._pipeline.is_last:
            return None, self._model(**inputs).router_logits, batch.positions.flatten()
        results = self._fused_loss(inputs, targets.flatten()) if self.fuses_loss else None
        summed, router_logits = results or self._loss_of_logits(inputs, targets)
        return summed, router_logits, batch.positions.flatten()

    def _fused_loss(self, inputs: dict[str, Any], targets: Tensor) -> tuple[Tensor, Any] | None:
        """None, on every rank and from then on, if the model does more to its logits than scale and cap them."""
        random: Any = torch.cuda if self._mesh.device.type == "cuda" else torch
        places, random_state = (targets != IGNORED).nonzero()[:, 0], random.get_rng_state()
        results: tuple[Tensor, Any] | None = self._model(**inputs, labelled=Labelled(places, targets[places]))
        if results is None:
            self.fuses_loss = False
            random.set_rng_state(random_state)  # Or the first step after a resume would get other dropout.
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

    def _tallies(self, logits: Tensor, chosen: list[tuple[int, Tensor]], positions: Tensor, examples: int) -> Tallies:
        tallies = {"layers": positions.new_full((), len(logits))}
        if self._settings.z_loss:
            tallies |= router_losses.z_tallies(logits, positions >= 0)
        return tallies if self._balance == "none" else tallies | self._balance_of(logits, chosen, positions, examples)

    def _balance_of(
        self, logits: Tensor, chosen: list[tuple[int, Tensor]], positions: Tensor, examples: int
    ) -> Tallies:
        follows_model = self._balance == "sequence" and self._has_own_balance
        each_has_logits = all(self.routing.has_logits) and len(chosen) == len(logits)
        if follows_model and (self.routing.has_biases or not each_has_logits):
            probabilities = logits.softmax(-1)
            ids = probabilities.detach().topk(_setting(self._model, "num_experts_per_tok"), sorted=False).indices
            return router_losses.example_tallies(probabilities, ids, positions, examples)
        chosen = [(layer, ids) for layer, ids in chosen if self.routing.has_logits[layer]]
        if len(chosen) != len(logits):
            raise ValueError(
                f"{type(self._model).__name__} gives {len(logits)} routers' logits for {len(chosen)} layers of "
                "experts. Use --balance none."
            )
        logits = logits[..., : self.counts.shape[1]]  # Without the choices that are no expert.
        if self.routing.has_biases and not self._has_own_balance:  # Such routers score each expert by itself.
            logits = functional.logsigmoid(logits)
        probabilities = logits.softmax(-1)
        if self._balance == "sequence":
            ids = torch.stack([ids for _, ids in chosen]).long()
            return router_losses.example_tallies(probabilities, ids, positions, examples)
        before = self._before[[layer for layer, _ in chosen]].float()
        before += before.sum(1, keepdim=True) == 0  # A run's first step takes the load to be even.
        shares = before * (chosen[0][1].shape[1] / before.sum(1, keepdim=True))
        return router_losses.global_tallies(probabilities, shares, positions >= 0)


def _setting(model: Any, name: str) -> Any:
    """A multimodal class leaves these in its config."""
    return getattr(model, name, getattr(model.config.get_text_config(), name, None))


def _own_balance_coef(model: Any) -> float | None:
    """The weight of the balance loss that the model's forward would add, or None if it has none."""
    used = names_in_forward(model)
    names = [name for name in ("router_aux_loss_coef", "aux_loss_coef") if hasattr(model, name) or name in used]
    return _setting(model, names[0]) if names else None


def summed_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy of `logits` [..., V] over the `targets` [...] that are not IGNORED."""
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")
