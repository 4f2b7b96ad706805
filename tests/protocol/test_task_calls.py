"""Tools that run only as tasks, inside an ordinary call."""

import contextlib
import json
import threading

import pytest

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, MCPTimeoutError, MCPToolExecutionError
from scripted_http import ScriptedHTTP, text, tool
from support import EVERYTHING, FIRST_DOWNLOAD, Service, need, until

TASK = {"taskId": "one", "status": "working", "pollInterval": 50}


@pytest.fixture
def server():
    with ScriptedHTTP() as started:
        started.tools = [tool(execution={"taskSupport": "required"})]
        started.capabilities = {"tools": {}, "tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}}
        started.on = {
            "tools/call": lambda request: {"task": TASK},
            "tasks/get": lambda request: TASK,
            "tasks/result": lambda request: started.closing.wait() and None,
        }
        yield started
        assert [call["params"]["task"] for call in started.seen("tools/call")] == [{}]


def test_progress_renews_the_deadline_and_a_cut_wait_is_taken_up_again(server):
    def result(request):
        if len(server.seen("tasks/result")) == 1:
            note = {"progressToken": server.seen("tools/call")[0]["params"]["_meta"]["progressToken"], "progress": 40}
            note = {"jsonrpc": "2.0", "method": "notifications/progress", "params": note}
            return request.events(f"data: {json.dumps(note)}\n\n")
        until(lambda: len(server.seen("tasks/get")) > 20)
        return text("report")

    server.on["tasks/get"] = lambda request: {**TASK, "statusMessage": f"step {len(server.seen('tasks/get'))}"}
    server.on["tasks/result"], steps = result, []
    with server.client(config={"per_call_timeout": 0.8}) as client:
        assert client.call_tool("t", on_progress=steps.append, headers={"x-user": "ada"}).text == "report"
    assert (40, "step 15") in [(step.progress, step.message) for step in steps] and not server.seen("tasks/cancel")
    assert {r["headers"]["x-user"] for r in server.requests if r["method"].startswith("tasks/")} == {"ada"}


@pytest.mark.parametrize("how", ["cancel", "timeout", "close", "cancel while it starts"])
def test_a_call_that_is_given_up_cancels_its_task(server, how):
    may_start = threading.Event()
    if how == "cancel while it starts":
        server.on["tools/call"] = lambda request: may_start.wait(30) and {"task": TASK}
    with server.client() as client:
        call = client.submit("t", headers={"x-user": "ada"}, timeout=0.5 if how == "timeout" else 60)
        until(lambda: server.seen("tools/call" if how == "cancel while it starts" else "tasks/result"))
        if how == "timeout":
            assert isinstance(call.exception(), MCPTimeoutError) and "may have run" in str(call.exception())
        elif how == "close":
            client.close()
        else:
            call.cancel()
            until(lambda: client.status()[0].in_flight == 0)
        may_start.set()
        until(lambda: server.seen("tasks/cancel"))
    assert [(r["params"], r["headers"]["x-user"]) for r in server.seen("tasks/cancel")] == [({"taskId": "one"}, "ada")]


def test_a_lost_session_starts_no_second_task(server):
    server.on["tasks/result"] = lambda request: request.respond(404)
    with server.client() as client, pytest.raises(MCPConnectionError, match="not repeated") as caught:
        client.call_tool("t")
    assert caught.value.sent


def test_a_failed_task_says_why(server):
    server.on["tasks/result"] = lambda request: request.reply(error={"code": -32603, "message": "No result"})
    server.on["tasks/get"] = lambda request: {**TASK, "status": "failed", "statusMessage": "disk full"}
    with server.client() as client, pytest.raises(MCPToolExecutionError, match=r"No result.*disk full"):
        client.call_tool("t")


ARGUMENTS = {
    "echo": {"message": "hi"},
    "get-annotated-message": {"messageType": "success"},
    "get-structured-content": {"location": "Chicago"},
    "get-sum": {"a": 1, "b": 2},
    "gzip-file-as-resource": {"data": "data:text/plain,hi"},  # its default would be fetched from the internet
    "simulate-research-query": {"topic": "python", "ambiguous": True},
    "trigger-long-running-operation": {"duration": 0.2, "steps": 2},
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", ["stdio", "streamableHttp", "sse"])
def test_every_tool_of_server_everything_can_be_called(mode):
    def answer(asked):
        return {"interpretation": "snake"} if "interpretation" in asked.schema["properties"] else {"name": "Ada"}

    with contextlib.ExitStack() as stack:
        target = [need("npx"), EVERYTHING]
        if mode != "stdio":
            service = stack.enter_context(Service(need("npx"), *EVERYTHING, mode, env={"PORT": "{port}"}))
            target = [service.url + ("/sse" if mode == "sse" else "/mcp")]
        client = stack.enter_context(MCPClient(*target, on_elicit=answer, config=FIRST_DOWNLOAD))
        until(lambda: "simulate-research-query" in [each.name for each in client.list_tools()])
        calls = {each.name: client.submit(each.name, ARGUMENTS.get(each.name, {})) for each in client.list_tools()}
        results = {name: call.result().text for name, call in calls.items()}
    assert len(results) > 10 and "Research Report: python (snake)" in results["simulate-research-query"]
