"""The module names that pickles of earlier releases hold. Nothing else uses them.

Each leads to where its classes live now. Those have only gained fields with defaults, so the stored state still fits.
"""

import importlib
import sys
import types
from typing import Any

_MOVED = {
    "auth": "settings.auth",
    "config": "settings.config",
    "events": "values.events",
    "results": "values.results",
    "servers": "settings",
    "servers.spec": "settings.spec",
    "settings.environments": "settings.targets",
    "status": "values.status",
}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that walk sys.modules must not set off imports
            raise AttributeError(name)
        now = _MOVED[self.__name__.removeprefix(f"{__package__}.")]
        return getattr(importlib.import_module(f".{now}", __package__), name)


def install() -> None:
    for old in _MOVED:
        module = sys.modules[f"{__package__}.{old}"] = _Moved(f"{__package__}.{old}")
        module.__path__ = []
