"""What a confined server may reach. ``process.sandbox`` enforces it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..exceptions import MCPConfigError
from ..helpers.text import suggest

_KEYS = ("read", "write", "network")


@dataclass(frozen=True)
class Sandbox:
    """The paths are absolute."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    network: bool = False
    hidden: tuple[str, ...] = ()  # A config file denies these. The server does not start if it would see one.


def read_sandbox(value: object) -> Sandbox | None:
    """Check the ``sandbox`` argument. None means that the server is not confined. Raises MCPConfigError."""
    if isinstance(value, Sandbox):
        return value
    if value is None or isinstance(value, bool):
        return Sandbox() if value else None
    if not isinstance(value, Mapping):
        raise MCPConfigError(f"sandbox must be true, or a dict of read, write and network, not {type(value).__name__}.")
    for key in value:
        if key not in _KEYS:
            raise MCPConfigError(f"sandbox has no key {key!r}. {suggest(key, _KEYS)}")
    if not isinstance(network := value.get("network", False), bool):
        raise MCPConfigError("sandbox's network must be true or false. It cannot be limited to some hosts.")
    return Sandbox(_paths("read", value.get("read", ())), _paths("write", value.get("write", ())), network)


def is_within(path: str, folder: str) -> bool:
    """Whether the path is the folder or lies in it, once links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _paths(key: str, given: object) -> tuple[str, ...]:
    if not isinstance(given, list | tuple):
        raise MCPConfigError(f"sandbox's {key} must be a list of paths, not {type(given).__name__}.")
    paths = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    if not all(isinstance(path, str) and path and "\0" not in path for path in paths):
        raise MCPConfigError(f"Each item of sandbox's {key} must be a path; use '.' for the current directory.")
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)
