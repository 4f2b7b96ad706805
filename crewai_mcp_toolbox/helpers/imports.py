"""Imports what is slow to import on first use, without holding up the worker's loop."""

import importlib
import importlib.util
import os
import threading
from types import ModuleType

from .threads import in_thread

_imported: dict[str, ModuleType] = {}
_importing = threading.Lock()


async def import_off_loop(name: str, package: str | None) -> ModuleType:
    name = importlib.util.resolve_name(name, package)
    if name not in _imported:
        _imported[name] = await in_thread(_import, name)
    return _imported[name]


def _import(name: str) -> ModuleType:
    with _importing:
        return importlib.import_module(name)


# A fork waits for the import. Its child would otherwise have half a module, locked by a thread that it lacks.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )
