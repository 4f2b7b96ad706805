"""Spans and metrics, as the OpenTelemetry SDK receives them."""

import asyncio

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from changing_server import Changing, tool
from crewai_mcp_toolbox import MCPToolError
from scripted_http import ScriptedHTTP
from support import kill, until

SECRET = "sk-not-for-spans"


class Observed:
    """The global providers can be set only once in a process, so their getters are replaced."""

    def __init__(self, monkeypatch, service="test"):
        monkeypatch.delenv("OTEL_SDK_DISABLED")
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(resource=Resource({"service.name": service}), shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracers)
        monkeypatch.setattr(metrics, "get_meter_provider", lambda: meters)
        self.tracer, self.spans = tracers.get_tracer("test"), self.exporter.get_finished_spans

    def points(self, name):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [point for metric in scope.metrics if metric.name == name for point in metric.data.data_points]


@pytest.fixture
def server(tmp_path):
    return Changing(tmp_path)


@pytest.fixture
def observed(monkeypatch):
    return Observed(monkeypatch)


ROUTES = {
    "sync": lambda view: view.call_tool("alias"),
    "async": lambda view: asyncio.run(view.acall_tool("alias")),
    "submit": lambda view: view.submit("alias").result(),
    "batch": lambda view: view.call_many([("alias", {})]),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_is_a_client_span_under_the_callers_and_the_server_can_join_it(server, observed, route):
    with server.client(prefix="p") as client, observed.tracer.start_as_current_span("request") as parent:
        passing = [lambda call, proceed: proceed(call)]
        ROUTES[route](client.select(tailor={"p_work": {"name": "alias"}}, middleware=passing))
    span, _ = observed.spans()
    assert (span.name, span.kind, span.parent) == ("tools/call work", trace.SpanKind.CLIENT, parent.get_span_context())
    attributes = dict(span.attributes)
    assert attributes.pop("jsonrpc.request.id").isdecimal() and attributes == {
        "mcp.method.name": "tools/call",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "work",
        "mcp.protocol.version": "2025-11-25",
        "network.transport": "pipe",
        "crewai_mcp.server.name": "s",
    }
    (call,) = server.journal("call")
    assert call["meta"]["traceparent"].startswith(f"00-{span.context.trace_id:032x}-{span.context.span_id:016x}-")


def test_failures_are_typed_and_no_value_goes_out(server, observed):
    server.offer(tool("work", inputSchema={"type": "object", "properties": {"n": {"type": "integer"}}}))
    with server.client(env={"SECRET": SECRET}) as client:
        client.call_tool("work", {"value": SECRET})
        for key in ("fail", "error", "n", "hold"):
            with pytest.raises(MCPToolError):
                client.call_tool("work", {key: SECRET}, timeout=0.05 if key == "hold" else None)
    kinds = [None, "tool_error", "-32000", "MCPToolInputError", "MCPTimeoutError"]
    assert [span.attributes.get("error.type") for span in observed.spans()] == kinds
    assert [span.status.is_ok for span in observed.spans()] == [True, False, False, False, False]
    durations = observed.points("mcp.client.operation.duration")
    assert [(point.attributes.get("error.type"), point.count) for point in durations] == [(kind, 1) for kind in kinds]
    assert SECRET not in str([span.to_json() for span in observed.spans()]) + str(durations)


def test_a_remote_server_is_told_by_host_and_port_alone(observed):
    with ScriptedHTTP() as http:
        http.url += f"?key={SECRET}"
        with http.client() as client:
            client.call_tool("t")
    (span,) = observed.spans()
    assert (span.attributes["server.address"], span.attributes["server.port"]) == ("127.0.0.1", http.server_port)
    assert SECRET not in span.to_json() and "traceparent" in http.seen("tools/call")[0]["params"]["_meta"]


def test_calls_in_flight_and_respawns_are_counted(server, observed):
    def value(name):
        return sum(point.value for point in observed.points(f"crewai_mcp.{name}"))

    with server.client() as client:
        calls = [server.hold(client), server.hold(client)]
        assert (value("calls.in_flight"), value("respawns")) == (2, 0)
        kill(server.launches()[0])
        assert all(call.exception() for call in calls) and until(client.ready)
        assert (value("calls.in_flight"), value("respawns")) == (0, 1)


@pytest.mark.parametrize("provider", [None, "crewAI-telemetry"])
def test_with_no_provider_of_the_users_nothing_is_added(server, monkeypatch, provider):
    observed = provider and Observed(monkeypatch, provider)
    with server.client() as client:
        client.call_tool("work")
    assert "traceparent" not in server.journal("call")[0]["meta"] and not (observed and observed.spans())


@pytest.mark.parametrize(("outer_tool", "spans"), [("echo", 1), ("run_mcp_script", 2)])
def test_a_frameworks_span_of_the_same_call_is_shared(memory, observed, outer_tool, spans):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": outer_tool}
    with memory().client() as client, observed.tracer.start_as_current_span("execute_tool", attributes=attributes):
        client.call_tool("echo")
    assert len(observed.spans()) == spans and observed.spans()[0].attributes["mcp.method.name"] == "tools/call"
    assert observed.spans()[-1].attributes["gen_ai.tool.name"] == outer_tool
