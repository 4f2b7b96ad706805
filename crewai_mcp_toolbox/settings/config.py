"""Time limits and other settings."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from typing_extensions import Self

from ..exceptions import MCPConfigError
from ..helpers.text import short_repr, suggest

_OFF_BY_DEFAULT = {"max_result_chars", "page_chars", "idle_timeout", "max_concurrency", "max_memory_bytes"}
_MAY_BE_NONE = {"health_check_interval", "respawn_window", "protocol_version", "model_takes_images", *_OFF_BY_DEFAULT}
_FLAGS = {"send_nulls", "strict_schemas", "parallel_writes", "mask_secrets", "model_takes_images"}
_LEAST_COUNT = {
    **dict.fromkeys(("max_respawns", "max_images"), 0),
    **dict.fromkeys(("max_message_bytes", "max_result_chars", "page_chars", "max_concurrency", "max_memory_bytes"), 1),
}
REVISIONS = ("2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
"""The protocol revisions that we speak, newest first."""


class _Checked:
    """Sees the keywords before ``__init__`` fills in defaults, and so knows which were given."""

    def __new__(cls, /, **settings: Any) -> Self:
        config = super().__new__(cls)
        vars(config)["_given"] = {key: _checked(key, value) for key, value in settings.items()}
        return config


@dataclass(frozen=True, kw_only=True)
class MCPConfig(_Checked):
    """Settings for one server, given by keyword. Times are in seconds; docs/api.md explains each.

    Raises:
        MCPConfigError: A key is unknown, or a value is out of range.
    """

    worker_startup_timeout: float = 60
    per_call_timeout: float = 60
    tool_execution_timeout: float = 90
    batch_execution_timeout: float = 180
    health_check_interval: float | None = 10
    health_check_timeout: float = 5
    max_respawns: int = 3
    respawn_window: float | None = 600
    shutdown_timeout: float = 5
    max_message_bytes: int = 64 * 1024 * 1024
    max_result_chars: int | None = None
    send_nulls: bool = False
    protocol_version: str | None = None
    strict_schemas: bool = False
    max_images: int = 3
    page_chars: int | None = None
    idle_timeout: float | None = None
    max_concurrency: int | None = None
    max_memory_bytes: int | None = None
    parallel_writes: bool = False
    mask_secrets: bool = True
    model_takes_images: bool | None = None

    def __post_init__(self) -> None:
        given = given_settings(self)
        vars(self).update(given)
        # Two limits bound a call. If only one is set, the other's default is raised so that it never cuts in first.
        if "tool_execution_timeout" not in given:
            margin = MCPConfig.tool_execution_timeout - MCPConfig.per_call_timeout
            vars(self)["tool_execution_timeout"] = max(self.tool_execution_timeout, self.per_call_timeout + margin)
        elif "per_call_timeout" not in given:
            vars(self)["per_call_timeout"] = max(self.per_call_timeout, self.tool_execution_timeout)


class ConfigKeys(TypedDict, total=False):
    """The same settings as a dict, so that a type checker sees a mistyped key."""

    worker_startup_timeout: float
    per_call_timeout: float
    tool_execution_timeout: float
    batch_execution_timeout: float
    health_check_interval: float | None
    health_check_timeout: float
    max_respawns: int
    respawn_window: float | None
    shutdown_timeout: float
    max_message_bytes: int
    max_result_chars: int | None
    send_nulls: bool
    protocol_version: str | None
    strict_schemas: bool
    max_images: int
    page_chars: int | None
    idle_timeout: float | None
    max_concurrency: int | None
    max_memory_bytes: int | None
    parallel_writes: bool
    mask_secrets: bool
    model_takes_images: bool | None


def given_settings(config: object) -> dict[str, Any]:
    """Only the keys that the user set, so that a server's own config can be laid over the shared one."""
    if isinstance(config, MCPConfig):
        return dict(vars(config)["_given"])
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise MCPConfigError(f"config must be a dict or an MCPConfig, not {type(config).__name__}.")
    return {str(key): value for key, value in config.items()}


def check_seconds(key: str, value: object) -> float:
    """The seconds to wait. A huge number means for ever, and is cut to one that no lock or timer overflows on."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        off = ", or None to turn it off" if key in _MAY_BE_NONE else ""
        raise MCPConfigError(f"{key} must be a positive, finite number of seconds{off}; got {short_repr(value)}.")
    return min(value, threading.TIMEOUT_MAX / 4)


def _checked(key: str, value: object) -> object:
    keys = [field.name for field in fields(MCPConfig)]
    if key not in keys:
        raise MCPConfigError(f"Unknown config key {key!r}. {suggest(key, keys)}")
    if value is None and key in _MAY_BE_NONE:
        return None
    if key in _FLAGS:
        if not isinstance(value, bool):
            raise MCPConfigError(f"{key} must be True or False; got {short_repr(value)}.")
    elif key == "protocol_version":
        if value not in REVISIONS:
            raise MCPConfigError(
                f"protocol_version is one of {', '.join(REVISIONS)}, or None to negotiate; got {short_repr(value)}."
            )
    elif key in _LEAST_COUNT:
        if type(value) is not int or value < _LEAST_COUNT[key]:
            raise MCPConfigError(
                f"{key} must be a whole number, at least {_LEAST_COUNT[key]}; got {short_repr(value)}."
            )
    else:
        return check_seconds(key, value)
    return value
