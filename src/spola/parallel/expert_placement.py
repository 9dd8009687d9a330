"""Moves the experts of a live model to another placement, for inference, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.hooks import RemovableHandle

from spola.compat.dtensor import values
from spola.exchange import Exchange
from spola.exchange.placement import Held
from spola.group.team import Team
from spola.models.expert_layer import ExpertLayer, expert_layers

Lists = Iterable[Iterable[int]]


@dataclass(frozen=True)
class _Home:
    """What a moved experts module returns to. Its parameters wait here, empty, so that an optimizer keeps them."""

    parameters: dict[str, nn.Parameter]
    guards: list[RemovableHandle]


def expert_loads(model: nn.Module, *, reset: bool = False) -> dict[str, Tensor]:
    """For each layer of a distributed model, by the name of its experts module, the rows of each expert: int64 [E].

    They are counted over the expert group since the model was distributed or moved, or since the last `reset=True`.
    Collective.

    Example:
        spola.fleet.init(is_collective=True)
        layer = spola.fleet.distributed_model(spola.MoE(16, 32, num_experts=8, top_k=2))
        layer(torch.randn(10, 16, device=spola.fleet.device()))
        print(spola.expert_loads(layer)["experts"])
    """
    loads = {}
    for name, (layer, exchange) in _layers(model).items():
        rows = exchange.stats(reset=reset).rows.to(next(layer.module.parameters()).device)
        if exchange.team.size > 1:
            dist.all_reduce(rows, group=exchange.team.group())
        loads[name] = rows.cpu()
    return loads


def place_experts(model: nn.Module, placement: Lists | Mapping[str, Lists] | None) -> None:
    """Moves a distributed model's experts to `placement`, such as `balance` gives. Its outputs stay the same.

    `placement` lists each rank's expert ids, for all layers, or maps names as in `expert_loads` to such lists. Only
    the experts that a rank lacks travel. A moved model serves inference only: `None` moves the experts back, after
    which it trains and saves as before, with the same optimizer. Collective; the ranks must give the same placement.

    Example:
        strategy = spola.fleet.DistributedStrategy()
        strategy.hybrid_configs = {"ep_degree": 2}
        spola.fleet.init(is_collective=True, strategy=strategy)
        layer = spola.fleet.distributed_model(spola.MoE(16, 32, num_experts=8, top_k=2)).eval()
        x = torch.randn(100, 16, device=spola.fleet.device())
        before = layer(x)
        loads = spola.expert_loads(layer)
        spola.place_experts(layer, {name: spola.balance(rows, ranks=2, spare=2) for name, rows in loads.items()})
        torch.testing.assert_close(layer(x), before)
    """
    layers = _layers(model)
    if not isinstance(placement, Mapping | None):
        placement = list(placement) if isinstance(placement, Iterable) else placement  # It is read for every layer.
    wanted: Mapping[str, Lists | None] = (
        placement if isinstance(placement, Mapping) else dict.fromkeys(layers, placement)
    )
    # Otherwise one rank would wait for a layer that its peers leave alone.
    team = next(iter(layers.values()))[1].team
    team.agree("place_experts", {name: "None" if lists is None else "moved" for name, lists in wanted.items()})
    for name in wanted:
        if name not in layers:
            raise ValueError(f"placement names {name!r}, but the model's layers are named like {next(iter(layers))!r}.")
        if isinstance(layers[name][0].module, FSDPModule) or layers[name][0].adapters:
            raise ValueError(f"{name} is sharded by FSDP or has an adapter, so it cannot move. Load it without either.")
    moves = [  # Every placement is checked before any weight moves.
        (layer, old, Exchange(layer.num_experts, old.team, placement=wanted[name]), wanted[name] is None)
        for name, (layer, old) in layers.items()
        if name in wanted
    ]
    with torch.inference_mode(False), torch.no_grad():
        for move in moves:
            _move(*move)


def _layers(model: nn.Module) -> dict[str, tuple[ExpertLayer, Exchange]]:
    layers = {name: (layer, layer.exchange) for name, layer in expert_layers(model).items() if layer.exchange}
    if not layers:
        raise ValueError(
            f"This {type(model).__name__} has no experts that are spread over ranks. Pass what fleet.distributed_model "
            "or fleet.load_model gave, or a model loaded with ep_implementation='spola'."
        )
    return layers


def _move(layer: ExpertLayer, old: Exchange, new: Exchange, is_home: bool) -> None:
    module = layer.module
    if is_home and not hasattr(module, "_home"):
        return
    if not hasattr(module, "_home"):
        guards = [module.register_forward_pre_hook(_refuse_training)]
        guards += [module.register_state_dict_pre_hook(_refuse), module.register_load_state_dict_pre_hook(_refuse)]
        module._home = _Home(dict(module.named_parameters(recurse=False)), guards)
    for name, original in module._home.parameters.items():
        moved = _carry(values(module.get_parameter(name)), old.placement, new.placement, new.team)
        values(original).data = moved if is_home else moved.new_empty(0)
        module.register_parameter(name, original if is_home else nn.Parameter(moved, requires_grad=False))
    layer.exchange = new
    if is_home:
        for guard in module._home.guards:
            guard.remove()
        del module._home


def _carry(held: Tensor, old: Held, new: Held, team: Team) -> Tensor:
    """One parameter's experts under `new`, from those under `old`. Each comes from the first rank that has it."""
    rank, ranks = team.rank, range(len(old))
    holder = {expert: source for source in reversed(ranks) for expert in old[source]}
    lacking = [sorted(set(new[target]) - set(old[target])) for target in ranks]
    sent = [[expert for expert in lacking[target] if holder[expert] == rank] for target in ranks]
    received = [[expert for expert in lacking[rank] if holder[expert] == source] for source in ranks]
    outgoing = held[[old[rank].index(expert) for experts in sent for expert in experts]].contiguous()
    incoming = held.new_empty(len(lacking[rank]), *held.shape[1:])
    if team.size > 1:
        dist.all_to_all_single(incoming, outgoing, list(map(len, received)), list(map(len, sent)), team.group())
    at_hand = dict(zip([*old[rank], *(e for experts in received for e in experts)], [*held, *incoming], strict=True))
    return torch.stack([at_hand[expert] for expert in new[rank]]) if new[rank] else incoming


def _refuse_training(module: nn.Module, _inputs: object) -> None:
    if module.training and torch.is_grad_enabled():
        _refuse()


def _refuse(*_: Any, **_options: Any) -> NoReturn:
    raise ValueError(
        "The model's experts were moved by place_experts, which serves inference only (model.eval()). Call "
        "spola.place_experts(model, None) before training, saving or loading it."
    )
