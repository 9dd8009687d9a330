"""Sends tokens to the ranks of their experts, and brings the results back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NoReturn, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor

from spola.compat.profiler import is_profiling
from spola.exchange import checks, fast_path, gradients
from spola.exchange.background import Pending, completed, start_on_stream
from spola.exchange.checks import agreed_placement, describe_experts
from spola.exchange.routed import Moved, Routed, tie_combine, tie_dispatch
from spola.exchange.transports import Transport, readable, refuse
from spola.exchange.transports.choice import UnsuitableError, choose_transport
from spola.exchange.transports.communicator import communicator_of
from spola.exchange.transports.fused import FusedRoute, FusedTransport
from spola.group.team import Team, team_of
from spola.kernels.quant import Quant
from spola.memory.tensors import NAMES, alias, hold
from spola.tracing import trace_range, traced

T = TypeVar("T")
_Quant = Quant | Literal["int8", "fp8"] | None
_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Stats:
    """What one rank's `Exchange` has seen. The tensors are on the CPU."""

    rows: Tensor
    """int64 [num_experts + shared_experts]: the rows that each expert got here. Summed over ranks, the loads."""
    waited: Tensor
    """float64 [ranks]: the seconds during which this rank waited and that rank was still missing."""


class Exchange:
    """Dispatch and combine among the ranks of `group`: the default group, or this process alone if there is none.

    Making one is collective, and so is each call. The ranks must agree on all arguments here, on the hidden size and
    dtype, on where weights are given, and on `quant`, `capacity` and `async_op`. Their numbers of tokens may differ,
    and may be 0. Bad input on one rank raises `ValueError` on all. Among GPUs that holds only for a dispatch without a
    capacity: the other calls do not wait for the device, so they cannot compare the ranks' arguments. Calls from
    several threads run one at a time, and every rank must make them in the same order.

    Shared expert s has the id `num_experts + s`, and every token visits it with the weight 1. `placement` lists the
    ids that each rank holds; by default experts are dealt out as `torch.chunk` would, and every rank has the shared
    ones. Copies of an expert take turns at the tokens, and summing their gradients is up to the caller.

    `transport` is "shared" (shared memory) or "collective" (the group's all-to-all), and `kernels` is "native",
    "triton" or "torch". "auto" takes the fastest that works, and the attributes of the same names then say which ran.
    For CPU tensors on several hosts, that transport is "hosts".

    Example:
        exchange = spola.Exchange(num_experts=8)
        x, ids, weights = torch.randn(5, 16), torch.randint(8, (5, 2)), torch.rand(5, 2)
        routed = exchange.dispatch(x, ids)
        results = [rows * (e + 1) for e, rows in zip(exchange.local_experts, routed.rows.split(routed.counts.tolist()))]
        y = exchange.combine(torch.cat(results), routed, weights)
    """

    def __init__(
        self,
        num_experts: int,
        group: dist.ProcessGroup | Team | None = None,
        *,
        shared_experts: int = 0,
        placement: Iterable[Iterable[int]] | None = None,
        transport: Literal["auto", "shared", "collective"] = "auto",
        kernels: Literal["auto", "native", "triton", "torch"] = "auto",
    ) -> None:
        self.team = team_of(group)
        self._group = self.team.group()  # Keeps it alive.
        self._placement = agreed_placement(
            self.team, num_experts, shared_experts, placement, transport=transport, kernels=kernels
        )
        self.num_experts, self.shared_experts = self._placement.num_experts, self._placement.shared_experts
        self.transport: str = transport
        self.kernels: str = kernels
        self._asked = transport, kernels
        self._comm = communicator_of(self.team)
        if transport == "shared" and self._comm.connection is None:
            raise ValueError(
                "transport is 'shared', but the ranks of this group do not all share memory: they are on different "
                "hosts, or their group takes no CPU tensors. Use 'auto' or 'collective'."
            )
        self._experts = describe_experts(self._placement, next(self._comm.exchanges))
        self._transports: dict[tuple[torch.device, bool], Transport] = {}
        self._fused: FusedTransport | None = None
        self._reported: tuple[Tensor | int, Tensor | int] = 0, 0

    @property
    def local_experts(self) -> list[int]:
        """The ids of the experts that this rank holds, ascending. There may be none."""
        return list(self._placement.held[self._comm.rank])

    @property
    def placement(self) -> list[list[int]]:
        """The `local_experts` of every rank."""
        return [list(ids) for ids in self._placement.held]

    # fmt: off
    @overload
    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor | None = None, *, mask: Tensor | None = None,
                 quant: _Quant = None, align: int = 1, capacity: int | None = None,
                 async_op: Literal[False] = False) -> Routed: ...
    @overload
    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor | None = None, *, mask: Tensor | None = None,
                 quant: _Quant = None, align: int = 1, capacity: int | None = None,
                 async_op: Literal[True]) -> Pending[Routed]: ...
    # fmt: on
    def dispatch(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        quant: _Quant = None,
        align: int = 1,
        capacity: int | None = None,
        async_op: bool = False,
    ) -> Routed | Pending[Routed]:
        """Sends token `x[t]` to each expert of `expert_ids[t]`, and gives the rows for this rank's experts.

        `x` is [T, H] and `expert_ids` [T, K], with -1 in an empty slot. `weights` [T, K] travel with the rows. `mask`
        is bool, [T] or [T, K]; False empties the slots, and a token that is masked whole skips the shared experts too.
        `quant` rounds the rows as they travel. `align` pads each expert's rows with zeros to a multiple of it.
        Differentiable in `x` and `weights`.

        `capacity` fixes R, with padding after the last expert's rows, so that a CUDA graph can capture the call. Too
        many rows, or a bad id, then make `combine` give NaN and `check` raise.
        """
        plain = weights is None and mask is None and quant is None and capacity is None
        with self._comm.lock:
            fused = self._fast_path(async_op) if plain and type(align) is int and align == 1 else None
            if fused and (routed := fast_path.dispatch(fused, self._experts, x, expert_ids)):
                return routed
            return self._dispatch(x, expert_ids, weights, mask, quant, align, capacity, async_op)

    def _dispatch(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        quant: _Quant,
        align: int,
        capacity: int | None,
        async_op: bool,
    ) -> Routed | Pending[Routed]:
        device, shared, counted = getattr(x, "device", _CPU), self.shared_experts, capacity is None
        transport = self._transports.get((device, not counted)) or self._open(device, not counted)
        if complaint := checks.dispatch(x, expert_ids, weights, mask, shared):
            refuse(transport, complaint, counted)
        options = "" if weights is None else f", weights={NAMES[weights.dtype]}"
        rounding = None
        if quant is not None or align != 1 or type(align) is not int or not counted:
            if complaint := checks.options(x, quant, align, capacity, self.num_experts + shared):
                refuse(transport, complaint, counted)
            align, rounding = int(align), Quant(quant) if isinstance(quant, str) else quant
            if rounding is not None and rounding.smooth is not None:
                rounding = replace(rounding, smooth=rounding.smooth.detach())
            options += "" if rounding is None else f", quant={rounding}"
            if capacity is not None:
                capacity = int(capacity)
                options += f", {align=}, {capacity=}"
        ids = expert_ids if expert_ids.dtype == torch.int64 else expert_ids.long()
        if mask is not None:
            mask = mask if mask.ndim == 2 else mask[:, None]
            ids = ids.where(mask, -1)
        if shared:
            visits = torch.arange(self.num_experts, self.num_experts + shared, device=device).expand(len(ids), -1)
            ids = torch.cat([ids, visits if mask is None else visits.where(mask.any(1, keepdim=True), -1)], 1)
            weights = None if weights is None else self._with_ones(weights)
        self.transport, self.kernels = transport.name, transport.kernels.NAME
        self._fused = transport if isinstance(transport, FusedTransport) and not shared else None

        options += ", async_op=True" if async_op else ""
        call = checks.dispatching(x.dtype, x.shape[1], options, self._experts)
        flags = gradients.wanted(x, weights, counted or transport.has_handshakes)

        def move(tokens: Tensor, slots: Tensor, factors: "Tensor | None") -> Moved:
            route, rows, scales = transport.dispatch(call, tokens, slots, flags, align, rounding, capacity)
            return route, rows, scales, None if factors is None else route.spread_slots(call, factors)

        # The core checks the ids before it waits for the peers and uses them afterwards, so they must not change.
        inputs = readable(transport, x, ids.clone() if async_op and ids.is_cpu else ids, weights)
        if async_op:
            with trace_range("dispatch, async"):
                tie, smooth = partial(tie_dispatch, x, weights, rounding), rounding.smooth if rounding else None
                return self._start(transport, call, move, inputs, tie, smooth)
        self._comm.background.settle()
        send = traced("dispatch")(move) if is_profiling() else move
        return tie_dispatch(x, weights, rounding, send(*inputs))

    # fmt: off
    @overload
    def combine(self, rows: Tensor, routed: Routed, weights: Tensor | None = None, *,
                async_op: Literal[False] = False) -> Tensor: ...
    @overload
    def combine(self, rows: Tensor, routed: Routed, weights: Tensor | None = None, *,
                async_op: Literal[True]) -> Pending[Tensor]: ...
    # fmt: on
    def combine(
        self, rows: Tensor, routed: Routed, weights: Tensor | None = None, *, async_op: bool = False
    ) -> Tensor | Pending[Tensor]:
        """Sends `rows` [R, H2] back the way `routed.rows` came, and gives each token's weighted sum, [T, H2].

        `weights` is [T, K]. The sum runs in slot order in float32 (float64 for float64) and is cast once, so it has
        the same bits on any layout. A token with no slots gives zeros. Differentiable in `rows` and `weights`.
        """
        with self._comm.lock:
            route = routed._route if type(routed) is Routed else None
            if type(route) is FusedRoute and route.transport is self._fast_path(async_op):
                y = fast_path.combine(route, rows, routed, weights)
                if y is not None:
                    return y
            return self._combine(rows, routed, weights, async_op)

    def _combine(
        self, rows: Tensor, routed: Routed, weights: Tensor | None, async_op: bool
    ) -> Tensor | Pending[Tensor]:
        if not isinstance(routed, Routed):
            hint = "; call its wait()" if isinstance(routed, Pending) else ""
            complaint = f"routed is a {type(routed).__name__}, but it must be what dispatch gave{hint}"
            refuse(self._open(getattr(rows, "device", _CPU)), complaint)
        route = routed._route
        if route.transport not in self._transports.values():
            complaint = "routed comes from another Exchange; combine it with the one that dispatched it"
            refuse(self._open(routed.rows.device), complaint)
        if problem := checks.combine(rows, routed, weights, self.shared_experts):
            refuse(route.transport, problem)
        if self.shared_experts and weights is not None:
            weights = self._with_ones(weights)

        call = checks.combining(rows.dtype, rows.shape[1], weights, ", async_op=True" if async_op else "", route.number)
        flags = gradients.wanted(rows, weights, route.transport.has_handshakes)
        inputs, move = readable(route.transport, rows, weights), partial(route.collect, call, flags=flags)
        if async_op:
            with trace_range("combine, async"):
                tie = partial(tie_combine, rows, weights, routed)
                return self._start(route.transport, call, move, inputs, tie)
        self._comm.background.settle()
        collect = traced("combine")(move) if is_profiling() else move
        return tie_combine(rows, weights, routed, collect(*inputs))

    def check(self) -> None:
        """Raises `ValueError` if a dispatch with a `capacity` has had too many rows or a bad id since the last check.

        Every rank learns of every rank's faults, and replays of a CUDA graph count. It waits for the device, but it is
        not collective.

        Example:
            exchange = spola.Exchange(num_experts=4)
            routed = exchange.dispatch(torch.randn(3, 16), torch.randint(4, (3, 2)), capacity=16)
            y = exchange.combine(routed.rows, routed)
            exchange.check()
        """
        self._comm.background.settle()
        for transport in list(self._transports.values()):
            transport.check()

    def stats(self, *, reset: bool = False) -> Stats:
        """This rank's figures since the exchange was made, or since the last call with `reset=True`. Not collective.

        Example:
            exchange = spola.Exchange(num_experts=4)
            exchange.dispatch(torch.randn(5, 16), torch.full((5, 1), 2))
            loads = exchange.stats().rows
            dist.all_reduce(loads)
            assert loads.argmax() == 2
        """
        self._comm.background.settle()
        rows = torch.zeros(self.num_experts + self.shared_experts, dtype=torch.int64, device=_CPU)
        waited = torch.zeros(len(self._comm.names), dtype=torch.float64, device=_CPU)
        for transport in list(self._transports.values()):
            counts, seconds = transport.totals()
            rows[self.local_experts] += rows.new_tensor(counts)
            waited += waited.new_tensor(seconds)
        stats = Stats(rows - self._reported[0], waited - self._reported[1])
        if reset:
            self._reported = rows, waited
        return stats

    def __deepcopy__(self, memo: dict[int, Any]) -> "Exchange":
        """A copy of a model keeps its group. Not collective."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _transports={}, _fused=None, _reported=(0, 0))
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Exchange belongs to its process, so it cannot be pickled. Save the model's state_dict().")

    def _fast_path(self, async_op: bool) -> FusedTransport | None:
        """The last dispatch's transport, if a call may go straight to it now."""
        return None if async_op or self._comm.background.last or is_profiling() else self._fused

    def _with_ones(self, weights: Tensor) -> Tensor:
        return torch.nn.functional.pad(weights, (0, self.shared_experts), value=1)

    def _start(
        self,
        transport: Transport,
        call: str,
        move: Callable[..., Any],
        inputs: list[Any],
        tie: Callable[[Any], T],
        smooth: Tensor | None = None,
    ) -> Pending[T]:
        """Starts `move(*inputs)` on the memory that they have now. `smooth` is a further tensor that it reads."""
        device = inputs[0].device
        move = partial(move, *(None if tensor is None else alias(tensor) for tensor in inputs))
        # A result needs a gradient or not by the mode at the call, whatever the mode at `wait`.
        finish = torch.enable_grad()(tie) if torch.is_grad_enabled() else torch.no_grad()(tie)
        if device.type == "cuda":
            return start_on_stream(self._comm.background, device, move, finish)
        if device.type != "cpu":  # The device's own queue runs the work behind the caller's back.
            self._comm.background.settle()
            return completed(move(), finish)
        in_background, inference = transport.in_background(call), torch.is_inference_mode_enabled()
        held = hold(*(tensor for tensor in (*inputs, smooth) if tensor is not None))

        def move_in_background() -> Any:
            try:
                with in_background, torch.inference_mode(inference):
                    return move()
            finally:
                held.clear()

        return self._comm.background.start(move_in_background, finish)

    def _open(self, device: torch.device, fixed: bool = False) -> Transport:
        """The transport for tensors on `device`, and for calls with a capacity if `fixed`."""
        if (key := (device, fixed)) not in self._transports:
            try:
                self._transports[key] = choose_transport(self.team, self._placement, self._asked, *key)
            except UnsuitableError as error:
                if device != _CPU and self._asked[1] != "triton" and self.team.device == "cpu":
                    refuse(self._open(_CPU, fixed), str(error))  # Where the ranks with CPU tensors are.
                raise ValueError(f"{error}.") from None
        return self._transports[key]
