"""The SDK's server, which does the handshake and checks each request. The front's whole use of SDK 1 or 2 is here.

The SDK's typed models would rewrite a URI, drop members that they do not know, and refuse a whole result for one odd
block. So the front reads each request's own params, and its results go out as they are.
"""

import asyncio
import contextlib
import contextvars
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, cast

import anyio
import mcp
from mcp import types
from mcp.server import InitializationOptions, Server
from mcp.server.session import ServerSession
from mcp.server.streamable_http import StreamableHTTPServerTransport
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.message import ServerMessageMetadata, SessionMessage
from pydantic import RootModel, TypeAdapter

from ..exceptions import MCPToolError
from ..helpers.log import log
from ..version import __version__
from .front import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, Failure, Json
from .session import LISTEN, Incoming, Service, Session

__all__ = ["StreamableHTTPServerTransport"]

NAME = "crewai-mcp"
IS_SDK_1 = hasattr(mcp, "McpError")
VISIT = "crewai_mcp_toolbox.visit"  # the key of a ``Visit`` in an ASGI scope

# The methods that the front answers, each with the least result that the SDK accepts for it.
_FRESH = {"ttlMs": 0, "cacheScope": "private"}
_METHODS: dict[str, Json] = {
    "tools/list": {"tools": [], **_FRESH},
    "tools/call": {"content": []},
    "resources/list": {"resources": [], **_FRESH},
    "resources/templates/list": {"resourceTemplates": [], **_FRESH},
    "resources/read": {"contents": [], **_FRESH},
    "resources/subscribe": {},
    "resources/unsubscribe": {},
    "prompts/list": {"prompts": [], **_FRESH},
    "prompts/get": {"messages": []},
    "completion/complete": {"completion": {"values": []}},
    "logging/setLevel": {},
    LISTEN: {"_meta": {"io.modelcontextprotocol/subscriptionId": 0}},
}
_NO_SUCH_RESOURCE = -32002  # before 2026-07-28
_MESSAGE: TypeAdapter[Any] = TypeAdapter(types.JSONRPCMessage)
_Request, _Notification, _Result = types.Request[Json, str], types.Notification[Json, str], RootModel[Json]


@dataclass
class Visit:
    """One HTTP request. The SDK goes on with a call whose client has hung up, so the front watches for that itself."""

    ended: asyncio.Future[None] = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    context: contextvars.Context = field(default_factory=contextvars.copy_context)


def read_message(message: object) -> SessionMessage:
    """Raises ValueError if it is not JSON-RPC."""
    return SessionMessage(_MESSAGE.validate_python(message))


def written(item: SessionMessage) -> bytes:
    return item.message.model_dump_json(by_alias=True, exclude_none=True).encode()


async def run_session(service: Service, greeting: Json, read: Any, write: Any) -> None:
    """Serve one client on the SDK's pair of streams, until they close."""

    async def notify(method: str, params: Json) -> None:
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await write.send(read_message({"jsonrpc": "2.0", "method": method, "params": params}))

    session = Session(service, notify)
    options = InitializationOptions.model_validate({"server_name": NAME, "server_version": __version__, **greeting})
    try:
        if IS_SDK_1:
            await _OnSDK1(session).run(read, write, options)
        else:
            await _on_sdk_2(service, session).run(read, write, options)
    finally:
        session.close()


@contextlib.asynccontextmanager
async def stateless_app(service: Service) -> AsyncIterator[Any]:
    """The ASGI application for requests of revision 2026-07-28, which only SDK 2 knows."""
    manager = StreamableHTTPSessionManager(_on_sdk_2(service, None), stateless=True, max_request_body_size=2**63)
    async with manager.run():
        yield manager.handle_request


def _incoming(peer: Any, request_id: Any, method: str, params: Json, http: Any, *given_up: Any) -> Incoming:
    """``peer`` is the SDK's ``ServerSession``, and ``http`` is Starlette's request, if there is one."""
    related = str(request_id) if IS_SDK_1 else request_id  # SDK 1 takes the id 0 for no id

    async def notify(method: str, params: Json) -> None:
        await peer.send_notification(_Notification(method=method, params=params), related)

    async def ask(params: Json) -> Json:
        question = _Request(method="elicitation/create", params=params)
        metadata = ServerMessageMetadata(related_request_id=related)
        return cast(Json, (await peer.send_request(question, _Result, metadata=metadata)).root)

    asks = (peer.client_params.capabilities if IS_SDK_1 else peer.client_capabilities).elicitation
    visit: Visit | None = None if http is None else http.scope[VISIT]
    return Incoming(
        request_id,
        method,
        params,
        notify,
        ask,
        answers_forms=asks is not None and (asks.form is not None or asks.url is None),
        is_stateless=not IS_SDK_1 and _is_stateless(peer.protocol_version),
        given_up=given_up if visit is None else (*given_up, visit.ended),
        context=visit.context if visit else None,
    )


def _is_stateless(version: str) -> bool:
    return version >= "2026"


async def _answer(session: Session, incoming: Incoming) -> Json:
    """Raises only ``Failure``, since the SDK would send the words of any other exception to the client."""
    try:
        return await session.answer(incoming)
    except (Failure, anyio.BrokenResourceError, anyio.ClosedResourceError):
        raise
    except Exception as error:
        log.error("A served request raised", method=incoming.method, error=type(error).__name__)
        raise Failure(INTERNAL_ERROR, f"The front failed ({type(error).__name__}). The request may have run.") from None


def _on_sdk_2(service: Service, session: Session | None) -> Any:
    """The SDK's handlers give an empty result in the revision's own form, and the front's is laid over that."""

    async def empty(context: Any, _: object) -> Json:
        kind = {"resultType": "complete"} if _is_stateless(context.protocol_version) else {}
        return {**kind, **_METHODS[context.method]}

    async def relay(context: Any, call_next: Any) -> Any:
        result, method = await call_next(context), context.method
        if method == "server/discover":
            return {**result, **await greeting()}
        if method == "initialize" and session is not None:
            session.open()
        if method not in _METHODS:
            return result
        incoming = _incoming(context.session, context.request_id, method, context.params or {}, context.request)
        try:
            answer = await _answer(Session(service) if incoming.is_stateless or not session else session, incoming)
        except Failure as failure:
            is_renumbered = incoming.is_stateless and failure.code == _NO_SUCH_RESOURCE
            code = INVALID_PARAMS if is_renumbered else failure.code
            raise cast(Any, mcp).MCPError(code, failure.message, failure.data) from None
        meta = {**answer.get("_meta", {}), **result.get("_meta", {})} if method != LISTEN else answer["_meta"]
        return {**({} if "inputRequests" in answer else result), **answer, **({"_meta": meta} if meta else {})}

    async def greeting() -> Json:
        try:
            return await service.front.greeting()
        except MCPToolError as error:
            failure = await service.front.failure(error, sent=False)
            raise cast(Any, mcp).MCPError(failure.code, failure.message, failure.data) from None

    server: Any = Server(NAME, version=__version__)
    server.get_tool_input_schema = service.front.input_schema
    server.middleware.append(relay)
    for method in _METHODS:
        server.add_request_handler(method, types.RequestParams, empty)
    return server


class _OnSDK1:
    """It reads the SDK's ``ServerSession`` itself, because the loop of SDK 1's ``Server`` has two traps.

    That loop swaps the process's warning filters around each request, which requests that overlap never undo. And it
    loses a cancellation that comes right behind its request, so cancellations are taken out of the stream here.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        # By the id of each request that is under way. An entry goes with its request, also one that the SDK refuses.
        self._cancelled: weakref.WeakValueDictionary[object, asyncio.Future[None]] = weakref.WeakValueDictionary()

    async def run(self, read: Any, write: Any, options: InitializationOptions) -> None:
        feed, fed = anyio.create_memory_object_stream[Any]()
        async with ServerSession(fed, write, options) as peer, anyio.create_task_group() as tasks:
            tasks.start_soon(self._sift, read, feed)
            async for message in peer.incoming_messages:
                if hasattr(message, "respond"):
                    tasks.start_soon(self._respond, peer, message)
            tasks.cancel_scope.cancel()

    async def _sift(self, read: Any, feed: Any) -> None:
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError), feed:
            async for item in read:
                if isinstance(item, Exception):
                    continue
                message = item.message.root
                method, params = getattr(message, "method", None), getattr(message, "params", None) or {}
                if method == "notifications/cancelled":
                    key = params.get("requestId")
                    if isinstance(key, int | str) and (cancelled := self._cancelled.pop(key, None)):
                        cancelled.set_result(None)
                    continue
                if method == "initialize":
                    self._session.open()
                elif method in _METHODS and hasattr(message, "id"):
                    cancelled = self._cancelled[message.id] = asyncio.get_running_loop().create_future()
                    http = item.metadata and item.metadata.request_context
                    item.metadata = _Sifted(request_context=http, params=params, cancelled=cancelled)
                await feed.send(item)

    async def _respond(self, peer: ServerSession, responder: Any) -> None:
        method, sifted, key = responder.request.root.method, responder.message_metadata, responder.request_id
        with responder, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            try:
                if method == "ping":
                    result = {}
                elif method in _METHODS:
                    incoming = _incoming(peer, key, method, sifted.params, sifted.request_context, sifted.cancelled)
                    result = await _answer(self._session, incoming)
                else:
                    raise Failure(METHOD_NOT_FOUND, "Method not found")
            except Failure as failure:
                await responder.respond(types.ErrorData(code=failure.code, message=failure.message, data=failure.data))
            else:
                await responder.respond(_Result(result))


@dataclass
class _Sifted(ServerMessageMetadata):
    params: Json = field(kw_only=True)
    cancelled: asyncio.Future[None] = field(kw_only=True)
