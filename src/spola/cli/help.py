"""A command's help, by topic, from the dataclass of its options."""

import argparse
import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import tyro

from spola.arguments import flag

_VALUES = {int: "N", float: "X", Path: "FILE"}
_TEXTS = {
    **dict.fromkeys(["model", "tokenizer", "adapter", "base", "wandb", "column"], "NAME"),
    **dict.fromkeys(["data", "eval_data"], "SOURCE"),
    **dict.fromkeys(["chat_template", "strategy", "prompts", "gguf"], "FILE"),
    **dict.fromkeys(["skip_positions", "skip_samples"], "FROM:TO"),
    **dict.fromkeys(["train_only", "lora_targets"], "PATTERN"),
    "out": "PATH",
    "template_args": "JSON",
}


def _docstrings(kind: type) -> Iterator[tuple[str, str]]:
    for owner in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body  # type: ignore[attr-defined]
        for line, following in itertools.pairwise(body):
            if isinstance(line, ast.AnnAssign) and isinstance(following, ast.Expr):
                yield ast.unparse(line.target), " ".join(ast.literal_eval(following.value).split())


def _value(name: str, hint: Any) -> str:
    choices = [choice for choice in get_args(hint) if choice is not type(None)]
    if get_origin(hint) is Literal:
        return "{" + ",".join(map(str, choices)) + "}"
    if get_origin(hint) is tuple:
        each = _value(name, choices[0])
        return f"{each} [{each} ...]" if choices[-1] is ... else " ".join([each] * len(choices))
    return _value(name, choices[0]) if choices else _VALUES.get(hint) or _TEXTS.get(name, "TEXT")


def _default(value: object) -> str:
    """Where there is none to show, the docstring says what happens without the option."""
    if value is dataclasses.MISSING:
        return " Required."
    if value is None or value is False or value == () or value == "":
        return ""
    shown = "on" if value is True else " ".join(map(str, value)) if isinstance(value, tuple) else value
    return f" Default: {shown}."


def format_help(program: str, description: str | None, kind: Any) -> str:
    """`kind.TOPICS` may list the fields under each heading. argparse only lays the text out."""
    hints, texts = get_type_hints(kind, include_extras=True), dict(_docstrings(kind))
    topics = {name: title for title, names in getattr(kind, "TOPICS", {}).items() for name in names}
    order = {name: place for place, name in enumerate(topics)}
    parser = argparse.ArgumentParser(
        program, None, description, add_help=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys([*topics.values(), "Options"])}
    needed = []
    for field in sorted(dataclasses.fields(kind), key=lambda field: order.get(field.name, len(order))):
        hint, *marks = get_args(own) if get_origin(own := hints[field.name]) is Annotated else [own]
        if tyro.conf.Suppress in marks:
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        group, text = groups[topics.get(field.name, "Options")], texts.get(field.name, "") + _default(default)
        options: dict[str, Any] = {"help": text.replace("%", "%%")}
        if tyro.conf.Positional in marks:
            group.add_argument(field.name.upper(), **options)
            needed.append(field.name.upper())
        elif hint is bool:
            is_paired = tyro.conf.FlagCreatePairsOff not in marks
            group.add_argument(
                flag(field.name), action=argparse.BooleanOptionalAction if is_paired else "store_true", **options
            )
        else:
            group.add_argument(flag(field.name), metavar=(value := _value(field.name, hint)), **options)
            needed += [f"{flag(field.name)} {value}"] * (default is dataclasses.MISSING)
    parser.usage = " ".join([program, *needed, "[OPTIONS]"])
    return parser.format_help()
