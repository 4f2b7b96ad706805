"""Settings as plain, versioned data for pickles, so that no later layout has to keep a class of ours in place."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from ..exceptions import MCPConfigError
from .auth import OAuth
from .config import MCPConfig, given_settings
from .restrictions import Restriction, as_hosts_spell, never, only
from .sandbox import Sandbox
from .spec import Program, Remote, ServerSpec, Setup
from .views import Rule, Scripting, Searching, Selection

VERSION = 3
_KIND = "__kind__"
_KINDS: dict[str, Any] = {
    "setup": Setup,
    "server": ServerSpec,
    "program": Program,
    "sandbox": Sandbox,
    "remote": Remote,
    "oauth": OAuth,
    "config": MCPConfig,
    "restriction": Restriction,
    "rule": Rule,
    "selection": Selection,
    "searching": Searching,
    "scripting": Scripting,
}
_NAMES = {cls: name for name, cls in _KINDS.items()}
_USERS_OWN = {"pin", "env", "headers", "lock"}  # their keys could be anything


def to_data(value: object) -> dict[str, Any]:
    return {"version": VERSION, "value": _plain(value)}


def from_data(data: Mapping[str, Any]) -> Any:
    """Raises MCPConfigError for the data of a later release."""
    if data["version"] > VERSION:
        raise MCPConfigError(
            f"This was stored in format {data['version']}, by a later crewai-mcp-toolbox. Upgrade to open it."
        )
    return _rebuilt(data["value"])


def _plain(value: Any) -> Any:
    if type(value) in _NAMES:
        members = {each.name: getattr(value, each.name) for each in fields(value)}
        given = given_settings(value) if isinstance(value, MCPConfig) else members
        return {_KIND: _NAMES[type(value)], **_plain(given)}
    if type(value) is dict:
        return {key: item if key in _USERS_OWN else _plain(item) for key, item in value.items()}
    return tuple(map(_plain, value)) if type(value) is tuple else value


def _rebuilt(value: Any) -> Any:
    if type(value) is dict:
        members = {key: item if key in _USERS_OWN else _rebuilt(item) for key, item in value.items()}
        if members.get(_KIND) == "denied":  # Format 2 kept OpenCode's rules so.
            return _from_denied(members["server"], members["rules"])
        if members.get(_KIND) == "server":
            members["restrictions"] = tuple(_upgraded(members["restrictions"]))
        return _KINDS[members.pop(_KIND)](**members) if _KIND in members else members
    return tuple(map(_rebuilt, value)) if type(value) in (tuple, list) else value


def _from_denied(server: str, rules: tuple[tuple[str, bool], ...]) -> Restriction:
    return Restriction(
        "permission",
        tuple(((glob,), "deny" if off else "allow") for glob, off in rules),
        (as_hosts_spell(f"{server}_"),),
    )


def _upgraded(restrictions: tuple[Any, ...]) -> Iterator[Restriction]:
    """In format 2 a restriction was a pair: the only tools that may be used, or None, and those that may not."""
    for each in restrictions:
        allowed, denied = (None, each) if isinstance(each, Restriction) else (getattr(n, "given", n) for n in each)
        if allowed is not None:
            yield only("its restrictions", allowed)
        yield denied if isinstance(denied, Restriction) else never("its restrictions", denied)
