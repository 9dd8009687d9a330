"""Describes what a program can rely on: public names with their signatures, and each command's flags with defaults."""

import contextlib
import dataclasses
import inspect
import io
import re
from importlib import import_module
from unittest import mock

from spola.cli import help as help_text, main

PACKAGES = ("spola", "spola.fleet", "spola.checkpoint", "spola.data", "spola.train", "spola.generate")
# What the public functions give, and what else the manual names.
OTHERS = {
    "launch": lambda spola: import_module("spola.launch").launch,
    "Plan": lambda spola: import_module("spola.resharding").Plan,
    "Block": lambda spola: import_module("spola.resharding").Block,
    "Channel": lambda spola: import_module("spola.channel.channel").Channel,
    "util": lambda spola: type(spola.fleet.util),
}
# Only Spola makes these, so their constructors are its own.
GIVEN = {"Routed", "Pending", "Plan", "Channel", "Corpus", "Examples", "DistributedOptimizer"}


def parameters(function):
    """Each as [name, kind, default]. A default that is no plain value is only said to be there."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return "..." if callable(value) or " at 0x" in repr(value) else repr(value)

    return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(function).parameters.values()]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("spola")


def members(name, value):
    if not inspect.isclass(value):
        yield name, parameters(value) if inspect.isfunction(value) else None
        return
    constructs = inspect.isfunction(value.__init__) and name.rpartition(".")[2] not in GIVEN
    yield name, parameters(value.__init__) if constructs else None
    for owner in filter(is_ours, value.__mro__):
        for member in {*vars(owner), *vars(owner).get("__annotations__", ())}:
            if not member.startswith("_"):
                found = getattr(value, member, None)
                yield f"{name}.{member}", parameters(found) if inspect.isroutine(found) and is_ours(found) else None


def names():
    spola, found = import_module("spola"), {}
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            found.update(members(f"{package.__name__}.{name}", getattr(package, name)))
    for name, get in OTHERS.items():
        found.update(members(name, get(spola)))
    return dict(sorted(found.items()))


def commands(words=()):
    """Each command's flags, as its help lists them, and the defaults of its options."""
    with (
        mock.patch.object(help_text, "format_help", wraps=help_text.format_help) as writer,
        contextlib.redirect_stdout(io.StringIO()) as shown,
        contextlib.suppress(SystemExit),
    ):
        main([*words, "--help"])
    if not writer.called:
        groups = (commands((*words, word)) for word in re.findall(r"(?m)^ {4}([a-z]+)\b", shown.getvalue()))
        return {name: command for group in groups for name, command in group.items()}
    fields = dataclasses.fields(writer.call_args.args[2])
    entries = re.findall(r"(?m)^  (--\S+(?: \S+)*)", shown.getvalue())  # The left column.
    flags = [flag for entry in entries for flag in re.findall(r"--[a-z0-9-]+(?: \{[^}]*\})?", entry)]
    defaults = {field.name: None if field.default is dataclasses.MISSING else repr(field.default) for field in fields}
    return {" ".join(words): {"flags": sorted(set(flags)), "defaults": defaults}}
