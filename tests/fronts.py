"""Runs the front for tests: as an ASGI application in this process, or as the command."""

import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import threading

import httpx
import uvicorn

from crewai_mcp_toolbox import MCPClient
from crewai_mcp_toolbox.serving import asgi_app
from support import EXAMPLES, until

TOKEN = "test-token-0123456789"
BEARER = {"authorization": f"Bearer {TOKEN}"}
COMMAND = [sys.executable, "-m", "crewai_mcp_toolbox"]


class Reachable:
    def __init__(self, base):
        self.base, self.url = base, f"{base}/mcp"

    def client(self, **options):
        return MCPClient(url=self.url, headers=BEARER, **options)

    def ready(self):
        return _HTTP.get(f"{self.base}/ready").status_code

    def stream(self, method="POST", headers=None, **options):
        """A header that is ``None`` is left out."""
        headers = {"accept": "application/json, text/event-stream", **BEARER, **(headers or {})}
        return _HTTP.stream(method, self.url, headers={k: v for k, v in headers.items() if v is not None}, **options)

    def request(self, *args, **options):
        with self.stream(*args, **options) as response:
            response.read()
            return response

    def session(self, **capabilities):
        return RawSession(self, capabilities)


_HTTP = httpx.Client(verify=False, trust_env=False, timeout=20, headers={"connection": "close"})


def hello(capabilities=None):
    params = {"protocolVersion": "2025-11-25", "capabilities": capabilities or {}}
    params["clientInfo"] = {"name": "test", "version": "1"}
    return {"jsonrpc": "2.0", "id": "hello", "method": "initialize", "params": params}


def messages_in(lines):
    return (json.loads(line[5:]) for line in lines if line.startswith("data:"))


class RawSession:
    """A client that shows the front's messages as they are on the wire."""

    def __init__(self, front, capabilities):
        self._front, self._ids = front, itertools.count()
        response = front.request(json=hello(capabilities))
        self.greeting = next(messages_in(response.iter_lines()))["result"]
        self.headers = {"mcp-session-id": response.headers["mcp-session-id"], "mcp-protocol-version": "2025-11-25"}
        self.send(method="notifications/initialized")

    def send(self, **message):
        return self._front.request(headers=self.headers, json={"jsonrpc": "2.0", **message})

    def ask(self, method, **params):
        """The whole reply."""
        with self.stream(method, **params) as messages:
            return list(messages)[-1]

    def result(self, method, **params):
        return self.ask(method, **params)["result"]

    @contextlib.contextmanager
    def stream(self, method=None, **params):
        """The messages about one request, whose id counts from 0. With no method, those about none."""
        body = method and {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        with self._front.stream("POST" if method else "GET", self.headers, json=body) as response:
            response.raise_for_status()
            yield messages_in(response.iter_lines())


@contextlib.contextmanager
def running(app):
    """An ASGI application under uvicorn, on a thread."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="on", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive())
            yield Reachable(f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()


def served(source, **options):
    return running(asgi_app(source, token=TOKEN, **options))


@contextlib.contextmanager
def serve_command(*words, env=None):
    """``crewai-mcp WORDS`` on a port of its own choice. The front that it gives has the ``process``."""
    env = {**os.environ, "CREWAI_MCP_TOKEN": TOKEN, **(env or {})}
    argv = [*COMMAND, *map(str, words), "--port", "0"]
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (address := re.search(r"Serving at (\S+)/mcp", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            front = Reachable(address[1])
            front.process = process
            yield front
        finally:
            process.terminate()


@contextlib.contextmanager
def shared_notes(folder, *words):
    """The front that the examples' workers share. It gives the variables that they need."""
    env = {"PYTHON": sys.executable, "DATA_DIR": str(folder)}
    with serve_command("--config", EXAMPLES / "shared_servers.json", *words, "serve", env=env) as front:
        yield {"MCP_URL": front.url, "CREWAI_MCP_TOKEN": TOKEN}
