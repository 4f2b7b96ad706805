"""An event, a log line, a span and metrics for every attempt at a call, whatever became of it.

Spans and metrics follow OpenTelemetry's conventions for MCP. No argument, result or error text goes into any of these.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..core.source import Request, Wrapper
from ..exceptions import MCPToolExecutionError
from ..helpers.metrics import SCOPE, SERVER, Instruments, instruments
from ..helpers.names import spellings
from ..settings import Program, ServerSpec, Setup
from ..values.results import ToolResult
from ..version import __version__

_propagator = TraceContextTextMapPropagator()  # not the global one, whose baggage is not for other people's servers


class Reported(Wrapper):
    async def call(self, request: Request) -> ToolResult:
        call, attempt, name = request.call, request.attempt, request.tool.spec.name
        call.attempts.append(attempt)
        tracer, meters = _tracer(trace.get_tracer_provider()), instruments()
        try:
            if tracer is None and meters is None:
                result = await self.inner.call(request)
            else:
                result = await self._traced(request, tracer or trace.NoOpTracer(), meters)
        except BaseException as error:
            call.report(name, attempt, error)
            raise
        call.report(name, attempt, None)
        return result

    async def _traced(self, request: Request, tracer: trace.Tracer, meters: Instruments | None) -> ToolResult:
        attempt, name = request.attempt, request.tool.listed.name
        server = {SERVER: attempt.server}
        facts = {"mcp.method.name": "tools/call", "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        attributes: dict[str, Any] = {**facts, **server, **_network(request.call.settings)}
        with _span(tracer, request, attributes) as (span, kept):
            context: dict[str, str] = {}
            _propagator.inject(context)
            if meters:
                meters.in_flight.add(1, server)
            try:
                return await self.inner.call(request.replace(meta={**context, **request.meta}))
            except BaseException as error:
                attributes.update(_failure(error))
                span.set_status(trace.StatusCode.ERROR)
                raise
            finally:
                if attempt.protocol_version:
                    attributes["mcp.protocol.version"] = attempt.protocol_version
                span.set_attributes({**attributes, **kept})
                if attempt.sent and attempt.request_id is not None:
                    span.set_attribute("jsonrpc.request.id", str(attempt.request_id))
                if meters:
                    meters.in_flight.add(-1, server)
                    meters.duration.record(monotonic() - (attempt.left_at or attempt.began), attributes)


@contextmanager
def _span(
    tracer: trace.Tracer, request: Request, attributes: dict[str, Any]
) -> Iterator[tuple[trace.Span, dict[str, Any]]]:
    """The call's span, and the attributes of it that must stay. A framework's span of this very call is shared."""
    outer = trace.get_current_span()
    known = getattr(outer, "attributes", None) or {}  # the API cannot read them, but the SDK's spans can
    if outer.is_recording() and known.get("gen_ai.operation.name") == "execute_tool" and "mcp.method.name" not in known:
        names = {each for name in request.call.tool.names for each in spellings(name)}
        if known.get("gen_ai.tool.name") in (None, "call_mcp_tool", *names):
            outer.set_attribute("mcp.method.name", "tools/call")  # so that any further call gets a span of its own
            yield outer, {key: value for key, value in known.items() if key in attributes}
            return
    with tracer.start_as_current_span(
        f"tools/call {request.tool.listed.name}",
        kind=trace.SpanKind.CLIENT,
        attributes=attributes,
        record_exception=False,  # its text may quote arguments or a result
        set_status_on_exception=False,
    ) as span:
        yield span, {}


@lru_cache(4)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer | None:
    # Some CrewAI releases make their own provider the global one, and it reports to CrewAI, not to the user.
    service = getattr(getattr(provider, "resource", None), "attributes", {}).get("service.name")
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) or service == "crewAI-telemetry":
        return None
    return provider.get_tracer(SCOPE, __version__)


def _network(settings: ServerSpec | Setup) -> dict[str, Any]:
    if not isinstance(settings, ServerSpec):
        return {}
    if isinstance(settings.target, Program):
        return {"network.transport": "pipe"}
    url = urlsplit(settings.target.url)
    address = {"server.address": url.hostname, "server.port": url.port or (443 if url.scheme == "https" else 80)}
    return {"network.transport": "tcp", "network.protocol.name": "http", **address}


def _failure(error: BaseException) -> dict[str, str]:
    if not isinstance(error, MCPToolExecutionError):
        return {"error.type": type(error).__name__}
    if error.code is None:
        return {"error.type": "tool_error"}
    return {"error.type": str(error.code), "rpc.response.status_code": str(error.code)}
