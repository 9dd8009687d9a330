"""What a model's name stands for: a whole model, a LoRA adapter with its base, or the result of a finished run."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from spola.arguments import argument
from spola.models.lora.adapters import BASE_WEIGHTS
from spola.models.pretrained.files import read_fields, weights_fingerprint
from spola.models.pretrained.hub import find_file, pin
from spola.models.quantised.formats import format_of
from spola.terminal import say


class Named(NamedTuple):
    weights: str
    """The folder or Hub id of the whole model."""
    adapter: str | None = None


def find_model(name: str, *, prefers_adapter: bool = False) -> Named:
    name = _result_of_run(Path(name).expanduser(), prefers_adapter) or name
    if not is_adapter(name):
        return Named(name)
    if _has_changed(base := _base_of(name), name):
        say(f"{name} was trained on other weights than those that are in {base} now.")
    return Named(base, name)


def _has_changed(base: str, adapter: str) -> bool:
    """Only of a folder, since an id comes with its revision."""
    with contextlib.suppress(OSError, ValueError, SafetensorError):  # Loading says what is wrong with either.
        with safe_open(Path(adapter, "adapter_model.safetensors"), "pt") as file:
            then = (file.metadata() or {}).get(BASE_WEIGHTS)
        return then is not None and Path(base).is_dir() and then != weights_fingerprint(base)
    return False


def _result_of_run(folder: Path, prefers_adapter: bool) -> str | None:
    """The model that a training run left in its folder. Any other folder stands for itself.

    Over quantised weights that is its adapter, since the merged model has neither those weights nor their size.
    """
    if any((folder / file).is_file() for file in ("config.json", "adapter_config.json")):
        return str(folder)
    if (mark := folder / "model.step").is_file() and mark.read_bytes().strip() == b"0":
        say(f"The run in {folder} has gone on since it wrote its result, and has not finished again.")
    if (folder / "adapter/adapter_config.json").is_file() and (
        prefers_adapter or _has_quantised_base(folder / "adapter")
    ):
        return str(folder / "adapter")
    for result in ("model/config.json", "adapter/adapter_config.json"):
        if (folder / result).is_file():
            return str((folder / result).parent)
    if (folder / "checkpoints").is_dir() or (folder / "manifest.json").is_file():
        raise ValueError(
            f"{argument('model')} is {folder}, which holds checkpoints but no finished model. Make one with "
            "`spola export`."
        )
    return None


def _has_quantised_base(adapter: Path) -> bool:
    try:
        base = _base_of(str(adapter))
        return format_of(read_fields(base, "config.json") or {}, base) is not None
    except (OSError, ValueError):  # The merged model needs neither.
        return False


def is_adapter(name: str) -> bool:
    try:
        return find_file(name, "adapter_config.json") is not None
    except (OSError, ValueError):  # No such repository, which the caller's own error says.
        return False


def _base_of(adapter: str) -> str:
    # As in transformers, a whole model in the adapter's own folder comes before the one that it names.
    if Path(adapter, "config.json").is_file() and any(Path(adapter).glob("model*.safetensors")):
        return adapter
    fields = read_fields(adapter, "adapter_config.json") or {}
    if not fields.get("base_model_name_or_path"):
        raise ValueError(f"{adapter} names no model. Set base_model_name_or_path in its adapter_config.json.")
    return pin(str(fields["base_model_name_or_path"]), fields.get("revision"))
