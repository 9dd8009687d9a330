"""Finds the command that the words name, and reads its options."""

import argparse
import ast
import dataclasses
import inspect
import re
import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from spola.arguments import flag
from spola.cli import commands
from spola.options import likely_meant
from spola.terminal import printable, say


def _choose(program: str, description: str | None, summaries: Mapping[str, str | None], words: list[str]) -> str:
    """The choice that the first word names."""
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("--version", action="version", version=f"spola {version('spola')}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in summaries.items():
        choices.add_parser(name, help=(summary or "").partition("\n")[0])
    return str(parser.parse_args(words[:1]).command)


def _refuse_unknown_flags(program: str, words: list[str], names: list[str]) -> None:
    for word in words:
        typed = re.fullmatch(r"(--([A-Za-z][\w-]*))(=.*)?", word, re.DOTALL)
        if typed and (name := typed[2].replace("-", "_")) not in names and name.removeprefix("no_") not in names:
            meant = likely_meant(name, names)
            hint = f"Did you mean {flag(meant)}? " if meant else ""
            say(f"{program} has no option {typed[1]}. {hint}`{program} --help` lists them.")
            sys.exit(2)


def parse(words: list[str]) -> tuple[ModuleType, Any]:
    """The command's module, and its options."""
    folder = Path(commands.__path__[0])
    # Docstrings are read rather than imported, so that no command waits for all the others.
    summaries = {
        path.stem: ast.get_docstring(ast.parse(path.read_bytes())) for path in sorted(folder.glob("[a-z]*.py"))
    }
    command = import_module(f"{commands.__name__}.{_choose('spola', commands.__doc__, summaries, words)}")
    program, words, kind, description = f"spola {words[0]}", words[1:], command.Options, command.__doc__
    if choices := getattr(command, "CHOICES", None):
        kind = choices[_choose(program, description, {name: kind.__doc__ for name, kind in choices.items()}, words)]
        program, words, description = f"{program} {words[0]}", words[1:], inspect.getdoc(kind)

    import tyro

    from spola.cli.help import format_help

    if {"-h", "--help"} & set(words):
        print(format_help(program, description, kind), end="")
        sys.exit(0)
    _refuse_unknown_flags(program, words, [field.name for field in dataclasses.fields(kind)])
    read = partial(tyro.cli, kind, prog=program, description=description)
    if (shown := list(map(printable, words))) != words:
        read(args=shown)  # tyro quotes the words that it refuses as they are.
    options = read(args=words)
    if hasattr(command, "defaults"):
        options = read(args=words, default=command.defaults(options))
    return command, options
