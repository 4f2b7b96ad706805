"""An MCP server over HTTP, in the test's own process, whose answers each test can replace."""

import contextlib
import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from crewai_mcp_toolbox import MCPClient

MODERN = {"protocol_version": "2026-07-28"}


def text(words):
    return {"content": [{"type": "text", "text": str(words)}]}


def tool(name="t", **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


class Request(BaseHTTPRequestHandler):
    """``method`` is the JSON-RPC method, or else the HTTP one."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.sockets.append(self.connection)
        with contextlib.suppress(OSError):
            super().handle()

    def serve(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if len(body) < int(self.headers.get("content-length", 0)):
            return
        self.message = json.loads(body or "{}")
        self.method, self.params = self.message.get("method", self.command), self.message.get("params", {})
        self.answered = False
        self.server.requests.append(
            {"method": self.method, "params": self.params, "headers": self.headers, "path": self.path}
        )
        handler = self.server.on.get(self.method) or self.server.on.get("*")
        result = handler(self) if handler else None
        if not self.answered:
            self.usual(result)

    do_GET = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass

    def usual(self, result):
        server = self.server
        if self.command == "GET" and server.kind == "sse":
            server.stream = self
            self.events(f"event: endpoint\ndata: {server.address}\n\n")
            server.closing.wait()
        elif self.command != "POST":
            self.respond(405)
        elif "id" not in self.message or "method" not in self.message:
            self.respond(202)
        elif self.method == "initialize":
            agreed = {"protocolVersion": self.params["protocolVersion"], "capabilities": server.capabilities}
            self.reply(result=agreed, headers={"mcp-session-id": f"session-{len(server.seen('initialize'))}"})
        else:
            usual = {
                "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": server.capabilities},
                "tools/list": {"tools": server.tools},
                "tools/call": text("done"),
            }
            self.reply(result=result or usual.get(self.method, {}))

    def rpc(self, **members):
        return json.dumps({"jsonrpc": "2.0", "id": self.message.get("id"), **members})

    def reply(self, headers=None, **members):
        if self.server.kind == "sse":
            self.respond(202)
            self.server.stream.events(f"data: {self.rpc(**members)}\n\n")
        else:
            self.respond(200, self.rpc(**members), headers=headers)

    def respond(self, status, body=b"", kind="application/json", headers=None):
        body = body.encode() if isinstance(body, str) else body
        self.answered = True
        self.send_response(status)
        for name, value in {
            "content-type": kind,
            "content-length": len(body),
            **self.server.headers,
            **(headers or {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def events(self, chunk):
        """Begin or continue an event stream, which ends with the handler."""
        if not self.answered:
            self.answered = self.close_connection = True
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n")
        self.wfile.write(chunk.encode())


class ScriptedHTTP(ThreadingHTTPServer):
    """``on[method]``, or else ``on["*"]``, answers a request, returns a result, or leaves it to the usual answer."""

    request_queue_size = 512
    daemon_threads = False

    def __init__(self, kind="http"):
        super().__init__(("127.0.0.1", 0), Request)
        self.kind, self.address = kind, "/messages?session=1"
        self.url = f"http://127.0.0.1:{self.server_port}/{'sse' if kind == 'sse' else 'mcp'}"
        self.on, self.requests, self.sockets = {}, [], []
        self.tools, self.capabilities = [tool()], {"tools": {}}
        self.headers = {}  # for every plain response
        self.closing = threading.Event()

    def client(self, **options):
        return MCPClient(self.url, **options)

    def seen(self, method):
        return [request for request in self.requests if request["method"] == method]

    def use_tls(self):
        """Returns the authority that signed its certificate."""
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        self.socket, self.url = tls.wrap_socket(self.socket, server_side=True), self.url.replace("http", "https")
        return authority

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        for each in self.sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.server_close()
