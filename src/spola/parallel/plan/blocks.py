"""The blocks of a model, which are the units of sharding and of recomputation."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from spola.compat.transformers_models import block_class_names
from spola.models.expert_layer import expert_layer, expert_layers


def declared_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules of the classes that a transformers model names as its layers."""
    kinds = {kind for module in model.modules() for kind in block_class_names(module)}

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            yield from [child] if type(child).__name__ in kinds else search(child)

    return list(dict.fromkeys(search(model)))


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The declared blocks, or else those members of the outermost ModuleLists and Sequentials that have parameters."""
    return declared_blocks(model) or list(dict.fromkeys(_members(model)))


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        if expert_layer(child) or "expert" in name.lower():  # Which of a list of experts run differs by rank.
            continue
        if not isinstance(module, nn.ModuleList | nn.Sequential) or type(child).forward is nn.Module.forward:
            yield from _members(child)
        elif next(child.parameters(), None) is not None:
            yield child


def recomputed_modules(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """The modules with these names or ends of names, in which `*` is any text; with no names, every block."""
    if not names:
        return find_blocks(model) or [model]
    modules = dict(model.named_modules())
    layers = expert_layers(model)
    chosen: dict[nn.Module, None] = {}
    for pattern in names:
        found = [name for name in modules if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
        if not found:
            raise ValueError(
                f"recompute_configs has the checkpoint {pattern!r}, but no module has that name. Their names begin "
                f"with: {', '.join(list(modules)[1:10])}."
            )
        for name in found:
            # The router goes with its experts, and a list stands for its members.
            name = name.rpartition(".")[0] if name in layers else name
            is_list = isinstance(modules[name], nn.ModuleList | nn.ModuleDict)
            chosen |= dict.fromkeys(modules[name].children() if is_list else [modules[name]])
    inner = {below for module in chosen for below in module.modules() if below is not module}
    return [module for module in chosen if module not in inner]
