"""Tells the front's clients when a list or a resource has changed. The servers are subscribed to once, for all."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from ..core.readers import Requester, Subscriber
from ..settings import ServerSpec
from ..values.events import Event, ServerRespawned, ServerStarted, ServerStopped, ToolsChanged
from .front import INVALID_PARAMS, Failure, Front, Json

MOST_SUBSCRIPTIONS = 1000  # of one client
_TOOLS, _UPDATED = "notifications/tools/list_changed", "notifications/resources/updated"


class Listener:
    """The changes that one client has yet to hear of. Equal ones count once, so a slow client costs no memory."""

    def __init__(self, lists: set[str]) -> None:
        self.lists = lists  # the notifications that it wants
        self.uris: set[str] = set()
        self._unheard: dict[tuple[str, str | None], None] = {}
        self._woken = asyncio.Event()
        self._is_closed = False

    def tell(self, method: str, uri: str | None) -> None:
        if method in self.lists or (method == _UPDATED and uri in self.uris):
            self._unheard[method, uri] = None
            self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    async def __aiter__(self) -> AsyncIterator[tuple[str, Json]]:
        while await self._woken.wait() and not self._is_closed:
            self._woken.clear()
            unheard, self._unheard = self._unheard, {}
            for method, uri in unheard:
                yield method, {} if uri is None else {"uri": uri}


class Changes(Subscriber):
    """It is subscribed only while it has listeners, so that it does not keep a client alive."""

    def __init__(self, front: Front) -> None:
        self._front = front
        self._listeners: set[Listener] = set()
        self._tools: list[Json] = []
        self._tasks: set[asyncio.Task[Json]] = set()

    @contextlib.contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        if not self._listeners:
            self._loop, self._tools = asyncio.get_running_loop(), self._front.tools()
            self._front.gateway.subscribe(self)
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)
            for uri in list(listener.uris):
                self.unsubscribe(listener, uri)
            if not self._listeners:
                self._front.gateway.unsubscribe(self)

    async def subscribe(self, listener: Listener, uri: str) -> None:
        """Raises ``Failure``."""
        if len(listener.uris) >= MOST_SUBSCRIPTIONS:
            raise Failure(INVALID_PARAMS, f"One client may subscribe to {MOST_SUBSCRIPTIONS} resources.")
        listener.uris.add(uri)  # first, since the server may announce a change before it answers
        try:
            await self._ask("resources/subscribe", uri)
        except BaseException:
            listener.uris.discard(uri)
            raise

    def unsubscribe(self, listener: Listener, uri: str) -> None:
        if uri in listener.uris:
            listener.uris.remove(uri)
            if not any(uri in other.uris for other in self._listeners):
                self._ask_later("resources/unsubscribe", uri)

    # What the client tells us, on a thread of its own

    def server_event(self, spec: ServerSpec, event: Event) -> None:
        if isinstance(event, ToolsChanged):
            self._on_loop(self._compare_tools)
        elif isinstance(event, ServerStarted | ServerRespawned | ServerStopped):
            self._on_loop(self._server_changed, not isinstance(event, ServerStopped))

    def server_notified(self, method: str, params: Json) -> None:
        if not self._front.is_view:
            self._on_loop(self._tell, method, str(params.get("uri")) if method == _UPDATED else None)

    def _on_loop(self, function: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *args, context=contextvars.Context())

    # The inside

    def _tell(self, method: str, uri: str | None = None) -> None:
        for listener in self._listeners:
            listener.tell(method, uri)

    def _compare_tools(self) -> None:
        """A change to a tool that is not served is nobody's business."""
        before, self._tools = self._tools, self._front.tools()
        if self._tools != before:
            self._tell(_TOOLS)

    def _server_changed(self, is_up: bool) -> None:
        """A new process may list other things, and has no subscriptions."""
        for feature in ("resources", "prompts"):
            if self._front.offering(feature):
                self._tell(f"notifications/{feature}/list_changed")
        for uri in {uri for listener in self._listeners for uri in listener.uris} if is_up else ():
            self._ask_later("resources/subscribe", uri)

    async def _ask(self, method: str, uri: str) -> Json:
        return await self._front.answer(method, {"uri": uri}, Requester(), lambda _: None)

    def _ask_later(self, method: str, uri: str) -> None:
        def forget(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # nobody waits for it, and a server that is down is reported elsewhere

        if self._front.gateway.is_up:
            self._tasks.add(task := asyncio.create_task(self._ask(method, uri)))
            task.add_done_callback(forget)
