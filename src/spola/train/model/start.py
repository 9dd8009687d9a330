"""Lets --model name a finished run or an adapter, by working out the settings that stand for it."""

import dataclasses
from pathlib import Path

from spola.arguments import flag
from spola.models.pretrained.files import read_config, read_tokenizer
from spola.models.pretrained.hub import forget_commits
from spola.models.pretrained.naming import find_model, is_adapter
from spola.train.output import default_name
from spola.train.settings import Settings


def resolve_start(settings: Settings) -> Settings:
    """With a whole model in `model`, and with the rank, the alpha and the tokenizer of any `adapter`."""
    if settings.model is None:
        return settings
    forget_commits()
    weights, adapter = find_model(settings.model)
    adapter = None if adapter == weights else adapter  # A folder that holds both stands for its whole model.
    if adapter and settings.adapter:
        raise ValueError(f"--model {settings.model} is an adapter, and so is --adapter. Give --model a whole model.")
    adapter = adapter or settings.adapter
    if adapter is None and Path(weights) == Path(settings.model):
        return settings
    out = settings.out or default_name(settings)
    if any(
        Path(out).resolve() == Path(name).resolve().parent for name in (weights, adapter) if name and _is_result(name)
    ):
        raise ValueError(
            f"--out {out} holds the result that the run starts from, which it would replace. Give another --out. To "
            "lengthen that run instead, repeat its command with more --steps or --epochs."
        )
    settings = dataclasses.replace(settings, model=weights, out=out)
    return settings if adapter is None else _with_adapter(settings, adapter)


def _is_result(name: str) -> bool:
    return Path(name).name in ("model", "adapter")


def _with_adapter(settings: Settings, adapter: str) -> Settings:
    from spola.models.lora.peft_files import read_adapter  # PEFT is slow to import.

    if not is_adapter(adapter):
        raise ValueError(f"--adapter {adapter} has no adapter_config.json. Give a LoRA adapter's folder or Hub id.")
    config = read_adapter(adapter)
    read_config(str(settings.model), f"The base model of {adapter}")
    own = {"lora": getattr(config, "r", None), "lora_alpha": getattr(config, "lora_alpha", None), "lora_targets": ()}
    if type(own["lora"]) is not int or not isinstance(own["lora_alpha"], int | float):
        raise ValueError(f"The adapter_config.json of {adapter} must give r and lora_alpha as numbers.")
    for name, value in own.items():
        if getattr(settings, name) not in (None, (), value):
            raise ValueError(
                f"{adapter} goes on training as it is, so it takes no other {flag(name)}. Leave that out, or start a "
                "new adapter on a model that has this one merged in."
            )
    tokenizer = settings.tokenizer or (adapter if read_tokenizer(adapter) else None)
    return dataclasses.replace(settings, adapter=adapter, tokenizer=tokenizer, **own)  # type: ignore[arg-type]
