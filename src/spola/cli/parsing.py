"""Finds the command that the words name, and reads its options."""

import argparse
import ast
import pkgutil
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from spola.cli import commands
from spola.terminal import printable


def _choose(group: ModuleType, program: str, words: list[str]) -> ModuleType:
    """The member of `group` that the first word names."""
    parser = argparse.ArgumentParser(program, description=group.__doc__)
    parser.add_argument("--version", action="version", version=f"spola {version('spola')}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for member in pkgutil.iter_modules(group.__path__):
        choices.add_parser(member.name, help=_summary(f"{group.__name__}.{member.name}"))
    return import_module(f"{group.__name__}.{parser.parse_args(words[:1]).command}")


def _summary(module: str) -> str:
    """The first line of its docstring. It is read rather than imported, so that no command waits for all the others."""
    spec = find_spec(module)
    assert spec is not None
    assert spec.origin is not None
    return (ast.get_docstring(ast.parse(Path(spec.origin).read_bytes())) or "").partition("\n")[0]


def parse(words: list[str]) -> tuple[ModuleType, Any]:
    """The command's module, and its `Options`."""
    command: ModuleType = commands
    program = "spola"
    while hasattr(command, "__path__"):
        command = _choose(command, program, words)
        program, words = f"{program} {words[0]}", words[1:]
    import tyro

    read = partial(tyro.cli, command.Options, prog=program, description=command.__doc__)
    if (shown := list(map(printable, words))) != words:
        read(args=shown)  # tyro quotes the words that it refuses as they are.
    options = read(args=words)
    if hasattr(command, "defaults"):
        options = read(args=words, default=command.defaults(options))
    return command, options
