"""The saved model that a run started from. Frozen parameters that still have its values need not be saved."""

import re
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from spola.arguments import argument
from spola.checkpoint.local_blocks import LocalParts, local
from spola.checkpoint.snapshot import to_host
from spola.checkpoint.state_names import NamedModel, Optimizers, innermost, listed
from spola.checkpoint.tensorfile import bytes_of, checksum
from spola.compat.dtensor import values
from spola.compat.tensors import count_of_writes
from spola.group.team import Team
from spola.kernels.quantised.tensor import is_quantised
from spola.models.absent import Absent
from spola.storage.folder import FAILURES

if TYPE_CHECKING:
    from spola.models.pretrained.saved_weights import SavedWeights

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def locate(name: str) -> str:
    """A Hub id as it is, and a folder so that it is found from any other."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def describe_base(base: str) -> dict[str, Any]:
    """Its entry in a checkpoint. That of a Hub model has the commit that its weights came from."""
    from spola.models.pretrained.files import weights_fingerprint  # Here, as these import transformers.
    from spola.models.pretrained.hub import split_revision, weight_files

    repository, _ = split_revision(base)
    entry = {"name": locate(repository), "weights": weights_fingerprint(base)}
    if not Path(repository).exists():
        entry["revision"] = Path(weight_files(base)[0]).parent.name  # The Hub's cache has snapshots/COMMIT/FILE.
    return entry


def name_base(entry: Mapping[str, Any], name: str | None = None) -> tuple[str, str | None]:
    """The folder or repository of the base that `entry` describes, and its revision. It may have moved to `name`.

    The run's own Hub id with no revision means the commit that the run read, whatever has been pushed since.
    """
    from spola.models.pretrained.hub import split_revision

    repository, revision = split_revision(name) if name else (entry["name"], None)
    if repository == entry.get("name"):
        revision = revision or entry.get("revision")
    return locate(repository), revision


def base_files(entry: Mapping[str, Any], name: str | None) -> list[str]:
    """The weight files of the base that `entry` describes, once they are known to be the right ones."""
    from spola.models.pretrained.files import weights_fingerprint
    from spola.models.pretrained.hub import pin, weight_files

    name = pin(*name_base(entry, name))
    try:
        found = weights_fingerprint(name)
    except (OSError, ValueError) as error:
        cause = "is gone." if name.startswith("/") and not Path(name).exists() else f"cannot be read: {error}"
        raise ValueError(
            f"The checkpoint takes the weights that it did not train from {name}, which {cause} "
            f"Say where that model is now with {argument('base')}."
        ) from error
    if found != entry["weights"]:
        raise ValueError(
            f"The checkpoint was trained on the weights {entry['weights']} of "
            f"{pin(entry['name'], entry.get('revision'))}, but {name} has the weights {found}. "
            f"Say where the right model is with {argument('base')}."
        )
    return weight_files(name)


class _Verdict(NamedTuple):
    parameter: "weakref.ref[Tensor]"
    stamp: tuple[object, ...]
    is_unchanged: bool | None
    """None if the base has nothing to compare it with."""


class FrozenWeights:
    """Compares a rank's part of each frozen parameter with the base's files: once, and again if its stamp changes."""

    def __init__(self, base: str, team: Team) -> None:
        from spola.models.pretrained.hub import weight_files

        self.entry = describe_base(base) | {"compared": True}
        self._files, self._team, self._parts = weight_files(base), team, LocalParts(team.global_rank)
        self._verdicts: dict[str, _Verdict] = {}

    def compare(self, model: nn.Module, optimizers: Optimizers) -> tuple[set[str], set[str]]:
        """The frozen parameters that are the base's and have no optimizer state, and those that differ. Collective."""
        with self._team.together(FAILURES) as kept:
            parameters = {name: p for name, p in NamedModel(model).values.items() if isinstance(p, nn.Parameter)}
            states = [innermost(optimizer).state for optimizer in listed(optimizers)]
            frozen = {name: p for name, p in parameters.items() if not p.requires_grad}
            if any(map(is_quantised, frozen.values())):
                self.entry["quantised"] = True
            self._verdicts = {name: verdict for name, verdict in self._verdicts.items() if name in frozen}
            unchanged = self._unchanged(_Base(self._files, model), frozen)
            for name, parameter in parameters.items():
                if name not in unchanged or any(state.get(parameter) for state in states):
                    kept.append((name, name in frozen and self._verdicts[name].is_unchanged is False))
        return frozen.keys() - dict(kept), {name for name, differs in kept if differs}

    def read_changed(self, model: nn.Module, manifest: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """For a resume: the parts of the model that the checkpoint leaves to the base, but that are not the base's now.

        Each comes with the values to copy into it. Not collective.
        """
        saved = manifest["model"]
        shapes = {name: entry["$base"] for name, entry in saved.items() if isinstance(entry, dict) and "$base" in entry}
        if shapes and (theirs := manifest["base"])["weights"] != self.entry["weights"]:
            raise ValueError(
                f"The checkpoint takes its frozen weights from {theirs['name']} (weights {theirs['weights']}), but "
                f"base is {self.entry['name']} (weights {self.entry['weights']}). Give the run's own base."
            )
        if not shapes or not manifest["base"].get("compared"):  # Its run may have changed them on purpose, unsaved.
            return []
        base, named = _Base(self._files, model), NamedModel(model)
        parameters = {name: named.values[name] for name in shapes}
        copies = []
        for name in sorted(shapes.keys() - self._unchanged(base, parameters)):
            parameter = parameters[name]
            if list(parameter.shape) != shapes[name] or not base.holds(parameter):
                raise ValueError(
                    f"The checkpoint takes {name}, of shape {shapes[name]}, from {self.entry['name']}, which does not "
                    f"give the model's of shape {list(parameter.shape)}. Build the model as the run did."
                )
            for block in self._parts.of(name, parameter).blocks:
                copies.append((local(parameter)[block.local_slices], base.read(parameter, block.slices)[0]))
        return copies

    def _unchanged(self, base: "_Base", parameters: Mapping[str, Tensor]) -> set[str]:
        edges = to_host([_edges(parameter) for parameter in parameters.values()])
        for (name, parameter), own in zip(parameters.items(), edges, strict=True):
            verdict, stamp = self._verdicts.get(name), _stamp(parameter, own)
            if verdict is None or verdict.parameter() is not parameter or verdict.stamp != stamp:
                self._verdicts[name] = _Verdict(weakref.ref(parameter), stamp, self._equals(base, name, parameter))
        return {name for name in parameters if self._verdicts[name].is_unchanged}

    def _equals(self, base: "_Base", name: str, parameter: Tensor) -> bool | None:
        if isinstance(parameter, Absent):  # Its stage decides.
            return True
        part = local(parameter)
        with suppress(OSError, ValueError, SafetensorError):  # The base may have gone since the run began.
            if base.holds(parameter):
                return is_quantised(parameter) or all(
                    torch.equal(part[block.local_slices], saved.to(part))
                    for block in self._parts.of(name, parameter).blocks
                    for saved in base.read(parameter, block.slices)
                )
        return None


class _Base:
    """The base's values for a model's parameters. Its files are opened only when asked for.

    The transformers model may lie inside another module, and PEFT may have wrapped its layers.
    """

    def __init__(self, files: list[str], model: nn.Module) -> None:
        self._files, self._model = files, model
        self._saved: SavedWeights | None = None
        self._names: dict[int, list[str]] = defaultdict(list)

    def holds(self, parameter: Tensor) -> bool:
        saved, names = self._open(), self._names[id(parameter)]
        return bool(names) and all(saved.holds(name, parameter.shape) for name in names)

    def read(self, parameter: Tensor, slices: tuple[slice, ...]) -> list[Tensor]:
        """A part of the parameter, for each name under which the model ties it."""
        saved = self._open()
        return [saved.read(name, parameter.shape, slices) for name in self._names[id(parameter)]]

    def _open(self) -> "SavedWeights":
        from transformers import PreTrainedModel

        from spola.models.pretrained.saved_weights import SavedTensors, SavedWeights

        if self._saved is None:
            inner = next((module for module in self._model.modules() if isinstance(module, PreTrainedModel)), None)
            named = NamedModel(self._model if inner is None else inner).values
            plain = {_PEFT_WRAPPERS.sub("", name): value for name, value in named.items()}
            self._saved = SavedWeights(SavedTensors(self._files), inner, plain)
            for name, value in plain.items():
                self._names[id(value)].append(name)
        return self._saved


def _can_change(parameter: Tensor) -> bool:
    return not (is_quantised(parameter) or isinstance(parameter, Absent))


def _edges(parameter: Tensor) -> Tensor:
    """The first row and the first column of each matrix."""
    if not _can_change(parameter):
        return torch.empty(0, device="cpu")
    part = local(parameter)
    edges = [part[..., 0], part[..., 0, :]] if part.ndim >= 2 and part.numel() else [part]
    return torch.cat([edge.flatten() for edge in edges])


def _stamp(parameter: Tensor, edges: Tensor) -> tuple[object, ...]:
    """Changes with a parameter's values, at a small share of the cost of reading them.

    torch counts the writes to a tensor, but not those through `.data`, NumPy or a fused optimizer. For those, the
    `edges` stand for the whole.
    """
    if not _can_change(parameter):
        return ()
    part = local(parameter)
    writes = [0 if tensor.is_inference() else count_of_writes(tensor) for tensor in (parameter, values(parameter))]
    return part.data_ptr(), part.dtype, part.shape, *writes, checksum(bytes_of(edges))
