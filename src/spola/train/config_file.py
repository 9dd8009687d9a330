"""Reads settings from a TOML file, whose keys are the flags' names."""

import tomllib
from pathlib import Path
from typing import Any

from spola.options import read_options
from spola.train.settings import Settings


def read_config(path: Path) -> dict[str, Any]:
    """The file's values, checked and keyed by the fields of `Settings`."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, as TOML must be ({error}). Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from error
    if not table:
        raise ValueError(f"{path} sets nothing. Fill it in, as in: steps = 100")
    for key, value in table.items():
        if isinstance(value, dict):
            raise ValueError(f"{path} has a table [{key}], but settings go at the top level, as in: steps = 100")
    return read_options(Settings, table, str(path))
