"""The one interface above supervision: a tool source has a catalog, and takes requests.

Each feature wraps a source and is one again. A layer waits only through ``request.caller``, so that the same code
serves sync and async callers (``runtime/dispatch.py``).
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from ..exceptions import MCPConfigError, MCPToolInputError
from ..helpers.log import log
from ..runtime.dispatch import Caller
from ..schema import snapshot
from ..schema.values import is_small
from ..settings.config import check_seconds
from ..settings.targets import check_headers
from ..values.events import ToolCall
from ..values.results import ToolResult
from .catalog import Catalog, DerivedTool, Tool, input_error

if TYPE_CHECKING:
    from .call import Call

T = TypeVar("T")

NOTHING: Mapping[str, Any] = MappingProxyType({})


class Inputs(NamedTuple):
    """A checked copy of what a caller or a middleware gives for one call."""

    arguments: dict[str, Any]
    headers: Mapping[str, str] = NOTHING
    meta: Mapping[str, Any] = NOTHING
    timeout: float | None = None


@dataclass(slots=True)
class Attempt:
    """What became of one try at a call. Middleware may try more than once, or never."""

    server: str
    began: float = field(default_factory=monotonic)
    left_at: float | None = None
    sent: bool = False
    replica: int = 0
    session: int | None = None  # see Server.session
    protocol_version: str | None = None
    request_id: int | None = None


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """A call as one layer passes it to the next. A layer that changes it passes on a copy."""

    call: "Call"
    caller: Caller
    tool: Tool  # as the source that gets the request lists it
    arguments: dict[str, Any]
    headers: Mapping[str, str]
    meta: Mapping[str, Any]
    timeout: float | None
    pins: Mapping[str, Any]
    attempt: Attempt

    def replace(self, **changes: Any) -> "Request":
        given = self.arguments, self.headers, self.meta, self.timeout
        changed = Request(self.call, self.caller, self.tool, *given, self.pins, self.attempt)
        for name, value in changes.items():  # dataclasses.replace costs four times as much
            setattr(changed, name, value)
        return changed

    async def compute(self, value: object, work: Callable[..., T], *args: object) -> T:
        """Run work whose time grows with a JSON value. A large one must not hold up an event loop."""
        return work(*args) if self.caller.blocks or is_small(value) else await self.caller.compute(work, *args)

    def public(self) -> ToolCall:
        """A copy for users' code, whose edits reach nothing of ours."""
        arguments, meta = snapshot(self.arguments), snapshot(self.meta) if self.meta else {}
        requester = self.call.requester
        who = (None, None) if requester is None else (requester.agent, requester.task)
        return ToolCall(self.tool.public, arguments, self.call.id, dict(self.headers), meta, self.timeout, *who)


class Source(Protocol):
    def catalog(self) -> Catalog:
        """It never waits, and starts nothing."""

    def call(self, request: Request) -> Awaitable[ToolResult]: ...


class Wrapper:
    """A source that passes everything on. A feature overrides ``derive``, ``call`` or both."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.key = object()  # marks the tools that this layer derives; the layer itself would make a cycle
        self._cache: tuple[Catalog | None, Catalog] = (None, Catalog())
        if type(self).derive is Wrapper.derive:  # each call asks for the catalog, so it skips such layers
            self.catalog = inner.catalog  # type: ignore[method-assign]

    def catalog(self) -> Catalog:
        inner, (seen, derived) = self.inner.catalog(), self._cache
        if inner is not seen:
            before, derived = derived, self.derive(inner, derived)
            self._cache = (inner, derived)
            if before.tools:
                log_new_problems(derived, before, inner)
        return derived

    def derive(self, inner: Catalog, before: Catalog) -> Catalog:
        """This source's catalog. It is asked for only when the inner one has changed."""
        return inner

    def call(self, request: Request) -> Awaitable[ToolResult]:
        tool = request.tool
        is_own = tool.layer is self.key and isinstance(tool, DerivedTool)
        return self.inner.call(request.replace(tool=tool.inner) if is_own else request)  # type: ignore[attr-defined]


def read_inputs(name: object, arguments: object, headers: object, meta: object, timeout: object) -> Inputs:
    """Raises MCPToolInputError, or MCPConfigError for the timeout."""
    seconds = None if timeout is None else check_seconds("timeout", timeout)
    copied = read_arguments(name, arguments)
    try:
        checked = NOTHING if headers is None else check_headers(headers)
    except MCPConfigError as error:
        raise MCPToolInputError(f"The call to tool {name!r} has bad headers: {error} Nothing was sent.") from None
    try:
        extra = NOTHING if meta is None else snapshot(meta)
    except ValueError as error:
        words = f"The meta of the call to tool {name!r} is no JSON object ({error}). Nothing was sent."
        raise MCPToolInputError(words) from None
    return Inputs(copied, checked, extra, seconds)


def read_arguments(name: object, arguments: object) -> dict[str, Any]:
    """Raises MCPToolInputError."""
    if not isinstance(name, str):
        raise MCPToolInputError(f"A name must be a string, not {type(name).__name__}. Nothing was sent.")
    try:
        return snapshot(arguments)
    except ValueError as error:
        raise input_error(name, str(error)) from None


def log_new_problems(catalog: Catalog, *known: Catalog) -> None:
    for problem in catalog.problems:
        if not any(problem in other.problems for other in known):
            log.error("{problem} Until then a tool is left out.", problem=problem)
