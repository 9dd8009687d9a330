"""Hands a model's sharded parameters to FSDP2, which gathers them for each block and scatters their gradients."""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from spola.compat.distributed import finish_backward
from spola.compat.dtensor import as_part_of, like, values
from spola.compat.tensors import is_view, tree_any_only, tree_leaves, tree_map_only
from spola.parallel.mesh import Mesh
from spola.parallel.plan import ModelPlan
from spola.parallel.plan.blocks import declared_blocks, find_blocks
from spola.parallel.plan.cuts import Cut
from spola.parallel.recipe import Recipe
from spola.parallel.weights.cutting import replace_parameters, sharding_mesh

_ALIASES = "gathered_with_the_root"
_SCATTERS_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # Not in torch 2.11.


class Sharding:
    """Takes a model whose parameters have been cut. Their gradients become the ranks' sum times their `factors`.

    Between steps a rank holds only its shards. At stage 3 it gathers a block for forward and again for backward; at
    stage 2 it keeps the block from one to the other; stage 1 also keeps whole gradients while they accumulate.

    The parameters that are named in `narrow` are gathered in the recipe's 16-bit type. FSDP2 has one type for a block,
    so if it has such, its others stay float32 by being gathered with the root.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        plan: ModelPlan,
        recipe: Recipe,
        factors: Mapping[str, float],
        narrow: Set[str],
    ) -> None:
        self._stage, self._mesh = recipe.sharding_stage, mesh
        policy = MixedPrecisionPolicy(getattr(torch, recipe.amp or "float32"), torch.float32, cast_forward_inputs=False)
        cuts, experts = plan.cuts, [layer.module for layer in plan.layers.values()]
        self.on_gradient: Callable[[nn.Parameter], None] = lambda _: None
        """Is told of a sharded parameter whenever its gathered form has received a gradient."""
        self._watched: set[Tensor] = set()
        self._order: list[int] = []

        # FSDP2 takes whole parameters. It gets them on the meta device, and the shards are then put in their place.
        shards = {name: values(p.detach()) for name, p in model.named_parameters() if cuts[name].shard is not None}
        replace_parameters(model, lambda name, p: _stand_in(p, cuts[name], mesh) if name in shards else p)
        cut_of: dict[Tensor, Cut] = {p: cuts[name] for name, p in model.named_parameters() if name in shards}
        self._units: dict[Any, list[str]] = {}
        wide: set[Tensor] = {p for name, p in model.named_parameters() if narrow and name not in narrow}
        for unit, names in _units(model, experts, cut_of, wide).items():
            own = {unit.get_parameter(name) for name in names}
            whole = mesh.sharded_experts if unit in experts else mesh.dense
            assert whole is not None
            unit.register_forward_hook(_copy_views)
            is_narrow = bool(narrow and own and own.isdisjoint(wide))
            if not _SCATTERS_UNUSED or (is_narrow and self._stage == 1):  # Its own zeros would not be float32 there.
                unit.register_forward_hook(partial(_zero_before_backward, names))
            if unit is model:  # FSDP2 looks for the root's parameters only outside the other units.
                model.add_module(_ALIASES, nn.ParameterList(map(model.get_parameter, names)))
            fully_shard(
                unit,
                mesh=sharding_mesh(whole),
                reshard_after_forward=self._stage == 3 and unit is not model,
                shard_placement_fn=lambda parameter: Shard(cut_of[parameter].shard or 0),
                ignored_params=set(unit.parameters()) - own,
                mp_policy=policy if is_narrow else MixedPrecisionPolicy(),
            )
            self._units[unit] = names
        delattr(model, _ALIASES)
        replace_parameters(
            model, lambda name, p: nn.Parameter(like(p, shards.pop(name)), p.requires_grad) if name in shards else p
        )
        self.parameters = {p for name, p in model.named_parameters() if cuts[name].shard is not None}

        factor_of = {parameter: factors[name] for name, parameter in model.named_parameters()}
        for number, (unit, names) in enumerate(self._units.items()):
            unit.set_gradient_divide_factor(1 / factor_of[unit.get_parameter(names[0])] if names else 1.0)
            unit.set_force_sum_reduction_for_comms(True)  # Only NCCL has the scaled sum that it would take.
            if _SCATTERS_UNUSED:
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            unit.register_forward_pre_hook(partial(self._enter, number, {n: unit.get_parameter(n) for n in names}))
        model.register_forward_hook(partial(self._leave, not declared_blocks(model)))
        modes = ExitStack()
        model.register_forward_pre_hook(partial(_leave_inference_mode, modes), prepend=True)
        model.register_forward_hook(lambda *_: modes.close(), always_call=True)
        # From forward to backward, the model's own method would find the gathered parameters, and clear nothing.
        model.zero_grad = nn.ParameterList(model.parameters()).zero_grad  # type: ignore[method-assign]

    def set_sync(self, sync: bool) -> None:
        """Says whether the coming backward pass is the last before an update."""
        for unit in self._units:
            unit.set_requires_gradient_sync(sync or self._stage > 1, recurse=False)
            unit.set_requires_all_reduce(sync, recurse=False)

    def sum_now(self) -> None:
        """Does for the gradients so far what the last backward pass of an update does."""
        if not _SCATTERS_UNUSED and self._stage > 1 and self._mesh.degrees.data > 1:
            raise ValueError(
                "This needs torch 2.13 under sharding with replicas. Wait for the end of the gradient merge."
            )
        self.set_sync(True)
        finish_backward(list(self._units)[-1])

    def reshard(self) -> None:
        """Drops gathered parameters, which an update would leave stale."""
        for unit in self._units:
            unit.reshard()

    def _enter(self, number: int, own: Mapping[str, nn.Parameter], unit: nn.Module, _: object) -> None:
        self._order.append(number)
        for name, sharded in own.items():
            if sharded.requires_grad and sharded not in self._watched:
                self._watched.add(sharded)
                gathered = unit.get_parameter(name).requires_grad_()
                gathered.register_post_accumulate_grad_hook(lambda _, sharded=sharded: self.on_gradient(sharded))

    def _leave(self, blocks_are_guessed: bool, *_: object) -> None:
        order, self._order = self._order, []
        if not torch.is_grad_enabled():
            self.reshard()
        elif blocks_are_guessed:  # Ranks in different blocks of one size have gathered each other's weights.
            mark = torch.tensor(hash(tuple(order)) % (1 << 40), device=self._mesh.device)
            if self._mesh.sum_all(mark.clone()) != mark * self._mesh.degrees.ranks:
                raise ValueError(
                    "The ranks ran different blocks of the model, but under sharding they must all run the same "
                    "members of its outermost ModuleList, in the same order. Put the choice inside a block."
                )


def _units(
    model: nn.Module, experts: list[nn.Module], cuts: Mapping[Tensor, Cut], wide: set[Tensor]
) -> dict[nn.Module, list[str]]:
    """The modules that FSDP2 wraps, inner ones first, with the names of the parameters that each gathers."""
    places = Counter(_held(model))
    left, units = set(cuts), {}
    for unit in [*experts, *find_blocks(model), model]:
        inside = Counter(_held(unit))  # A weight that is tied to one outside is left to the root.
        own = {name: p for name, p in unit.named_parameters() if p in left and inside[p] == places[p]}
        if unit is not model and not wide.issuperset(own.values()):
            own = {name: parameter for name, parameter in own.items() if parameter not in wide}
        left -= set(own.values())
        if own or unit is model:
            units[unit] = list(own)
    return units


def _held(module: nn.Module) -> list[Tensor]:
    return [parameter for _, parameter in module.named_parameters(remove_duplicate=False)]


def _stand_in(parameter: Tensor, cut: Cut, mesh: Mesh) -> nn.Parameter:
    """The parameter before sharding, without values."""
    shape = cut.gathered.layout.local_shape(parameter.shape, mesh.team.rank)
    grid = mesh.sharded_experts if cut.expert else mesh.dense
    result = torch.empty(shape, dtype=parameter.dtype, device="meta")
    if cut.inner is not None and grid is not None:
        result = as_part_of(parameter.shape, result, grid["expert" if cut.expert else "tensor"], [Shard(cut.inner)])
    return nn.Parameter(result, parameter.requires_grad)


def _leave_inference_mode(modes: ExitStack, *_: object) -> None:
    """FSDP2 cannot gather under it, so no_grad takes its place."""
    if torch.is_inference_mode_enabled():
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.no_grad())


def _zero_before_backward(names: list[str], unit: nn.Module, _args: object, output: Any) -> None:
    """FSDP2 scatters only the gradients that exist, so ranks that used different parameters would mix them up."""
    gathered = [parameter for parameter in map(unit.get_parameter, names) if parameter.requires_grad]

    def zero(_gradient: Tensor) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    for tensor in tree_leaves(output):
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            tensor.register_hook(zero)


def _copy_views(_module: nn.Module, _args: object, output: Any) -> Any:
    """FSDP2 hooks a block's results, and a change in place, such as ReLU's, would drop that hook from a view."""
    if not tree_any_only(Tensor, _is_live_view, output):
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if _is_live_view(tensor) else tensor, output)


def _is_live_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and is_view(tensor)
