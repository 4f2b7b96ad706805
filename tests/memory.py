"""An MCP server in memory, for tests whose subject is not a process.

It takes the place of the launched process, so the stdio transport and everything above it are the real ones::

    def test_something(memory):
        server = memory()  # with the tools echo, hold and fail

        @server.tool(annotations={"readOnlyHint": True})
        async def count(call):
            call.progress(1, 2)
            await call.hold()
            return "done"

        with server.client() as client:  # or MCPClient(servers={"a": server.entry})
            ...

Handlers run on the worker's loop, so they must not block. The methods of ``MemoryServer`` are for the test's own
thread. A forked child launches anew, and writes to its own copy of the journal.
"""

import asyncio
import contextlib
import contextvars
import inspect
import itertools
import json
import os
from collections import namedtuple

Entry = namedtuple("Entry", "event tool arguments launch")
"""``event`` is received, finished or cancelled. ``launch`` counts the server's launches from 0."""

ANY_OBJECT = {"type": "object", "additionalProperties": True}
_numbers = itertools.count()


class Fail(Exception):
    """A handler raises it to answer with ``isError``, or with a JSON-RPC error if it has a ``code``."""

    def __init__(self, message, code=None, data=None):
        super().__init__(message)
        self.code, self.data = code, data


class Call:
    """What a handler is given."""

    def __init__(self, process, params):
        self.process, self.params = process, params
        self.tool, self.arguments, self.meta = params.get("name"), params.get("arguments", {}), params.get("_meta", {})

    async def hold(self, key=None):
        """Wait until the test releases this key, or everything."""
        while not {key, None} & self.process.server.released:
            self.process.changed.clear()
            await self.process.changed.wait()

    def progress(self, progress, total=None, message=None):
        if "progressToken" in self.meta:
            params = {"progressToken": self.meta["progressToken"], "progress": progress}
            self.process.notify("notifications/progress", {**params, "total": total, "message": message})

    async def elicit(self, message, schema=None):
        """The client's result, such as ``{"action": "accept", "content": {...}}``."""
        params = {"message": message, "requestedSchema": schema or {"type": "object", "properties": {}}}
        return (await self.process.ask("elicitation/create", params)).get("result")


class MemoryServer:
    def __init__(self, *, default_tools=True):
        self.command = f"memory-{next(_numbers)}"
        self.entry = {"command": self.command}
        self.journal = []
        self.messages = []  # all that the client has sent
        self.processes = []
        self.released = set()
        self.fail_starts = 0  # so many of the next launches exit at once
        self.greeting = {
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "memory", "version": "1.0"},
        }
        self.methods = {}  # handlers for other methods, or in place of ours; each returns the whole result
        self.definitions, self.handlers = {}, {}
        if default_tools:
            self.tool(lambda call: json.dumps(call.arguments), name="echo")
            self.tool(_hold, name="hold")
            self.tool(_fail, name="fail")

    def client(self, **options):
        from crewai_mcp_toolbox import MCPClient

        return MCPClient(**self.entry, **options)

    def toolset(self, **options):
        from crewai_mcp_toolbox import MCPToolSet

        return MCPToolSet(**self.entry, **options)

    def tool(self, handler=None, *, name=None, schema=ANY_OBJECT, **definition):
        """Add or replace a tool, and announce that. It also works as a decorator.

        The handler, sync or async, takes a ``Call`` and returns a text or a whole result. ``definition`` has further
        keys as the protocol spells them, such as ``annotations`` or ``outputSchema``.
        """
        if handler is None:
            return lambda handler: self.tool(handler, name=name, schema=schema, **definition)
        name = name or handler.__name__
        self.handlers[name] = handler
        self.definitions[name] = {"name": name, "inputSchema": schema, **definition}
        self.notify("notifications/tools/list_changed")
        return handler

    def remove_tool(self, name):
        del self.definitions[name]
        self.notify("notifications/tools/list_changed")

    def notify(self, method, params=None):
        for process in self.running():
            process.post(process.notify, method, params)

    def release(self, key=None):
        """Let the calls that hold on this key go on, and later ones too. With no key, all of them."""
        self.released.add(key)
        for process in self.running():
            process.post(process.changed.set)

    def kill(self):
        for process in self.running():
            process.doomed = True
            process.post(process.exit, -9)

    def freeze(self):
        """Its running processes read and write nothing more. A later launch is not frozen."""
        for process in self.running():
            process.frozen = True

    def thaw(self):
        for process in self.running():
            process.post(process.thaw)

    def running(self):
        return [each for each in self.processes if each.host == os.getpid() and not each.kill_pending()]

    @property
    def launches(self):
        return len(self.processes)

    def calls(self, event="received"):
        """The tool and arguments of each call that was received, finished or cancelled, in order."""
        return [(entry.tool, entry.arguments) for entry in list(self.journal) if entry.event == event]


async def _hold(call):
    await call.hold(call.arguments.get("key"))
    return json.dumps(call.arguments)


def _fail(call):
    raise Fail(call.arguments.get("message", "it failed"), call.arguments.get("code"))


class MemoryProcess:
    """One launch. It has the members of ``process.Child``, and is its own stdin."""

    pid = None
    stderr = hint = ""

    def __init__(self, server, on_output, on_lost):
        self.server, self.host, self.stdin = server, os.getpid(), self
        self.exit_code = None
        self.written = 0
        self.frozen = self.doomed = False
        self.changed = asyncio.Event()
        self._on_output, self._on_lost = on_output, on_lost
        self._loop = asyncio.get_running_loop()
        self._unread, self._unwritten = b"", b""
        self._requests, self._questions = {}, {}

    # As the transport sees it

    @property
    def failing(self):
        return self.exit_code is not None

    def kill_pending(self):
        return self.doomed or self.failing

    async def start(self):
        self.launch = self.server.launches
        self.server.processes.append(self)
        if self.server.fail_starts:
            self.server.fail_starts -= 1
            self.exit(1)

    def write(self, data):
        self.written += len(data)
        self._unread += data
        self.post(self._read)
        return True

    def consumed(self):
        return self.written - len(self._unread)

    def remember_descendants(self):
        pass

    def kill(self):
        self.exit(-9)

    async def stop(self, seconds, *, gently):
        self._on_lost = lambda reason: None
        if gently:
            self._read()
        self.exit(0)
        await asyncio.gather(*self._requests.values(), return_exceptions=True)

    # As the server sees it

    def post(self, function, *args):
        """Run it on the loop, and in no caller's context."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *args, context=contextvars.Context())

    def exit(self, code):
        if self.exit_code is None:
            self.exit_code = code
            for task in self._requests.values():
                task.cancel()
            self.post(lambda: self._on_lost(f"exit code {code}"))

    def thaw(self):
        self.frozen = False
        self.output(b"")
        self._read()

    def output(self, data):
        """Write bytes to stdout, whatever they are."""
        self._unwritten += data
        if self._unwritten and not self.frozen and not self.failing:
            data, self._unwritten = self._unwritten, b""
            self._on_output(data)

    def send(self, **message):
        self.output(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def notify(self, method, params=None):
        self.send(method=method, params=params or {})

    async def ask(self, method, params):
        """The client's whole reply."""
        question_id = f"question-{len(self._questions)}"
        self._questions[question_id] = reply = self._loop.create_future()
        self.send(id=question_id, method=method, params=params)
        return await reply

    def _read(self):
        if self.frozen or self.kill_pending():
            return
        *lines, self._unread = self._unread.split(b"\n")
        for message in map(json.loads, lines):
            self.server.messages.append(message)
            if "method" not in message:
                if not (reply := self._questions[message["id"]]).done():
                    reply.set_result(message)
            elif "id" in message:
                self._begin(message["id"], message["method"], Call(self, message.get("params") or {}))
            elif message["method"] == "notifications/cancelled" and message["params"]["requestId"] in self._requests:
                self._requests[message["params"]["requestId"]].cancel()

    def _begin(self, request_id, method, call):
        def note(event):
            if method == "tools/call":
                self.server.journal.append(Entry(event, call.tool, call.arguments, self.launch))

        def ended(task):
            del self._requests[request_id]
            if not task.cancelled():
                note("finished")
                self.send(id=request_id, **task.result())
            elif self.exit_code in (None, 0):  # a killed server notes nothing
                note("cancelled")

        note("received")
        self._requests[request_id] = task = self._loop.create_task(self._answer(method, call))
        task.add_done_callback(ended)

    async def _answer(self, method, call):
        try:
            result = self._handler(method, call)(call)
            result = await result if inspect.isawaitable(result) else result
        except Exception as error:
            if isinstance(error, Fail) and error.code is not None:
                return {"error": {"code": error.code, "message": str(error), "data": error.data}}
            return {"result": {"content": [{"type": "text", "text": str(error) or repr(error)}], "isError": True}}
        return {"result": {"content": [{"type": "text", "text": result}]} if isinstance(result, str) else result}

    def _handler(self, method, call):
        server = self.server
        handlers = {
            "initialize": lambda call: {"protocolVersion": call.params["protocolVersion"], **server.greeting},
            "ping": lambda call: {},
            "tools/list": lambda call: {"tools": list(server.definitions.values())},
            "tools/call": server.handlers.get(call.tool),
            **server.methods,
        }
        if handlers.get(method) is None:
            raise Fail(f"unknown: {call.tool or method}", -32602 if method == "tools/call" else -32601)
        return handlers[method]


def install(monkeypatch):
    """Returns a function that makes a ``MemoryServer``. Any other command still starts a real process."""
    from crewai_mcp_toolbox.transports import stdio

    servers, real = {}, stdio.Child

    def child(program, on_output, on_room, on_lost):
        if program.executable not in servers:
            return real(program, on_output, on_room, on_lost)
        process = MemoryProcess(servers[program.executable], on_output, on_lost)
        process.program = program
        return process

    def make(**options):
        server = MemoryServer(**options)
        servers[server.command] = server
        return server

    monkeypatch.setattr(stdio, "Child", child)
    return make
