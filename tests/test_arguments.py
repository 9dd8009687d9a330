"""The library names arguments, and only the command names flags."""

import ast
import re
from pathlib import Path

import pytest

import spola
from spola.cli import main
from spola.data import load_samples


def test_no_layer_below_the_commands_names_a_flag():
    source = Path(spola.__file__).parent
    commands = {source / name for name in ("cli", "bench", "train", "generate")}
    paths = [path for path in source.rglob("*.py") if commands.isdisjoint(path.parents)]
    assert len(paths) > 100
    for path in paths:
        for statement in ast.walk(ast.parse(path.read_text())):
            if isinstance(statement, ast.Raise | ast.Return | ast.arguments) or "exit(" in ast.unparse(statement)[:9]:
                assert not re.search(r"[ '\"]--[a-z]", ast.unparse(statement)), path


def test_one_error_names_the_argument_in_python_and_the_flag_under_the_command(tmp_path):
    (path := tmp_path / "tokens.bin").write_bytes(bytes(64))
    with pytest.raises(SystemExit, match="Give --token-type uint16"):
        main(["train", "--preview", "1", "--data", str(path)])
    with pytest.raises(ValueError, match="Give token_type uint16"):
        load_samples(path, None, 4)
