"""Validation and approval. They happen once, on the final arguments, whatever route the call took."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

from ..core.call import Call
from ..core.catalog import Tool, input_error
from ..core.servers import DefinitionChanged
from ..core.source import Request, Source, Wrapper
from ..exceptions import MCPConnectionError, MCPToolDeniedError, MCPToolInputError
from ..helpers.log import log
from ..schema import fit, meaningful_nulls, refusal
from ..schema.values import path_text
from ..values.events import ToolCall
from ..values.results import ToolResult, digest

_MOST_CHANGES = 5
_MOST_REMEMBERED = 1000  # refused nulls


class Checked(Wrapper):
    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self._refused_nulls: dict[bytes, str] = {}  # the id of each call refused for a null, by a digest of it

    async def call(self, request: Request) -> ToolResult:
        """A call is judged by the definition that it is sent under, so a change while it waits starts it over."""
        call, confirmed = request.call, False
        call.deadline.allow(call.settings.config, request.timeout)
        if request.headers:
            call.add_secrets(request.headers)
        for _ in range(_MOST_CHANGES):
            tool = self._current(request)
            nulls = _nulls_to_confirm(tool, request)
            arguments = await checked_arguments(tool, request, keep_meaningful=bool(nulls))
            if nulls and not confirmed:
                self._confirm_nulls(request, nulls)
                confirmed = True
            unchanged = tool is request.tool and arguments is request.arguments
            final = request if unchanged else request.replace(tool=tool, arguments=arguments)
            if call.settings.approve is not None:
                await _approve(call.settings.approve, final)
            try:
                result = await self.inner.call(final)
            except DefinitionChanged:
                continue
            if tool.spec.output_schema is not None:
                await request.compute(result.structured, _check_output, tool, result)
            return result
        raise _changed_error(call)

    def _current(self, request: Request) -> Tool:
        """The tool as it is defined now. Raises unless the caller's view would send the same call to it."""
        call, tool = request.call, self.inner.catalog().tools.get(request.tool.spec.name)
        if tool is call.tool.real:
            return tool
        if call.engine.worker.stopping:
            raise MCPConnectionError("The client was closed while the call waited. Nothing was sent.")
        if call.server is not None and call.server not in call.engine.fleet.servers.values():
            name = call.server.name
            raise MCPConnectionError(
                f"Server {name!r} was removed while the call waited. Nothing was sent.", server=name
            )
        # In the caller's own catalog, so that an error names only what the caller can see.
        shown = call.source.catalog().find(call.tool.spec.name, unlisted=True)
        if tool is None or tool.server is not call.server or shown.pinned != call.tool.pinned:
            raise _changed_error(call)
        if digest(shown.real.spec) != digest(tool.spec):
            raise _changed_error(call)
        return tool

    def _confirm_nulls(self, request: Request, nulls: list[str]) -> None:
        """Models write null both to clear a field and to skip it. So such a call is sent only when it is repeated."""
        call, requester = request.call, request.call.requester
        asked = [request.tool.spec.name, request.arguments, id(requester and requester.agent)]
        key = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).digest()
        if self._refused_nulls.pop(key, call.id) != call.id:
            return
        self._refused_nulls[key] = call.id
        for oldest in list(self._refused_nulls)[:-_MOST_REMEMBERED]:
            self._refused_nulls.pop(oldest, None)
        raise MCPToolInputError(
            f"For tool {call.tool.spec.name!r}, null is a value of its own for {', '.join(nulls[:10])}, and may clear "
            "what is stored there. Nothing was sent. To leave it as it is, leave it out and call again. "
            "To send the null, repeat this call exactly.",
            server=request.tool.spec.server,
        )


def checked_arguments(tool: Tool, request: Request, *, keep_meaningful: bool = False) -> Awaitable[dict[str, Any]]:
    """The arguments to send. Raises MCPToolInputError."""
    return request.compute(request.arguments, _fitted, tool, request, keep_meaningful)


def _fitted(tool: Tool, request: Request, keep_meaningful: bool) -> dict[str, Any]:
    call, pins, errors = request.call, request.pins, None
    arguments = {**request.arguments, **pins} if pins else request.arguments
    if call.repair:
        drop_nulls = call.drop_nulls and not (tool.server and call.settings.config.send_nulls)
        arguments, errors = fit(tool.schema, arguments, drop_nulls=drop_nulls, keep_meaningful=keep_meaningful)
        arguments.update(pins)  # these are never repaired
    if errors is None or pins:
        errors = tool.schema.errors(arguments)
    if errors:
        raise input_error(call.tool.spec.name, refusal(tool.schema, errors, pins), tool.spec.server)
    return arguments


def _nulls_to_confirm(tool: Tool, request: Request) -> list[str]:
    config = request.call.settings.config
    if not request.call.drop_nulls or config.send_nulls or config.strict_schemas or tool.is_read_only:
        return []
    written = (
        {k: v for k, v in request.arguments.items() if k not in request.pins} if request.pins else request.arguments
    )
    return meaningful_nulls(tool.schema, written)


async def _approve(approve: Callable[[ToolCall], object], request: Request) -> None:
    call, spec, cause = request.call, request.tool.spec, None
    if call.deadline.remaining() <= 0:  # a yes would be in vain
        raise call.deadline.error(spec.server or "any", "could not be asked", call.outcome)
    try:
        call.is_asking = True  # first, so that a stop that begins now ends the wait
        if call.engine.worker.stopping:
            call.cancel("the client was closed before it was approved")
        with call.deadline.paused():  # a person's time costs the call nothing
            answer = await request.caller.invoke(approve, request.public(), apart=True)
        if answer is True:  # not merely truthy, since the "no" that input() returns is truthy
            return
        if isinstance(answer, str) and answer.strip():
            why = answer.strip().removesuffix(".")
            why = why if call.server is None else call.server.redact(why, call.secrets)  # it may quote a pin
        else:
            why = "approve said no" if not answer else f"approve returned a {type(answer).__name__}, not True"
    except Exception as error:
        request.caller.raise_if_interrupted(error)
        cause, why = error, f"approve raised {type(error).__name__}"
    finally:
        call.is_asking = False
    message = f"The call to tool {spec.name!r} was denied: {why}. Nothing was sent. Do not try it again unasked."
    raise MCPToolDeniedError(message, server=spec.server) from cause


def _check_output(tool: Tool, result: ToolResult) -> None:
    """It only ever warns, since the side effect has happened and the result must not be lost."""
    faults = ["no structuredContent"]
    if result.structured is not None:  # the values stay out of the log
        errors = tool.output_schema.errors(result.structured)
        faults = [f"{path_text(['result', *error.absolute_path])}: {error.validator}" for error in errors]
    if faults:
        where = {"server": tool.spec.server, "tool": tool.listed.name}
        log.warning("A result does not match its outputSchema", **where, faults=faults)


def _changed_error(call: Call) -> MCPToolInputError:
    spec = call.tool.spec
    message = f"The definition of tool {spec.name!r} changed while the call waited. Nothing was sent; call again."
    return MCPToolInputError(message, server=spec.server)
