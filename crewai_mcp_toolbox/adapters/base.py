"""What all adapters share: a tool's definition for a model, and calls whose arguments a model wrote."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

from ..core.catalog import NO_SERVER, Catalog, copy_of
from ..core.readers import Requester, Subscriber
from ..exceptions import MCPConfigError, MCPToolError, MCPToolExecutionError
from ..gateway import Gateway, Job
from ..helpers.log import alert
from ..helpers.names import safe_names
from ..helpers.text import encodable
from ..layers.paging import PAGE_CHARS, READER
from ..runtime.dispatch import Caller, is_pause
from ..schema import Aliases, Schema, plain_schema
from ..settings import ServerSpec
from ..values.events import Event
from ..values.results import ToolResult, ToolSpec
from ..view import MCPView
from .images import Image, usable_images
from .turn import Access

T = TypeVar("T")
S = TypeVar("S", bound=Subscriber)

MOST_TOOLS = 128
"""What OpenAI's chat API takes in one request, as do Azure and most that copy it."""

_readers: "weakref.WeakKeyDictionary[Gateway, str]" = weakref.WeakKeyDictionary()  # the name of each view's reader


@dataclass(slots=True)
class Reply:
    """The outcome of a model's call. For a failure, ``text`` starts ``Error:``."""

    text: str
    images: list[Image]
    error: Exception | None
    sent: bool
    structured: Any


class Model(Requester):
    """The model of a framework whose tools are fixed. Its window is not known."""

    page_chars = PAGE_CHARS

    def __init__(self, view: MCPView) -> None:
        super().__init__()
        self._gateway = gateway_of(view)

    def reader_name(self) -> str:
        return _readers.get(self._gateway, READER.spec.name)


class Adapter(ABC, Generic[T]):
    """Lists a client's tools for a framework whose tools are fixed while an agent runs."""

    def __init__(self, client: MCPView) -> None:
        """Takes an ``MCPClient`` or an ``MCPView``. Raises MCPConfigError for anything else."""
        self.client = client
        self._gateway = gateway_of(client)
        self._names: dict[str, str] = {}
        self._warned = False

    def list_tools(self) -> list[T]:
        """The current tools. First use starts the servers, and raises MCPToolError if they do not start."""
        return self._gateway.block(self._list)

    async def alist_tools(self) -> list[T]:
        """``list_tools``, awaited."""
        return await self._gateway.awaiting(self._list)

    async def _list(self, caller: Caller) -> list[T]:
        await self._gateway.settled_catalog(caller)
        tools = catalog_of(self.client).tools
        specs = [tool.spec for tool in tools.values()] + [READER.spec] * bool(tools and READER.spec.name not in tools)
        return await caller.compute(lambda: self._tools(copy_of(specs)))  # many schemas take a while to convert

    @abstractmethod
    def _tool(self, spec: ToolSpec, name: str) -> T: ...

    def _tools(self, specs: Sequence[ToolSpec]) -> list[T]:
        if len(specs) > MOST_TOOLS and not self._warned:  # which provider will get them is not known here
            self._warned = True
            warn_of_count(len(specs), MOST_TOOLS, "OpenAI")
        given = {**self._names, READER.spec.name: _name_reader(self._gateway)}
        self._names = names = safe_names([spec.name for spec in specs], given=given)
        return [self._tool(spec, names[spec.name]) for spec in specs]


class ServerEvents(Subscriber):
    """Keeps a client's server events for a framework that is still loading while the servers boot."""

    def __init__(self) -> None:
        self._receiver: Callable[[ServerSpec, Event, datetime], None] | None = None
        self._kept: deque[tuple[ServerSpec, Event, datetime]] = deque(maxlen=1000)
        self._passing = threading.Lock()  # never waited for, since a fork may have copied it held

    def server_event(self, spec: ServerSpec, event: Event) -> None:
        self._kept.append((spec, event, datetime.now()))
        self.pass_on(self._receiver)

    def pass_on(self, receiver: Callable[[ServerSpec, Event, datetime], None] | None) -> None:
        """Those that were kept, and all later ones. The first receiver stays."""
        self._receiver = self._receiver or receiver
        while self._receiver is not None and self._kept and self._passing.acquire(blocking=False):
            try:
                if self._kept:
                    self._receiver(*self._kept.popleft())
            finally:
                self._passing.release()


def _name_reader(gateway: Gateway) -> str:
    """The lists of views that share no tool may be given to one agent, so their readers need different names."""

    def reachable(view: Gateway) -> set[str]:
        return {name for name, tool in view.finder.source.catalog().tools.items() if tool.server}

    if gateway not in _readers:
        own = reachable(gateway)
        taken = {name for other, name in _readers.copy().items() if other.is_up and own.isdisjoint(reachable(other))}
        names = [READER.spec.name, *(f"{READER.spec.name}_{n + 2}" for n in range(len(taken)))]
        _readers[gateway] = next(name for name in names if name not in taken)
    return _readers[gateway]


def subscriber(gateway: Gateway, kind: type[S]) -> S:
    """The client's one subscriber of this kind. Should two threads each add one, both go on with the first."""
    if not any(isinstance(each, kind) for each in gateway.subscribers):
        gateway.subscribe(kind())
    return next(each for each in gateway.subscribers if isinstance(each, kind))


def gateway_of(view: MCPView) -> Gateway:
    """Raises MCPConfigError for anything but a client or view."""
    if not isinstance(view, MCPView):
        raise MCPConfigError(
            f"Expected an MCPClient, such as a toolset's .client, or a view of one; got {type(view).__name__}."
        )
    return view.__gateway__()


def catalog_of(view: MCPView) -> Catalog:
    """The view's tools as a model gets them. It starts nothing."""
    return gateway_of(view).model_source.catalog()


def call(view: MCPView, name: str, arguments: object, shown_as: str | None = None, **how: Any) -> Reply:
    """Make a call that a model wrote. It raises nothing but a framework's own pause.

    With ``shown_as``, the name by which the model knows the tool, the reply has the images. ``how`` is for ``Call``.
    """
    gateway = gateway_of(view)
    return gateway.block(_replying(gateway, name, arguments, shown_as, how))


async def acall(view: MCPView, name: str, arguments: object, shown_as: str | None = None, **how: Any) -> Reply:
    """``call``, awaited."""
    gateway = gateway_of(view)
    return await gateway.awaiting(_replying(gateway, name, arguments, shown_as, how))


def _replying(gateway: Gateway, name: str, arguments: object, shown_as: str | None, how: dict[str, Any]) -> Job[Reply]:
    made, job = gateway.call(name, arguments, for_model=True, **how)

    async def reply(caller: Caller) -> Reply:
        try:
            result, failure = await job(caller), None
        except Exception as error:
            if is_pause(error):
                raise
            content = error.result.content if isinstance(error, MCPToolExecutionError) else ()
            result, failure = ToolResult(error_text(error), content), error.with_traceback(None)
        images = []
        if shown_as is not None and any(block.data for block in result.content):
            config = gateway.setup.settings_of(made.attempts[-1].server if made.attempts else NO_SERVER).config
            images = await caller.compute(usable_images, result.content, shown_as, config)
        return Reply(result.text, images, failure, made.sent, result.structured)

    return reply


def access_of(view: MCPView, name: str, arguments: object) -> Access | None:
    """What a call would touch, or None if it needs no order. For ``call_mcp_tool`` that is up to the real tool."""
    gateway, catalog = gateway_of(view), catalog_of(view)
    tool = catalog.get(name) or catalog.unlisted.get(name)
    if name == "call_mcp_tool" and isinstance(arguments, Mapping) and isinstance(real := arguments.get("name"), str):
        tool = catalog.unlisted.get(real) or catalog.get(real) or tool
    server = NO_SERVER if tool is None else tool.spec.server
    if gateway.setup.settings_of(server).config.parallel_writes:
        return None
    return Access(gateway.identity, server or None, tool is None or not tool.is_read_only)


def description(spec: ToolSpec) -> str:
    return spec.description or encodable(spec.title or str(spec.annotations.get("title") or spec.name))


def plain_parameters(schema: Schema) -> dict[str, Any]:
    return Aliases(schema).applied(plain_schema(schema))


def error_text(error: BaseException) -> str:
    if isinstance(error, MCPToolError):
        return encodable(f"Error: {error}")
    return f"Error: the call failed unexpectedly ({type(error).__name__}), and may have run."


def warn_of_count(count: int, limit: int, provider: str) -> None:
    alert(
        "{count} tools are more than the {limit} that {provider} takes in one request. "
        "Give the model searchable() in their place, or fewer of them with select().",
        count=count,
        limit=limit,
        provider=provider,
    )


def missing_extra(extra: str, package: str) -> ImportError:
    return ImportError(
        f"This adapter needs {package}. Run `pip install {package}`, "
        f'or `pip install ".[{extra}]"` in a checkout of crewai-mcp-toolbox.'
    )
