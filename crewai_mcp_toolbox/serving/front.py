"""What the front answers to each request, as plain JSON. It reads a tool source, and knows no SDK and no transport."""

import asyncio
import base64
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from .. import outcomes
from ..client import MCPClient
from ..core.catalog import Tool, input_error
from ..core.readers import Requester
from ..exceptions import (
    STDERR_HEADING,
    MCPConfigError,
    MCPToolError,
    MCPToolExecutionError,
    MCPToolNotFoundError,
)
from ..gateway import Gateway
from ..helpers.log import log
from ..helpers.redaction import Secret, find_mask
from ..helpers.text import encodable_within, shorten
from ..helpers.threads import in_thread
from ..layers.rendering import as_sent
from ..schema.values import is_small
from ..settings import ServerSpec
from ..values.events import Progress
from ..view import instructions_of

Json = dict[str, Any]

INVALID_PARAMS, METHOD_NOT_FOUND, INTERNAL_ERROR = -32602, -32601, -32603

# For each listing: the capability that it needs, the key of its items, and the key that tells them apart.
_LISTINGS = {
    "resources/list": ("resources", "resources", "uri"),
    "resources/templates/list": ("resources", "resourceTemplates", "uriTemplate"),
    "prompts/list": ("prompts", "prompts", "name"),
}
_PASSED_ON = ("uri", "name", "arguments", "ref", "argument", "context")


class Failure(Exception):
    """A request is to be answered with this JSON-RPC error."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.message, self.data = code, message, data


class Front:
    """A client offers its tools, resources and prompts. A view offers only tools, as it does in Python."""

    def __init__(self, source: object) -> None:
        if not hasattr(source, "__gateway__"):
            raise MCPConfigError(f"Serve an MCPClient or a view of one, not a {type(source).__name__}.")
        self.gateway: Gateway = source.__gateway__()
        self.is_view = self.gateway.parent is not None and not isinstance(source, MCPClient)
        self.gateway.take_questions()

    async def greeting(self) -> Json:
        """The capabilities and instructions of the handshake. First use starts the servers."""
        catalog = await self.gateway.awaiting(self.gateway.catalog)
        capabilities: Json = {"tools": {"listChanged": True}, "logging": {}}
        # An optional server that has never been up may turn out to have either.
        may_grow = not self.is_view and not all(info.listed for info in catalog.servers.values())
        for feature in ("resources", "prompts"):
            if may_grow or self.offering(feature):
                capabilities[feature] = {"listChanged": True}
        if any(self.gateway.can_subscribe(server) for server in self.offering("resources")):
            capabilities["resources"]["subscribe"] = True
        if self.offering("completions"):
            capabilities["completions"] = {}
        texts = instructions_of(self.gateway, catalog)
        if len(catalog.servers) > 1:
            texts = {name: f"# Server {name}\n\n{text}" for name, text in texts.items()}
        instructions = {"instructions": await self.cleaned("\n\n".join(texts.values()))} if texts else {}
        return {"capabilities": capabilities, **instructions}

    async def answer(self, method: str, params: Json, requester: Requester, progress: Callable[[Json], None]) -> Json:
        """Raises ``Failure``."""
        if method == "tools/call":
            return await self._call(params, requester, progress)
        try:
            return cast(Json, await self.cleaned(await self._answer(method, params, requester)))
        except MCPToolError as error:
            raise await self.failure(error, sent=getattr(error, "sent", False)) from None

    async def cleaned(self, value: Any, secrets: tuple[Secret, ...] = ()) -> Any:
        """All that a client gets passes through here, which takes out the servers' secrets."""
        work = partial(_cleaned, value, partial(self.gateway.masked, secrets=secrets))
        return work() if is_small(value) else await in_thread(work)

    async def failure(self, error: MCPToolError, *, sent: bool, secrets: tuple[Secret, ...] = ()) -> Failure:
        if isinstance(error, MCPToolExecutionError) and error.code is not None:  # the server's own
            return Failure(error.code, *await self.cleaned([error.result.text, error.result.structured], secrets))
        code = INVALID_PARAMS if isinstance(error, MCPToolNotFoundError) else INTERNAL_ERROR
        return Failure(code, await self.cleaned(_without_stderr(error), secrets), outcomes.write(error, sent=sent))

    # Tools

    def tools(self) -> list[Json]:
        return [_definition(tool) for tool in self.gateway.source.catalog().tools.values()]

    def input_schema(self, name: str) -> Json | None:
        tool = self.gateway.source.catalog().tools.get(name)
        return tool.spec.input_schema if tool else None

    async def _call(self, params: Json, requester: Requester, progress: Callable[[Json], None]) -> Json:
        def on_progress(event: Progress) -> None:
            values = {"progress": event.progress, "total": event.total, "message": event.message}
            progress({key: value for key, value in values.items() if value is not None})

        name, arguments = params["name"], params.get("arguments")
        how: Json = {"meta": _meta(params), "requester": requester, "on_progress": on_progress}
        call, job = self.gateway.call(name, arguments, **how)
        try:
            await self._refuse_masks(name, arguments)
            answer = as_sent(await self.gateway.awaiting(job))
        except MCPToolError as error:
            if isinstance(error, MCPToolNotFoundError) or getattr(error, "code", None) is not None:
                raise await self.failure(error, sent=call.sent, secrets=call.secrets) from None
            if isinstance(error, MCPToolExecutionError):
                answer = {**as_sent(error.result), "isError": True}
            else:
                answer = failed_call(error, sent=call.sent)
        except Exception as error:  # from the user's middleware, whose words may hold anything
            log.error("A served call raised", tool=shorten(name), error=type(error).__name__)
            words = f"The call to tool {shorten(name)!r} raised {type(error).__name__} in the front. {call.outcome}"
            answer = failed_call(MCPToolError(words), sent=call.sent)
        return cast(Json, await self.cleaned(answer, call.secrets))

    async def _refuse_masks(self, name: str, arguments: object) -> None:
        """A client that read a mask must not write it back in the place of the secret."""
        mask = find_mask(arguments) if is_small(arguments) else await in_thread(find_mask, arguments)
        if mask and any(spec.config.mask_secrets for spec in self.gateway.setup.servers):
            raise input_error(name, f"{mask} stands for a secret that you were not shown. Leave that text out")

    # Resources and prompts

    async def _answer(self, method: str, params: Json, requester: Requester) -> Json:
        if method == "tools/list":
            await self.gateway.awaiting(self.gateway.settled_catalog)
            return {"tools": self.tools()}
        await self.gateway.awaiting(self.gateway.catalog)
        meta = {"_meta": _meta(params)} if _meta(params) else {}
        params = {key: params[key] for key in _PASSED_ON if key in params} | meta
        if method in _LISTINGS:
            return {_LISTINGS[method][1]: [item for _, item in (await self._listed(method, requester)).values()]}
        if method == "prompts/get":
            server, name = await self._prompt(params["name"], requester)
            return await self._ask(server, method, {**params, "name": name}, requester)
        if method == "completion/complete":
            return await self._complete(params, requester)
        *others, last = await self._servers_of(params["uri"], requester)
        for server in others:
            with contextlib.suppress(MCPToolExecutionError):
                return await self._ask(server, method, params, requester)
        return await self._ask(last, method, params, requester)

    async def _complete(self, params: Json, requester: Requester) -> Json:
        ref = params["ref"]
        if ref["type"] == "ref/prompt":
            server, name = await self._prompt(ref["name"], requester)
            ref = {**ref, "name": name}
        else:
            server = (await self._servers_of(ref["uri"], requester))[0]
        if server not in self.offering("completions"):
            return {"completion": {"values": []}}
        return await self._ask(server, "completion/complete", {**params, "ref": ref}, requester)

    async def _listed(self, method: str, requester: Requester) -> dict[str, tuple[str, Json]]:
        """Each item with its server. Prompts get their server's prefix, and of two equal URIs the first stays."""
        feature, key, identity = _LISTINGS[method]
        servers, items = self.offering(feature), dict[str, tuple[str, Json]]()
        answers = await asyncio.gather(*(self._ask(s, method, {}, requester) for s in servers), return_exceptions=True)
        for spec, answer in zip(servers.values(), answers, strict=True):
            if isinstance(answer, BaseException):
                if spec.required:
                    raise answer
                log.warning("Left an optional server out of a listing", server=spec.name, error=type(answer).__name__)
                continue
            for item in answer[key]:
                shown = {**item, "name": spec.prefix + item["name"]} if feature == "prompts" else item
                items.setdefault(shown[identity], (spec.name, shown))
        return items

    async def _prompt(self, name: str, requester: Requester) -> tuple[str, str]:
        """Its server, and the name that it has there."""
        fitting = {server: spec for server, spec in self.offering("prompts").items() if name.startswith(spec.prefix)}
        if len(fitting) > 1:
            owner, _ = (await self._listed("prompts/list", requester)).get(name, (None, None))
            fitting = {server: spec for server, spec in fitting.items() if server == owner}
        for server, spec in fitting.items():
            return server, name.removeprefix(spec.prefix)
        raise MCPToolNotFoundError(f"There is no prompt {shorten(name)!r}.")

    async def _servers_of(self, uri: str, requester: Requester) -> list[str]:
        """The servers that may have a resource. A tool may link to one that no server lists."""
        if not (servers := list(self.offering("resources"))):
            raise MCPToolNotFoundError(f"There is no resource {shorten(uri)!r}.")
        if len(servers) == 1:
            return servers
        if listed := (await self._listed("resources/list", requester)).get(uri):
            return [listed[0]]
        templates = await self._listed("resources/templates/list", requester)
        fitting = [server for each, (server, _) in templates.items() if uri.startswith(each.partition("{")[0])]
        return list(dict.fromkeys(fitting)) or servers

    def offering(self, feature: str) -> dict[str, ServerSpec]:
        """The settings of each server that has the capability, by its name."""
        infos = {} if self.is_view else self.gateway.source.catalog().servers
        specs = self.gateway.setup.servers
        return {spec.name: spec for spec in specs if spec.name in infos and feature in infos[spec.name].capabilities}

    def _ask(self, server: str, method: str, params: Json, requester: Requester) -> Awaitable[Json]:
        return self.gateway.awaiting(self.gateway.pass_on(server, method, params, requester))


def failed_call(error: MCPToolError, *, sent: bool) -> Json:
    """A model reads the text. Our own client reads ``_meta``, and raises the same error again."""
    content = [{"type": "text", "text": _without_stderr(error)}]
    return {"content": content, "isError": True, "_meta": outcomes.write(error, sent=sent)}


def _without_stderr(error: MCPToolError) -> str:
    """A server's stderr is for the operator, and may tell of other clients' calls."""
    return str(error).partition(STDERR_HEADING)[0]


def _definition(tool: Tool) -> Json:
    spec = tool.spec
    optional = {
        "title": spec.title,
        "description": spec.description,
        "outputSchema": spec.output_schema,
        "annotations": spec.annotations,
        "icons": tool.server and tool.server.icons.get(tool.listed.name),
        "_meta": spec.meta,
    }
    # Clients refuse a whole list for one schema that does not say "object".
    required = {"name": spec.name, "inputSchema": {**spec.input_schema, "type": "object"}}
    return required | {key: value for key, value in optional.items() if value}


def _meta(params: Json) -> Json:
    """A request's ``_meta``, without the keys that are about the client's own connection."""
    given = params.get("_meta") or {}
    return {k: v for k, v in given.items() if k != "progressToken" and not k.startswith("io.modelcontextprotocol/")}


def _cleaned(value: Any, mask: Callable[[Any], Any]) -> Any:
    if mask(value) is not value:
        value = mask(_binary_masked(value, mask))
    return encodable_within(value)


def _binary_masked(value: Any, mask: Callable[[Any], Any]) -> Any:
    """Binary content is masked as bytes, since a mask in the middle of its base64 would make it unreadable."""
    if isinstance(value, list):
        return [_binary_masked(item, mask) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: _binary_masked(item, mask) for key, item in value.items()}
    key = "data" if value.get("type") in ("image", "audio") else "blob"
    with contextlib.suppress(KeyError, TypeError, ValueError):
        text = base64.b64decode(value[key], validate=True).decode(errors="surrogateescape")
        value[key] = base64.b64encode(mask(text).encode(errors="surrogateescape")).decode()
    return value
