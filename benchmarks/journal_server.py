"""A quick MCP server that writes down each launch and each call, so that a benchmark can judge by what really ran.

Usage: journal_server.py FOLDER [--boot SECONDS] [--port PORT]. With a port it serves Streamable HTTP on loopback.
Its one tool answers with its ``n`` and the secret that it was given, and keeps ``leak`` bytes for ever.
With ``die``, it is killed after it has run the call and before it has answered.
"""

import json
import os
import sys
import time

OPTIONS = dict(zip(sys.argv[2::2], sys.argv[3::2], strict=True))
APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT
CALLS = os.open(f"{sys.argv[1]}/calls", APPEND)
PROPERTIES = {"n": {"type": "integer"}, "leak": {"type": "integer"}, "padding": {"type": "string"}}
TOOL = {"name": "work", "inputSchema": {"type": "object", "properties": PROPERTIES, "required": ["n"]}}
leaked = []


def answer(request: dict, secret: str) -> bytes:
    method, params, result = request["method"], request.get("params"), {}
    if method == "tools/call":
        n = params["arguments"]["n"]
        os.write(CALLS, b"%d\n" % n)
        if params["arguments"].get("die"):
            os.kill(os.getpid(), 9)
        if size := params["arguments"].get("leak"):
            leaked.append(b"x" * size)
        result = {"content": [{"type": "text", "text": f"{n}{secret}"}]}
    elif method == "tools/list":
        result = {"tools": [TOOL]}
    elif method == "initialize":
        info = {"name": "journal", "version": "1"}
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode()


def serve_stdio() -> None:
    secret = os.environ.get("SECRET", "")
    for line in sys.stdin.buffer:
        if "id" in (request := json.loads(line)):
            os.write(1, answer(request, secret) + b"\n")


def serve_http(port: int) -> None:
    import socket  # here, to keep a stdio launch short
    import socketserver
    import threading

    session = str(os.getpid())

    class Handler(socketserver.StreamRequestHandler):
        """http.server would cost more than the client that is under test."""

        def handle(self) -> None:
            while start := self.rfile.readline():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                body, status, reply = self.rfile.read(int(headers.get("content-length", 0))), 202, b""
                if headers.get("mcp-session-id", session) != session:
                    status = 404
                elif not start.startswith(b"POST"):
                    status = 405
                elif "id" in (request := json.loads(body)):
                    status, reply = 200, answer(request, headers.get("x-secret", ""))
                head = f"HTTP/1.1 {status} -\r\ncontent-type: application/json\r\nmcp-session-id: {session}\r\n"
                self.wfile.write(f"{head}content-length: {len(reply)}\r\n\r\n".encode() + reply)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 1024

        def server_bind(self) -> None:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # the benchmark holds the port too
            super().server_bind()

        def handle_error(self, *_: object) -> None:
            pass  # a client that gave up in mid-request

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print("listening", flush=True)
        sys.stdin.read()  # so that it ends with the benchmark


os.write(os.open(f"{sys.argv[1]}/launches", APPEND), b"%d\n" % os.getpid())
time.sleep(float(OPTIONS.get("--boot", 0)))
serve_http(int(OPTIONS["--port"])) if "--port" in OPTIONS else serve_stdio()
os._exit(0)
