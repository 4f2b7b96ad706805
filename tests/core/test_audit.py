"""An audit trail that is kept through ``CallFinished`` is whole, and can name each caller."""

import asyncio
import threading
import time
from contextvars import ContextVar

from crewai_mcp_toolbox import CallFinished, ServerLog
from crewai_mcp_toolbox.helpers import threads

tenant = ContextVar("tenant")


def test_each_line_can_name_its_caller(memory):
    trail = []

    def audit(event):
        if isinstance(event, CallFinished):
            trail.append((tenant.get(None), event.sent))

    with memory().client(on_event=audit) as client:
        routes = {
            "sync": lambda: client.call_tool("echo"),
            "async": lambda: asyncio.run(client.acall_tool("echo")),
            "submit": lambda: client.submit("echo").result(),
            "refused": lambda: client.select("echo").call_many([("fail", {})]),
        }
        for name, route in routes.items():
            token = tenant.set(name)
            route()
            tenant.reset(token)
    assert trail == [(name, name != "refused") for name in routes]


def test_a_flood_of_log_messages_pushes_no_line_out(memory, monkeypatch):
    monkeypatch.setattr(threads, "_BACKLOG", 20)
    server, events, released = memory(), [], threading.Event()

    @server.tool()
    async def chatter(call):
        for _ in range(100):
            call.process.notify("notifications/message", {"level": "info", "data": "hello"})
        return "done"

    with server.client(on_event=lambda event: released.wait(20) and events.append(type(event))) as client:
        for _ in range(3):
            client.call_tool("chatter")
        released.set()
    assert events.count(CallFinished) == 3 and 0 < events.count(ServerLog) <= 20


def test_close_waits_for_a_callback_that_is_catching_up(memory):
    events = []
    with memory().client(on_event=lambda event: time.sleep(0.02) or events.append(type(event))) as client:
        client.call_many([("echo", {})] * 50)
    assert events.count(CallFinished) == 50
