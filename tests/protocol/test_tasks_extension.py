"""Tools that need the tasks extension of revision 2026-07-28."""

import threading

import pytest

from crewai_mcp_toolbox import MCPConnectionError, MCPTimeoutError, MCPToolExecutionError
from scripted_http import MODERN, ScriptedHTTP, text, tool
from support import until

TASKS = "io.modelcontextprotocol/tasks"
WORKING = {"taskId": "task 1", "status": "working", "pollIntervalMs": 1}
DONE = {**WORKING, "status": "completed", "result": text("built")}


def is_declared(params):
    return TASKS in params.get("_meta", {}).get("io.modelcontextprotocol/clientCapabilities", {}).get("extensions", {})


@pytest.fixture
def server():
    """It answers each poll with the next of ``states``, and then keeps to the last."""

    def call(request):
        if request.params["name"] == "plain":
            return text(is_declared(request.params))
        if not is_declared(request.params):
            data = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
            return request.respond(400, request.rpc(error={"code": -32021, "message": "It needs tasks.", "data": data}))
        server.started += 1
        server.may_answer.wait(30)
        return {**WORKING, "resultType": "task", **server.seed}

    def get(request):
        state = server.states.pop(0) if server.states[1:] else server.states[0]
        return request.respond(state) if isinstance(state, int) else state

    with ScriptedHTTP() as server:
        server.started, server.seed, server.states, server.may_answer = 0, {}, [WORKING], threading.Event()
        server.may_answer.set()
        server.tools, server.on = [tool(), tool("plain")], {"tools/call": call, "tasks/get": get}
        yield server
    for request in server.requests:
        if request["method"].startswith("tasks/"):
            assert is_declared(request["params"]) and request["headers"]["mcp-name"] == "task 1"


@pytest.mark.parametrize("config", [MODERN, {}])
def test_a_task_is_started_once_and_polled_through_a_failure(server, config):
    server.states, steps = [{**WORKING, "statusMessage": "linking"}, 503, DONE], []
    with server.client(config=config) as client:
        assert client.call_tool("t", on_progress=steps.append, headers={"x-user": "ada"}).text == "built"
        assert (server.started, len(server.seen("tools/call"))) == (1, 2)
        assert [client.call_tool(name, headers={"x-user": "ada"}).text for name in ("t", "plain")] == ["built", "False"]
    assert (server.started, len(server.seen("tools/call"))) == (2, 4) and not server.seen("tasks/cancel")
    assert [step.message for step in steps] == ["working", "linking", "completed"]
    assert {request["headers"]["x-user"] for request in server.seen("tasks/get")} == {"ada"}


def test_each_question_of_a_task_is_put_once(server):
    def asks(*keys):
        questions = {key: {"method": "elicitation/create", "params": {"message": key}} for key in keys}
        return {**WORKING, "status": "input_required", "inputRequests": questions}

    server.states = [asks("a"), asks("a"), asks("a", "b"), DONE]
    with server.client(config=MODERN, on_elicit=lambda asked: {"to": asked.message}) as client:
        assert client.call_tool("t").text == "built"
    assert [request["params"]["inputResponses"] for request in server.seen("tasks/update")] == [
        {key: {"action": "accept", "content": {"to": key}}} for key in "ab"
    ]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"status": "failed", "error": {"code": -32603, "message": "disk full"}}, r"\(-32603\): disk full"),
        ({"status": "failed", "statusMessage": "disk full"}, "failed. disk full"),
        ({"status": "cancelled"}, "was cancelled"),
        ({"status": "completed", "result": {**text("bad input"), "isError": True}}, "bad input"),
        ({"status": "completed"}, "unknown shape"),
        ({"status": "dormant"}, "unknown shape.*dormant"),
    ],
)
def test_a_task_that_ends_badly_says_why(server, state, words):
    server.states = [{**WORKING, **state}]
    with server.client(config=MODERN) as client, pytest.raises(MCPToolExecutionError, match=words):
        client.call_tool("t")
    assert server.started == 1


@pytest.mark.parametrize("how", ["cancel", "timeout", "close", "cancel while it starts"])
def test_a_call_that_is_given_up_cancels_its_task_however_long_the_pause(server, clock, how):
    server.seed, server.states, steps = {"pollIntervalMs": 10**6}, [{**WORKING, "pollIntervalMs": 10**6}], []
    if how == "cancel while it starts":
        server.may_answer.clear()
    with server.client(config=MODERN) as client:
        call = client.submit("t", timeout=5 if how == "timeout" else 600, on_progress=steps.append)
        until(lambda: steps if server.may_answer.is_set() else server.started)
        if how == "timeout":
            clock.advance(5)
            assert isinstance(call.exception(), MCPTimeoutError) and "may have run" in str(call.exception())
        elif how == "close":
            client.close()
            assert isinstance(call.exception(), MCPConnectionError) and call.exception().sent
        else:
            call.cancel()
            until(lambda: client.status()[0].in_flight == 0)
        server.may_answer.set()
        until(lambda: server.seen("tasks/cancel"))
    assert (server.started, len(server.seen("tasks/cancel"))) == (1, 1)


def test_a_task_dies_with_its_process_and_is_not_started_again(memory):
    server, steps = memory(), []
    server.tool(lambda call: {**WORKING, "resultType": "task", "pollIntervalMs": 10**6}, name="t")
    with server.client() as client:
        call = client.submit("t", on_progress=steps.append)
        until(lambda: steps)
        server.kill()
        assert call.exception(10).sent
    assert len(server.calls()) == 1


def test_a_task_of_the_older_kind_that_nobody_asked_for_is_followed(memory):
    server = memory()
    server.tool(lambda call: {"task": WORKING}, name="t")
    server.methods["tasks/result"] = lambda call: "built"
    with server.client() as client:
        assert client.call_tool("t").text == "built"
