"""Many callers on one HTTP session: each has its own headers, and none disturbs another."""

import gc
import json
import subprocess
import sys
import threading
from contextvars import ContextVar

import httpx
import pytest

from crewai_mcp_toolbox import MCPConnectionError, MCPTimeoutError, MCPToolExecutionError
from crewai_mcp_toolbox.transports import remote
from crewai_mcp_toolbox.transports.base import Exchange
from scripted_http import MODERN, ScriptedHTTP, text
from support import freeze, needs_fork, run_python, thaw, until, windows_lacks

BOTH = pytest.mark.parametrize("kind", ["http", "sse"])
user = ContextVar("user", default="opener")


@pytest.mark.parametrize(("kind", "config"), [("http", {}), ("sse", {}), ("http", MODERN)])
def test_headers_and_meta_go_with_their_call_alone(kind, config):
    own = {"X-User": "ada", "Authorization": "Bearer mine", "Host": "x", "Mcp-Session-Id": "x", "Content-Length": "1"}
    options = {"headers": {"x-user": "all", "x-app": "app"}, "auth": httpx.BasicAuth("a", "b"), "config": config}
    with ScriptedHTTP(kind) as server, server.client(**options) as client:
        server.on["tools/call"] = lambda r: r.reply(
            result=text(""), headers={"set-cookie": f"who={r.headers['x-user']}"}
        )
        client.call_tool("t", headers=own, meta={"trace": 7})
        client.call_tool("t")
        client.call_tool("t")
    first, second, third = server.seen("tools/call")
    shown = [[call["headers"].get_all(n) for n in ("x-user", "x-app", "authorization")] for call in (first, second)]
    assert shown == [[["ada"], ["app"], ["Bearer mine"]], [["all"], ["app"], ["Basic YTpi"]]]
    assert all(first["headers"][name] == second["headers"][name] for name in ("host", "mcp-session-id"))
    assert first["params"]["_meta"]["trace"] == 7 and "trace" not in second["params"].get("_meta", {})
    assert (second["headers"]["cookie"], third["headers"]["cookie"]) == (None, "who=all" if kind == "http" else None)


def test_resuming_answering_and_cancelling_are_the_callers_and_the_rest_the_openers():
    question = json.dumps({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": {"message": "?"}})

    def resume(request):
        if request.headers["last-event-id"]:
            request.events(f"data: {question}\n\n")
            server.closing.wait()

    options = {"headers": lambda: {"x-user": user.get()}, "config": {"health_check_interval": 0.02}}
    with ScriptedHTTP() as server:
        server.on = {"tools/call": lambda r: r.events("id: 1\nretry: 10\n\n"), "GET": resume}
        with server.client(on_elicit=lambda asked: {"who": user.get()}, **options) as client:
            token = user.set("ada")
            call = client.submit("t", headers={"x-own": "yes"})
            user.reset(token)
            until(lambda: server.seen("POST"))
            call.cancel()
            until(lambda: server.seen("notifications/cancelled") and server.seen("ping"))
    callers = [
        r["method"] for r in server.requests if (r["headers"]["x-user"], r["headers"]["x-own"]) == ("ada", "yes")
    ]
    openers = [
        r["method"] for r in server.requests if (r["headers"]["x-user"], r["headers"]["x-own"]) == ("opener", None)
    ]
    assert callers == ["tools/call", "GET", "POST", "notifications/cancelled"]
    assert len(callers + openers) == len(server.requests) and {"GET", "ping", "DELETE"} < set(openers)


@BOTH
@pytest.mark.parametrize("status", [401, 404])
def test_a_refused_caller_leaves_the_session_to_the_others(kind, status):
    def check(request):
        if token := request.headers["authorization"]:
            request.respond(status, json.dumps({"detail": f"{token} has expired"}))

    with ScriptedHTTP(kind) as server, server.client() as client:
        server.on["tools/call"] = check
        with pytest.raises(MCPConnectionError, match=rf"HTTP {status}.*\[secret:[\w-]+\] has expired"):
            client.call_tool("t", headers={"authorization": "Bearer old-token"})
        assert client.call_tool("t").text == "done"
    assert (len(server.seen("initialize")), len(server.seen("tools/call"))) == (1, 2)


def test_a_calls_secret_is_masked_however_many_came_since():
    def fail_late(request):
        if request.headers["x-key"]:
            until(lambda: len(server.seen("tools/call")) == 2)
            request.reply(error={"code": 1, "message": f"bad {request.headers['x-key']}"})

    with ScriptedHTTP() as server, server.client() as client:
        server.on["tools/call"] = fail_late
        call = client.submit("t", headers={"x-key": "first-secret"})
        until(lambda: server.seen("tools/call"))
        client.call_tool("t", headers={f"x-key-{n}": f"later-secret-{n}" for n in range(80)})
        with pytest.raises(MCPToolExecutionError, match=r"bad \[secret:x-key]$"):
            call.result()


@BOTH
def test_a_backlog_waits_unsent_and_delays_no_ping_or_cancellation(kind, monkeypatch):
    monkeypatch.setattr(remote, "_descriptor_limit", lambda: 40)
    release, asked = threading.Event(), []
    options = {"headers": lambda: asked.append(user.get()) or {}, "config": {"health_check_interval": 0.02}}
    with ScriptedHTTP(kind) as server, server.client(**options) as client:
        server.on["tools/call"] = lambda request: release.wait(30) and None
        token = user.set("caller")
        calls = [client.submit("t", {"n": n}) for n in range(60)]
        user.reset(token)
        until(lambda: len(server.seen("tools/call")) == 10)
        with pytest.raises(MCPTimeoutError, match="Nothing was sent"):
            client.call_tool("t", {"n": "late"}, timeout=0.1)
        assert asked.count("caller") == 10
        pings = len(server.seen("ping"))
        for call in [*calls[20:], calls[0]]:
            call.cancel()
        until(lambda: server.seen("notifications/cancelled") and len(server.seen("ping")) > pings)
        release.set()
        assert [call.result().text for call in calls[1:20]] == ["done"] * 19
    assert sorted(call["params"]["arguments"]["n"] for call in server.seen("tools/call")) == list(range(20))
    assert len(server.seen("notifications/cancelled")) == 1


def test_a_call_given_up_while_its_headers_are_asked_is_never_sent():
    release = threading.Event()

    def headers():
        return {"x-waited": str(user.get() == "slow" and release.wait(30))}

    with ScriptedHTTP() as server, server.client(headers=headers) as client:
        token = user.set("slow")
        with pytest.raises(MCPTimeoutError, match="Nothing was sent"):
            client.call_tool("t", timeout=0.1)
        user.reset(token)
        release.set()
        client.call_tool("t")
    assert len(server.seen("tools/call")) == 1 and not server.seen("notifications/cancelled")


SHORTAGE = """
import resource, sys
from crewai_mcp_toolbox import MCPClient
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
with MCPClient(sys.argv[1], config={"health_check_interval": 0.02}) as client:
    client.call_tool("t")
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    waiting = [client.submit("t") for _ in range(7)]
    print(client.submit("t", timeout=1).exception())
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    print([call.result().text for call in waiting], client.status()[0].respawns)
"""


@windows_lacks("limit on descriptors to lower")
@pytest.mark.slow
def test_a_shortage_of_descriptors_is_waited_out():
    with ScriptedHTTP() as server:
        server.headers = {"connection": "close"}  # so that each request needs a new descriptor
        shown = run_python("-c", SHORTAGE, server.url).stdout
    assert "Nothing was sent. This process has no free file descriptor" in shown
    assert shown.endswith(f"{['done'] * 7} 0\n") and len(server.seen("initialize")) == 1


FORKING = """
import gc, os, sys
from crewai_mcp_toolbox import MCPClient
with MCPClient(sys.argv[1]) as client:
    client.call_tool("t")
    if not (pid := os.fork()):
        gc.collect()
        print(client.call_tool("t").text)
        sys.exit()
    os.waitpid(pid, 0)
    print(client.call_tool("t", timeout=10).text, client.status()[0].respawns)
"""


@needs_fork
@pytest.mark.slow
def test_a_forked_child_leaves_its_parents_connections_alone():
    with ScriptedHTTP() as server:
        done = run_python("-W", "ignore::DeprecationWarning", "-c", FORKING, server.url)
    assert (done.stdout, done.stderr, len(server.seen("initialize"))) == ("done\ndone 0\n", "", 2)


PAUSED = """
import sys
from crewai_mcp_toolbox import MCPClient
with MCPClient(sys.argv[1]) as client:
    print(client.call_tool("t", timeout=1).text)
"""


@BOTH
@pytest.mark.slow
def test_a_reply_that_came_while_the_host_was_paused_counts(kind):
    def pause_host(request):
        freeze(host.pid)
        threading.Timer(1.5, thaw, [host.pid]).start()

    with ScriptedHTTP(kind) as server:
        server.on["tools/call"] = pause_host
        with subprocess.Popen([sys.executable, "-c", PAUSED, server.url], stdout=subprocess.PIPE, text=True) as host:
            assert host.stdout.read() == "done\n"


@pytest.mark.parametrize(("kind", "streamed"), [("http", False), ("http", True), ("sse", False)])
def test_a_finished_call_is_freed_without_the_garbage_collector(kind, streamed):
    def stream(request):
        request.events(f"data: {request.rpc(result=text(''))}\n\n")

    def kept():
        return [each for each in gc.get_objects() if type(each) is Exchange and each.label == "tool 't'"]

    with ScriptedHTTP(kind) as server, server.client() as client:
        server.on["tools/call"] = stream if streamed else lambda request: request.reply(result=text(""))
        gc.collect()
        gc.disable()
        try:
            before = len(kept())
            for _ in range(20):
                client.call_tool("t")
            until(lambda: len(kept()) < before + 10)  # a timer or an idle connection may still hold the last few
        finally:
            gc.enable()
