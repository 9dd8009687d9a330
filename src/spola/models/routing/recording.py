"""Records which experts a model's tokens took, and has a later pass take the same."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spola.models.routing.choices import Router, Watcher, choices_of, routers


class RecordedRouting(Mapping[str, Tensor]):
    """Each layer's expert ids, int64 [batch, length, K]. Further forward passes add positions, as decoding does."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = {}

    def add(self, name: str, ids: Tensor) -> None:
        parts = self._parts.setdefault(name, [])
        if parts and parts[0].shape[:-2] != ids.shape[:-2]:
            raise ValueError(
                f"{name} has routed a batch of {list(parts[0].shape[:-1])} tokens and now one of "
                f"{list(ids.shape[:-1])}, but a recording follows one batch. Start a record_routing for each."
            )
        parts.append(ids)

    def __getitem__(self, name: str) -> Tensor:
        parts = self._parts[name]
        parts[:] = [torch.cat(parts, -2)] if len(parts) > 1 else parts
        return parts[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


class _Tokens:
    """Routers see tokens in one row. The modules around them know the batch's shape, and when a forward pass begins."""

    def __init__(self, model: nn.Module, router: Router, stack: contextlib.ExitStack) -> None:
        path, self._name = router.block.split("."), router.name
        self._shapes: dict[int, torch.Size] = {}
        self._open = self.visits = 0
        for depth in range(len(path) + 1):
            module = model.get_submodule(".".join(path[:depth]))
            stack.enter_context(module.register_forward_pre_hook(partial(self._enter, depth), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def _enter(self, depth: int, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point())
        self._shapes[depth] = next((x.shape[:-1] for x in inputs), torch.Size())
        self._open, self.visits = self._open + 1, self.visits if self._open else 0

    def _leave(self, *_: object) -> None:
        self._open -= 1

    @property
    def key(self) -> str:
        """Some models run a layer several times in one forward pass."""
        return f"{self._name}#{self.visits + 1}" if self.visits else self._name

    def shape(self, count: int) -> tuple[int, ...]:
        for _, shape in sorted(self._shapes.items(), reverse=True):
            for part in (shape, shape[:2]):  # Some models carry several residual streams.
                if len(part) > 1 and part.numel() == count:
                    return tuple(part)
        return (count,)


class _Recorder:
    def __init__(self, routing: RecordedRouting, router: Router, tokens: _Tokens) -> None:
        self._routing, self._router, self._tokens = routing, router, tokens
        self._beyond: Tensor | None = None

    def choose(self, scores: Tensor, ids: Tensor) -> Tensor:
        layer = self._router.layer
        # A router may also choose to do nothing, which its experts are not told.
        self._beyond = ids.flatten(0, -2) if layer is None or scores.shape[-1] > layer.num_experts else None
        return ids

    def end(self, ids: Tensor | None) -> None:
        beyond, self._beyond = self._beyond, None
        ids = None if ids is None else ids.flatten(0, -2)
        if beyond is not None and (ids is None or ids.shape == beyond.shape):
            ids = beyond
        if ids is not None:
            with torch.inference_mode(False):
                shaped = ids.reshape(*self._tokens.shape(len(ids)), ids.shape[1]).to(torch.int64, copy=True)
            self._routing.add(self._tokens.key, shaped)
        self._tokens.visits += 1


class _Replayer:
    def __init__(self, routing: Mapping[str, Tensor], router: Router, tokens: _Tokens) -> None:
        self._routing, self._router, self._tokens = routing, router, tokens
        self._width = 0  # Of the scores among which the router has last chosen experts.

    @property
    def _ids(self) -> Tensor:
        if (key := self._tokens.key) not in self._routing:
            raise ValueError(f"The model runs {key}, but the routing lacks it. Record it on this model, or on a copy.")
        if (ids := torch.as_tensor(self._routing[key])).is_floating_point() or ids.ndim < 2:
            raise ValueError(
                f"The routing of {key} is {ids.dtype}{list(ids.shape)}, but it must be integers, [batch, length, K]."
            )
        return ids

    def _wanted(self, count: int, device: torch.device) -> Tensor:
        """[T, K], with -1 where the router is free."""
        ids, (*batch, length) = self._ids, self._tokens.shape(count)
        if ids.shape[:-1].numel() == count and (not batch or ids.ndim == 2):
            return ids.to(device, torch.int64).flatten(0, -2)
        if list(ids.shape[:-2]) != batch or ids.shape[-2] > length:
            raise ValueError(
                f"The routing of {self._router.name} is for {list(ids.shape[:-1])} tokens, but the model runs on "
                f"{[*batch, length]}. Give the same rows, and at most as many positions."
            )
        free = (0, 0, 0, length - ids.shape[-2])
        return nn.functional.pad(ids.to(device, torch.int64), free, value=-1).flatten(0, -2)

    def choose(self, scores: Tensor, ids: Tensor) -> Tensor:
        width, count, layer = scores.shape[-1], ids.shape[-1], self._router.layer
        rows, experts = scores.shape[:-1].numel(), width if layer is None else layer.num_experts
        is_by_token = scores.ndim <= 2 or self._tokens.shape(rows) == scores.shape[:-1]
        if not is_by_token or (width < experts and experts % width):
            return ids
        wanted, flat = self._wanted(rows, scores.device), scores.reshape(rows, width)
        is_given, known = (wanted >= 0).all(1, keepdim=True), wanted.clamp(min=0)
        if width < experts:  # Groups of experts, of which those that hold the wanted ones must stay in the race.
            groups = (known // (experts // width)).clamp(max=width - 1)
            forced = flat.scatter(1, groups, torch.inf).topk(count).indices
        elif (known >= width).any():
            raise ValueError(
                f"The routing of {self._router.name} holds {int(known.max())}, but it has {width} experts."
            )
        elif count == wanted.shape[1]:
            forced = known
        elif count == 1:  # One at a time, each time without those already taken.
            forced = known.gather(1, flat.gather(1, known).isfinite().byte().argmax(1, keepdim=True))
        else:
            return ids
        self._width = width if width >= experts else self._width
        return torch.where(is_given, forced, ids.reshape(rows, count)).view(ids.shape)

    def end(self, ids: Tensor | None) -> None:
        width, self._width, layer = self._width, 0, self._router.layer
        if layer is None or ids is None or width > layer.num_experts:
            is_followed = width > 0
        else:
            wanted = self._wanted(ids.shape[:-1].numel(), ids.device)
            given = (wanted >= 0).all(1)
            is_followed = torch.equal(ids.flatten(0, -2)[given].long().sort().values, wanted[given].sort().values)
        if not is_followed:
            raise ValueError(
                f"The router of {self._router.name} did not take the {self._ids.shape[-1]} experts a token of the "
                "routing. Record it on this model and these tokens. A router must choose by topk or max."
            )
        self._tokens.visits += 1


@contextlib.contextmanager
def _watching(model: nn.Module, found: list[Router], make: Callable[[Router, _Tokens], Watcher]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would not show its choices.
        for router in found:
            watcher, watchers = make(router, _Tokens(model, router, stack)), choices_of(model, router).watchers
            watchers.insert(0 if isinstance(watcher, _Replayer) else len(watchers), watcher)
            stack.callback(watchers.remove, watcher)
        yield


def _routers(model: nn.Module) -> tuple[nn.Module, list[Router]]:
    """Names are those of the model within any wrappers, such as PEFT's or DDP's."""
    model = next((inner for inner in model.modules() if hasattr(type(inner), "config_class")), model)
    if not (found := list(routers(model))):
        raise ValueError(f"This {type(model).__name__} has no router. Pass the module that holds it and its experts.")
    return model, found


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[RecordedRouting]:
    """Gives a mapping that fills, as the model runs, with each layer's expert ids: int64 [batch, length, K].

    Further forward passes add positions to the same batch, so after `generate` it covers each token but the last.
    Not collective: each rank records its own tokens.

    Example:
        layer, x = spola.MoE(16, 32, num_experts=8, top_k=2), torch.randn(4, 10, 16)
        with torch.no_grad(), spola.record_routing(layer) as routing:
            layer(x)
        assert routing["experts"].shape == (4, 10, 2)
        with spola.replay_routing(layer, routing):
            layer(x + 0.1).sum().backward()  # The same experts, although the scores have changed.
    """
    routing = RecordedRouting()
    with _watching(*_routers(model), partial(_Recorder, routing)):
        yield routing


@contextlib.contextmanager
def replay_routing(model: nn.Module, routing: Mapping[str, Tensor]) -> Iterator[None]:
    """Within it, each forward pass sends its tokens to the experts of `routing`, as `record_routing` gives it.

    The router weights those experts by its present scores, and gets its gradient. It chooses for itself at positions
    past the end of `routing`, and for tokens whose ids are -1. Backward may come after the block, under activation
    checkpointing too.
    """
    model, found = _routers(model)
    if others := {key.partition("#")[0] for key in routing} - {router.name for router in found}:
        raise ValueError(f"The routing has {min(others)}, but the model lacks it. Record it on this model, or a copy.")
    with _watching(model, found, partial(_Replayer, routing)):
        yield


@contextlib.contextmanager
def unwatched(model: nn.Module) -> Iterator[None]:
    """For forward passes that are not the user's."""
    every = [vars(module)["router_choices"] for module in model.modules() if "router_choices" in vars(module)]
    with contextlib.ExitStack() as stack:
        for choices in every:
            stack.callback(setattr, choices, "watchers", choices.watchers)
            choices.watchers = []
        yield
