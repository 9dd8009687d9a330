"""Runs a function once a module has been imported, without importing it.

It loads next to nothing itself, since `import spola` comes before the command can answer Ctrl-C quietly.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def after_import(name: str, hook: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watch(name, hook))


class _Watch:
    """Lets the other finders find the module, and stands in for its loader until it is loaded."""

    def __init__(self, name: str, hook: Callable[[ModuleType], object]) -> None:
        self._name, self._hook, self._is_asking = name, hook, False
        self._loader: Any = None

    def find_spec(self, name: str, _path: object, _target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self
        found: ModuleSpec | None = spec
        return found

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._name:  # Once, even if it is reloaded.
            self._name = ""
            self._hook(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
