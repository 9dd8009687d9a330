"""fsspec's file systems."""

from typing import Any


def path_on(fs: Any, name: str) -> str:
    """A path or URL as the file system spells it in its listings."""
    return str(fs._strip_protocol(name))
