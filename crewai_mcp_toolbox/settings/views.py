"""The checked description of a view: which tools it has, and how they are tailored."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypedDict

from ..exceptions import MCPConfigError
from ..helpers.names import spellings
from ..helpers.text import short_repr, suggest
from ..schema.values import snapshot
from .config import check_seconds


class Tailor(TypedDict, total=False):
    """What ``tailor`` may change of a tool."""

    name: str
    description: str
    timeout: float
    pin: Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    """One entry of ``tailor``. ``server`` is set where it stood in that server's entry."""

    pattern: str
    server: str | None = None
    name: str | None = None
    description: str | None = None
    timeout: float | None = None
    pin: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Selection:
    """The arguments of ``select``."""

    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    without: tuple[str, ...] = ()  # exact names
    servers: tuple[str, ...] | None = None
    read_only: bool = False
    tailor: tuple[Rule, ...] = ()
    middleware: tuple[Callable[..., Any], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Searching:
    """The arguments of ``searchable``."""

    always: tuple[str, ...]
    limit: int
    embed: Callable[..., Any] | None = field(repr=False)


@dataclass(frozen=True)
class Scripting:
    """``scriptable``, which has no arguments."""


Step = Selection | Searching | Scripting


def matches(patterns: Iterable[str], names: Iterable[str]) -> bool:
    """Whether a name or glob fits one of a tool's names, in the server's spelling or a framework's."""
    spelt = [each for name in names for each in spellings(name)]
    return any(pattern in spelt or (is_glob(pattern) and _fits(pattern, spelt)) for pattern in patterns)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def _fits(glob: str, names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for name in names)


def read_selection(
    patterns: object, exclude: object, server: object, read_only: object, tailor: object, middleware: object
) -> Selection:
    if not isinstance(read_only, bool):
        raise MCPConfigError(f"read_only must be true or false, not {type(read_only).__name__}.")
    return Selection(
        include=read_patterns("Each pattern", patterns, "a tool name or a glob; put * before a list") or None,
        exclude=read_patterns("exclude", exclude),
        servers=None if server is None else read_patterns("server", server, "a server's name, or a list of them"),
        read_only=read_only,
        tailor=read_tailor(tailor),
        middleware=read_middleware(middleware),
    )


def read_searching(always: object, limit: object, embed: Any) -> Searching:
    if embed is not None and not callable(embed):
        raise MCPConfigError(f"embed must be a function from texts to vectors, not {type(embed).__name__}.")
    return Searching(read_patterns("always", always), read_limit(limit), embed)


def read_limit(limit: object) -> int:
    if type(limit) is not int or limit < 1:
        raise MCPConfigError(f"limit must be a whole number, at least 1; got {short_repr(limit)}.")
    return limit


def read_patterns(key: str, patterns: object, wanted: str = "a list of tool names or glob patterns") -> tuple[str, ...]:
    if patterns is None or isinstance(patterns, str):
        return () if patterns is None else (patterns,)
    if not isinstance(patterns, list | tuple | set | frozenset) or not all(isinstance(p, str) for p in patterns):
        raise MCPConfigError(f"{key} must be {wanted}.")
    return tuple(sorted(patterns) if isinstance(patterns, set | frozenset) else patterns)


def read_middleware(given: object) -> tuple[Callable[..., Any], ...]:
    if given is not None and (not isinstance(given, list | tuple) or not all(map(callable, given))):
        raise MCPConfigError("middleware must be a list of functions that take (call, proceed).")
    return tuple(given or ())


def read_tailor(given: object, server: str | None = None) -> tuple[Rule, ...]:
    if given is None:
        return ()
    if not isinstance(given, Mapping) or not all(
        isinstance(k, str) and isinstance(v, Mapping) for k, v in given.items()
    ):
        raise MCPConfigError('tailor must map tool names or globs to dicts, as in {"git_*": {"pin": {"repo": "."}}}.')
    return tuple(_rule(pattern, server, changes) for pattern, changes in given.items())


def _rule(pattern: str, server: str | None, changes: Mapping[str, Any]) -> Rule:
    where, keys = f"tailor[{pattern!r}]", Tailor.__annotations__
    given = {key: value for key, value in changes.items() if value is not None}
    for key, value in given.items():
        if key not in keys:
            raise MCPConfigError(f"{where} has the unknown key {key!r}. {suggest(key, keys)}")
        if key in ("name", "description") and not (isinstance(value, str) and value.strip()):
            raise MCPConfigError(f"The {key} in {where} must be a non-empty string.")
    if "timeout" in given:
        given["timeout"] = check_seconds(f"The timeout in {where}", given["timeout"])
    pins = given.pop("pin", {})
    if not isinstance(pins, Mapping):
        raise MCPConfigError(f"The pin in {where} must be a dict of arguments and their values.")
    try:
        fixed = snapshot({name: None if callable(value) else value for name, value in pins.items()})
    except ValueError as error:
        raise MCPConfigError(f"The pin in {where} cannot be sent: {error}.") from None
    return Rule(pattern, server, pin={k: v if callable(v) else fixed[k] for k, v in pins.items()}, **given)
