"""What is on the wire: junk beside messages, the trace headers, and the logger that shows it all."""

import asyncio
import json
import logging

import pytest

from crewai_mcp_toolbox import MCPConnectionError, MCPTimeoutError
from crewai_mcp_toolbox.transports.framing import messages_within
from scripted_http import ScriptedHTTP, text

WIRE = "crewai_mcp_toolbox.wire"
JUNK = [b"Working... ", b"\r50%\r\x1b[2K\xff", b"{'a': 1}", b'{"level": "info"}' * 99, b'{"half', b'{"a": ', b"7"]


def reply(call, words):
    request_id = call.process.server.messages[-1]["id"]
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "result": text(words)}, ensure_ascii=False).encode()


def test_a_message_is_found_whatever_is_around_it():
    message = '{"result": {"é": {"jsonrpc": "2.0", "id": 9}}, "jsonrpc": "2.0", "id": 1}'.encode()
    for junk in JUNK:
        assert list(messages_within(junk + message)) == list(messages_within(message + junk)) == [message]
    assert list(messages_within(message * 2)) == [message] * 2
    assert list(messages_within(b"Working... " + message[:-3])) == []  # what it holds is data, and no reply
    assert list(messages_within(b'{"' * 500_000 + b'"jsonrpc"')) == []


@pytest.mark.parametrize("dies", [False, True])
def test_a_reply_after_output_with_no_line_end_is_the_result(memory, dies):
    server = memory()

    @server.tool
    async def work(call):
        call.process.output(b"Working... ")
        call.progress(1)
        call.process.output(b"Still working... " + reply(call, "café") + b"\n")
        call.process.exit(1) if dies else await call.hold()

    with server.client() as client:
        steps = []
        assert client.call_tool("work", on_progress=steps.append, timeout=10).text == "café" and len(steps) == 1
        assert dies or client.status()[0].junk_lines == 2


def test_a_servers_log_of_its_traffic_is_no_reply(memory):
    server = memory()

    @server.tool
    def proxy(call):
        call.process.output(b"Upstream said: " + reply(call, "not for the client") + b"\n")
        return "real"

    @server.tool
    async def parrot(call):
        request = server.messages[-1]
        call.process._questions[request["id"]] = answered = asyncio.Future()
        call.process.send(id=request["id"], method="ping")  # its own numbering happens to meet ours
        for message in (request, await answered):
            call.process.output(b"Received: " + json.dumps(message).encode() + b"\n")
        await call.hold()

    with server.client() as client:
        assert client.call_tool("proxy").text == "real"
        with pytest.raises(MCPTimeoutError):
            client.call_tool("parrot", timeout=0.4)


def test_a_warning_before_an_http_body_is_skipped():
    with ScriptedHTTP() as server, server.client() as client:
        server.on["tools/call"] = lambda r: r.respond(200, f"<b>Deprecated</b>: x\n{r.rpc(result=text('done'))}")
        assert client.call_tool("t").text == "done"


@pytest.mark.parametrize("kind", ["http", "sse"])
def test_the_trace_context_of_each_call_is_also_in_its_headers(kind):
    first, second = (f"00-{digit * 32}-{digit * 16}-01" for digit in "ab")
    with ScriptedHTTP(kind) as server, server.client() as client:
        client.call_tool("t", meta={"traceparent": first, "tracestate": "a=b"})
        client.call_tool("t", meta={"traceparent": second})
        client.call_tool("t", meta={"traceparent": first}, headers={"TraceParent": second})
        client.call_tool("t", meta={"traceparent": "x\r\nInjected: y"})
        client.call_tool("t")
    seen = [(each["headers"]["traceparent"], each["headers"]["tracestate"]) for each in server.seen("tools/call")]
    assert seen == [(first, "a=b"), (second, None), (second, None), (None, None), (None, None)]


def wire(caplog):
    return [record.getMessage() for record in caplog.records if record.name == WIRE]


def test_the_wire_logger_is_off_unless_it_is_named(memory, caplog):
    caplog.set_level(logging.DEBUG)
    with memory().client() as client:
        client.call_tool("echo")
    assert caplog.records and not wire(caplog)


def test_the_wire_logger_shows_each_message_with_its_secrets_masked(memory, caplog):
    caplog.set_level(logging.DEBUG, WIRE)
    server = memory()

    @server.tool
    async def login(call):
        call.process.output(b"\x1b[2J with hunter-env\n")
        return json.dumps([call.arguments, await call.elicit("Code?")])

    with server.client(env={"API_KEY": "hunter-env"}, on_elicit=lambda asked: {"password": "hunter-asked"}) as client:
        client.call_tool("login", {"user": "ada {x} %s", "token": "hunter-given"})
        client.call_tool("echo", {"long": "x" * 200_000})
    shown = "\n".join(wire(caplog))
    assert sum(" -> " in line for line in wire(caplog)) == len(server.messages)
    assert "hunter" not in shown and "ada {x} %s" in shown and len(shown) < 50_000
    assert r"<- \x1b[2J with [secret:API_KEY]" in shown and "[secret:password]" in wire(caplog)[-3]


@pytest.mark.parametrize("kind", ["http", "sse"])
def test_the_wire_logger_shows_a_failed_response_and_no_header(kind, caplog):
    caplog.set_level(logging.DEBUG, WIRE)
    with ScriptedHTTP(kind) as server, server.client() as client:
        server.on["tools/call"] = lambda r: r.respond(401, json.dumps({"bad": r.headers["authorization"]}))
        with pytest.raises(MCPConnectionError):
            client.call_tool("t", headers={"Authorization": "Bearer hunter-header"})
    assert '<- HTTP 401 {"bad": "Bearer [secret:' in wire(caplog)[-1] and "hunter" not in "".join(wire(caplog))
