"""Whatever shape an HTTP answer has: error envelopes, event streams, compression, and the proxy on the way."""

import asyncio
import contextlib
import gzip
import json
import select
import socket
import socketserver
import threading
import time
import tracemalloc
import zlib

import httpx
import pytest

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, MCPTimeoutError, MCPToolError
from crewai_mcp_toolbox.transports import bodies, streamable_http
from crewai_mcp_toolbox.transports.http import fetch, tls_context
from crewai_mcp_toolbox.transports.network import proxy_for
from scripted_http import ScriptedHTTP, text, tool
from support import need_module, until

WORDS = "region must be eu, not key-123456"
ERROR = json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": WORDS}})
ENVELOPES = [
    ("application/json", ERROR),
    ("text/event-stream", f"data: {ERROR}\n\n"),
    ("application/json", json.dumps({"error": {"code": "bad", "message": "Invalid", "data": {"why": WORDS}}})),
    ("application/json", json.dumps({"error": "invalid_request", "error_description": WORDS})),
    ("application/problem+json", json.dumps({"detail": WORDS})),
    ("text/plain", WORDS + " and so on" * 100_000),
]


@pytest.mark.parametrize("kind", ["http", "sse"])
def test_the_servers_own_words_reach_the_caller(kind):
    with ScriptedHTTP(kind) as server, server.client(headers={"x-key": "key-123456"}) as client:
        for status in [400, 401, 403, 422, 429, 500, *([200] if kind == "http" else [])]:
            for content_type, body in ENVELOPES:
                server.on["tools/call"] = lambda r, answer=(status, body, content_type): r.respond(*answer)
                with pytest.raises(MCPToolError, match=r"region must be eu, not \[secret:[\w-]+\]") as caught:
                    client.call_tool("t", timeout=10)
                assert len(str(caught.value)) < 2000
        server.on["tools/call"] = lambda r: r.respond(502, f"<html>{WORDS}</html>", "text/html")
        assert "region" not in str(client.submit("t").exception())


def test_a_message_address_that_gives_404_is_named():
    with ScriptedHTTP("sse") as server:
        server.address = "/inner/messages/?session=private"
        server.on["initialize"] = lambda request: request.respond(404)
        for url in (server.url, server.url.replace("/sse", "/events")):
            with pytest.raises(MCPConnectionError, match=rf"404.*{server.server_port}/inner/messages/, .*prefix"):
                MCPClient(url).start()


class Chunks(httpx.AsyncByteStream):
    """A stream that must not be read past its chunks, as one that stays open could not be."""

    def __init__(self, chunks):
        self.chunks = chunks

    async def __aiter__(self):
        for chunk in self.chunks:
            yield chunk
        raise EOFError


def read_events(chunks, limit=100):
    async def read():
        response, found = httpx.Response(200, stream=Chunks(chunks)), []
        try:
            async for event in bodies.events(response, limit):
                found.append((event.event, event.data))
        except EOFError:
            return found

    return asyncio.run(read())


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_events_with_any_line_end_cut_anywhere(end):
    stream = "\ufeffdata: é\u2028\n\n: note\nevent:\ndata:a\ndata: b\n\n".replace("\n", end).encode()
    for chunks in ([stream], [bytes([byte]) for byte in stream]):
        assert read_events(chunks) == [("message", "é\u2028"), ("message", "a\nb")]


def test_the_limit_is_for_each_events_data():
    assert len(read_events([b": ping\n" * 1000, (b"data: " + b"x" * 100 + b"\n\n") * 3])) == 3
    for chunks in ([b"data: ", b"x" * 101], [b"data: x\n" * 52], [b"x" * 2000]):
        with pytest.raises(bodies.TooLarge):
            read_events(chunks)
    assert len(read_events([b"data: ", *[b"x" * 1024] * 8192, b"\n\n"], 8 << 20)[0][1]) == 8 << 20


def packed(data, coding):
    if coding == "br":
        return need_module("brotli").compress(data, quality=1)
    return (need_module("backports.zstd") if coding == "zstd" else {"gzip": gzip, "deflate": zlib}[coding]).compress(
        data
    )


@pytest.mark.parametrize("coding", ["gzip", "deflate", "br", "zstd"])
def test_limits_count_unpacked_bytes_as_they_unpack(coding):
    bomb, headers = packed(b" " * (32 << 20), coding), {"content-encoding": coding}
    with ScriptedHTTP() as server, server.client(config={"max_message_bytes": 1 << 20}) as client:
        for kind, form in (("application/json", "{}"), ("text/event-stream", "data: {}\n\n")):
            server.on["tools/call"] = lambda r, kind=kind, form=form: r.respond(
                200, packed(form.format(r.rpc(result=text("x" * 900_000))).encode(), coding), kind, headers
            )
            assert client.call_tool("t").text == "x" * 900_000
            server.on["tools/call"] = server.on["GET"] = lambda r, kind=kind: r.respond(200, bomb, kind, headers)
            tls = tls_context(False)
            tracemalloc.start()
            try:
                with pytest.raises(MCPConnectionError, match="max_message_bytes"):
                    client.call_tool("t")
                with pytest.raises(bodies.TooLarge):
                    asyncio.run(fetch(httpx.Request("GET", server.url), tls, seconds=30, limit=1 << 20))
                assert tracemalloc.get_traced_memory()[1] < 16 << 20
            finally:
                tracemalloc.stop()
        server.on["tools/call"] = lambda r: r.respond(200, b"\xff" * 99, headers=headers)
        with pytest.raises(MCPConnectionError, match="cannot be unpacked"):
            client.call_tool("t")


def test_a_cut_stream_waits_for_retry_and_is_resumed_through_failures():
    times, replies = [], []

    def start(request):
        replies.append(request.rpc(result=text("resumed")))
        times.append(time.monotonic())
        request.events("id: 7é\nretry: 150\n\ndata: {")

    def resume(request):
        if request.headers["last-event-id"] == "7é".encode().decode("latin-1"):
            times.append(time.monotonic())
            step = len(times) - 2
            request.respond((503, 401)[step]) if step < 2 else request.events(f"data: {replies[0]}\n\n" * (step == 3))

    with ScriptedHTTP() as server, server.client() as client:
        server.on = {"tools/call": start, "GET": resume}
        assert client.call_tool("t").text == "resumed"
        assert len(times) == 5 and times[1] - times[0] >= 0.15 and len(server.seen("tools/call")) == 1
        server.on["GET"] = lambda request: request.respond(503)
        with pytest.raises(MCPTimeoutError):
            client.call_tool("t", timeout=0.6)
        server.on["GET"] = lambda request: request.respond(405)
        with pytest.raises(MCPConnectionError, match="HTTP 405 on resuming"):
            client.call_tool("t")


def test_one_4xx_does_not_end_listening(monkeypatch):
    monkeypatch.setattr(streamable_http, "_LISTEN_PAUSE", 0.05)

    def listen(request):
        if len(server.seen("GET")) == 1:
            return request.respond(409)
        server.tools = [tool("fresh")]
        return request.events(": open\n\n")

    with ScriptedHTTP() as server:
        server.on["GET"] = listen
        with server.client() as client:
            until(lambda: client.list_tools()[0].name == "fresh")


@pytest.fixture
def proxy_variables(monkeypatch):
    def use(**variables):
        for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
            monkeypatch.delenv(name.upper(), raising=False)
            monkeypatch.setenv(name, variables.get(name, ""))

    return use


@pytest.mark.parametrize(
    ("entry", "exempt", "other"),
    [
        ("[::1]", "[::1]:8", "[::2]"),
        ("::1", "[::1]", "127.0.0.1"),
        ("[::1]:8", "[::1]:8", "[::1]:9"),
        ("fd00::/8", "[fd12::1]", "[fe80::1]"),
        ("10.0.0.0/8", "10.1.2.3", "11.0.0.1"),
        ("a.test", "b.a.test", "ba.test"),
        ("*.a.test", "b.a.test", "ba.test"),
        ("http://A.test:80", "a.test", "a.test:81"),
    ],
)
def test_no_proxy(proxy_variables, entry, exempt, other):
    proxy_variables(all_proxy="proxy.test:1", no_proxy=f"<local>, ]:[,{entry}")
    assert proxy_for(httpx.URL(f"http://{exempt}/")) is None
    assert proxy_for(httpx.URL(f"http://{other}/")).human_repr() == "http://proxy.test:1/"


class Tunnel(socketserver.BaseRequestHandler):
    """A SOCKS or CONNECT proxy that passes every connection on to the test's server, whatever it asks for."""

    def handle(self):
        self.server.greeting = self.request.recv(4096)
        if self.server.greeting.startswith(b"CONNECT"):
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            self.request.sendall(b"\x05\x00")
            self.request.recv(512)
            self.request.sendall(b"\x05\x00\x00\x01" + bytes(6))
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as onward:
            while data := (ready := select.select([self.request, onward], [], [])[0][0]).recv(65536):
                (self.request if ready is onward else onward).sendall(data)


@contextlib.contextmanager
def tunnel_to(server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as tunnel:
        tunnel.target, tunnel.address = server.server_address, f"127.0.0.1:{tunnel.server_address[1]}"
        threading.Thread(target=tunnel.serve_forever, args=(0.01,)).start()
        try:
            yield tunnel
        finally:
            tunnel.shutdown()


def test_a_socks_proxy_works_or_says_what_to_change(proxy_variables):
    with ScriptedHTTP() as server, tunnel_to(server) as socks:
        proxy_variables(all_proxy=f"socks4://me:password@{socks.address}")
        with pytest.raises(MCPConnectionError, match=r"ALL_PROXY is not.*socks5://") as caught:
            server.client().start()
        assert "password" not in str(caught.value)
        proxy_variables(all_proxy=f"socks5://{socks.address}", no_proxy="[::1],fd00::/8")
        with server.client() as client:
            assert client.call_tool("t").text == "done" and socks.greeting.startswith(b"\x05")


def test_https_through_a_proxy_with_a_password_and_large_messages(proxy_variables):
    server = ScriptedHTTP()
    server.use_tls()
    server.on["tools/call"] = lambda request: text(request.params["arguments"]["words"])
    with server, tunnel_to(server) as proxy:
        proxy_variables(https_proxy=f"http://a:b@{proxy.address}")
        with server.client(verify=False) as client:
            for words in ("x", "y" * 2_000_000, "z"):
                assert client.call_tool("t", {"words": words}).text == words
    assert b"Proxy-Authorization: Basic YTpi" in proxy.greeting


def test_a_connection_that_the_server_has_closed_is_not_used_again():
    with ScriptedHTTP() as server, server.client() as client:
        client.call_tool("t")
        for each in server.sockets:
            with contextlib.suppress(OSError):  # the client has closed some already
                each.shutdown(socket.SHUT_RDWR)
        assert client.call_tool("t").text == "done" and len(server.seen("initialize")) == 1


def test_a_post_that_loses_a_reused_connection_is_not_repeated():
    def hang_up(request):
        request.answered = request.close_connection = True

    with ScriptedHTTP() as server, server.client() as client:
        client.call_tool("t")
        server.on["tools/call"] = hang_up
        assert client.submit("t").exception().sent
    assert len(server.seen("tools/call")) == 2


@pytest.mark.parametrize("size", [1, 3_000_000])
def test_a_reply_counts_though_its_stream_is_cut_right_after_it(size):
    def cut(request):
        request.answered = request.close_connection = True
        event = f"data: {request.rpc(result=text('x' * size))}\n\n"
        head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        request.wfile.write(f"{head}{len(event):x}\r\n{event}\r\n".encode())

    with ScriptedHTTP() as server, server.client() as client:
        server.on["tools/call"] = cut
        assert [len(client.call_tool("t").text) for _ in range(4)] == [size] * 4


def test_an_auth_may_read_each_response_and_ask_again():
    class Renewing(httpx.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            response = yield request
            if response.status_code == 401:
                request.headers["authorization"] = response.json()["use"]
                yield request

    with ScriptedHTTP() as server, server.client(auth=Renewing()) as client:
        server.on["tools/call"] = lambda r: None if r.headers["authorization"] else r.respond(401, '{"use": "this"}')
        assert client.call_tool("t").text == "done"
    assert [call["headers"]["authorization"] for call in server.seen("tools/call")] == [None, "this"]
