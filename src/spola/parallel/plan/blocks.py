"""The blocks of a model, which are the units of sharding and of recomputation."""

from collections.abc import Iterator

from torch import nn

from spola.compat.transformers_models import block_class_names
from spola.models.expert_layer import holds_experts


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
        if holds_experts(child) or "expert" in name.lower():  # Which of a list of experts run differs by rank.
            continue
        if not isinstance(module, nn.ModuleList | nn.Sequential) or type(child).forward is nn.Module.forward:
            yield from _members(child)
        elif next(child.parameters(), None) is not None:
            yield child
