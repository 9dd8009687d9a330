"""Which weights a run trains, or gives adapters."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from spola.models.expert_layer import expert_layer
from spola.train.model.vocabulary import ADDED_TOKENS
from spola.train.step.routing import BIASES


def freeze_all_but(model: nn.Module, patterns: Sequence[str]) -> None:
    everything = model.named_parameters(remove_duplicate=False)
    # Some routers' biases are parameters, but they get no gradient, and weight decay must not move them.
    named = {name: parameter for name, parameter in everything if not name.endswith(BIASES)}
    trained = set()
    for pattern in patterns or ("*",):
        matches = {parameter for name, parameter in named.items() if fnmatchcase(name, f"*{pattern}*")}
        if not matches:
            examples = ", ".join(list(named)[:12])
            raise ValueError(f"--train-only {pattern} matches no parameter. Their names begin with: {examples}.")
        trained |= matches
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in trained)


def weights_to_adapt(model: nn.Module, targets: Sequence[str]) -> list[str]:
    """In the model's order. A target is "attention", "experts" or a pattern of weights' names."""
    kinds: dict[str, str | None] = {}
    tied = {name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair}
    for path, module in model.named_modules():
        if layer := expert_layer(module):
            kinds |= {f"{path}.{leaf}": "experts" for leaf in layer.projections}
        elif type(module) is nn.Linear and f"{path}.weight" not in tied:  # Merging would untie those.
            owner = type(model.get_submodule(path.rpartition(".")[0])).__name__
            kinds[f"{path}.weight"] = "attention" if owner.endswith("Attention") else None
    if not kinds:
        raise ValueError(f"{type(model).__name__} has no linear layer or experts to adapt. Train it without --lora.")
    chosen = set()
    targets = [target for target in targets if target != ADDED_TOKENS]
    for target in targets or [kind for kind in ("attention", "experts") if kind in kinds.values()] or ["attention"]:
        if target in ("attention", "experts"):
            matches = {name for name, kind in kinds.items() if kind == target}
        else:
            matches = {name for name in kinds if fnmatchcase(name, f"*{target}*")}
        if not matches:
            examples = ", ".join(list(kinds)[:8])
            raise ValueError(
                f"--lora-targets {target} matches no weight that can take an adapter, such as: {examples}."
            )
        chosen |= matches
    return [name for name in kinds if name in chosen]
