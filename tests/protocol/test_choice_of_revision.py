"""A server that takes ``initialize``, but has tools that need revision 2026-07-28."""

import pytest

from crewai_mcp_toolbox import MCPToolExecutionError
from memory import Fail
from scripted_http import MODERN, ScriptedHTTP, text, tool

TASKS = "io.modelcontextprotocol/tasks"
FORM = {"method": "elicitation/create", "params": {"message": "Sure?", "requestedSchema": {"type": "object"}}}
NO_CHANNEL = "Cannot send 'elicitation/create': this transport context has no back-channel for server requests."
REFUSALS = [
    (-32602, "Tool 't' returned an InputRequiredResult to request client input"),
    (-32603, "Handler returned an invalid result"),
    (-32600, NO_CHANNEL),
]


def is_new(params):
    return "io.modelcontextprotocol/protocolVersion" in params.get("_meta", {})


def asking(params, request=FORM):
    if "inputResponses" in params:
        return text(params["inputResponses"]["q"]["content"]["sure"])
    return {"resultType": "input_required", "inputRequests": {"q": request}}


def yes(asked):
    return {"sure": "yes"}


def without_session(request):
    request.reply(result={"protocolVersion": request.params["protocolVersion"], "capabilities": {"tools": {}}})


@pytest.fixture
def server():
    with ScriptedHTTP() as started:
        yield started


@pytest.mark.parametrize(("on_elicit", "version"), [(yes, "2026-07-28"), (None, "2025-11-25")])
def test_a_server_with_no_session_is_moved_on_so_that_it_can_ask(server, on_elicit, version):
    server.on["initialize"] = without_session
    server.on["tools/call"] = lambda r: asking(r.params) if is_new(r.params) else text("old")
    with server.client(on_elicit=on_elicit) as client:
        assert client.call_tool("t").text == ("yes" if on_elicit else "old")
        assert client.status()[0].protocol_version == version


def test_a_server_with_no_session_and_no_newer_revision_stays_where_it_is(server):
    server.on = {"initialize": without_session, "server/discover": lambda request: request.respond(400)}
    with server.client(on_elicit=yes) as client:
        assert (client.call_tool("t").text, client.status()[0].protocol_version) == ("done", "2025-11-25")


@pytest.mark.parametrize(("code", "words"), REFUSALS)
def test_a_call_that_had_begun_is_not_repeated_and_the_next_one_uses_the_new_revision(server, code, words):
    def call(request):
        if request.params["name"] == "t":
            return asking(request.params) if is_new(request.params) else request.reply(error=error)

    error, server.on["tools/call"], server.tools = {"code": code, "message": words}, call, [tool(), tool("other")]
    with server.client(on_elicit=yes) as client:
        with pytest.raises(MCPToolExecutionError, match=r"protocol_version.*next call"):
            client.call_tool("t")
        assert len(server.seen("tools/call")) == 1
        assert [client.call_tool(name).text for name in ("t", "other")] == ["yes", "done"]
    sessions = [each["headers"]["mcp-session-id"] for each in server.seen("tools/call")]
    assert sessions == ["session-1", None, None, "session-1"]


@pytest.mark.parametrize(("code", "words"), REFUSALS)
def test_on_stdio_the_error_names_the_setting(memory, code, words):
    server = memory()
    with server.client(on_elicit=yes) as client:
        with pytest.raises(MCPToolExecutionError, match='"protocol_version": "2026-07-28"'):
            client.call_tool("fail", {"code": code, "message": words})
        assert "protocol_version" not in str(client.submit("fail", {"code": code}).exception())
    assert (server.launches, len(server.calls())) == (1, 2)


def test_a_question_in_the_older_way_names_the_older_revision(server):
    server.on["tools/call"] = lambda request: request.reply(error={"code": -32600, "message": NO_CHANNEL})
    with server.client(config=MODERN) as client:
        assert '"protocol_version": "2025-11-25"' in str(client.submit("t").exception())


def test_a_question_in_a_result_is_answered_in_any_revision(memory):
    server = memory()
    server.tool(lambda call: asking(call.params), name="t")
    with server.client(on_elicit=yes) as client:
        assert client.call_tool("t").text == "yes"


@pytest.mark.parametrize(("config", "launches"), [({}, 2), ({"protocol_version": "2025-11-25"}, 1)])
def test_a_process_that_lists_a_tool_of_the_tasks_extension_is_launched_again_before_any_call(memory, config, launches):
    def build(call):
        if not is_new(call.params):
            raise Fail("It needs tasks.", -32021, {"requiredCapabilities": {"extensions": {TASKS: {}}}})
        return {"resultType": "task", "taskId": "one", "status": "completed"}

    server = memory()
    server.greeting["capabilities"] = {"tools": {}, "extensions": {TASKS: {}}}
    server.methods["server/discover"] = lambda call: {"supportedVersions": ["2026-07-28"], **server.greeting}
    server.methods["tasks/get"] = lambda call: {"taskId": "one", "status": "completed", "result": text("built")}
    server.tool(build, execution={"taskSupport": "required"})
    with server.client(config=config) as client:
        (outcome,) = client.call_many([("build", {})])
        assert "protocol_version" in str(outcome) if config else outcome.text == "built"
        assert (server.launches, len(server.running()), client.status()[0].respawns) == (launches, 1, 0)
        client.restart()
    assert (server.launches, len(server.calls())) == (launches + 1, 1)


@pytest.mark.parametrize(
    ("method", "capability", "remedy"),
    [
        ("roots/list", "roots", "folders"),
        ("sampling/createMessage", "sampling", "model of its own"),
        ("elicitation/create", "elicitation", "on_elicit"),
    ],
)
def test_a_refusal_names_the_capability(memory, method, capability, remedy):
    async def by_request(call):
        raise Fail((await call.process.ask(method, {}))["error"]["message"])

    def by_error(call):
        raise Fail("Missing", -32021, {"requiredCapabilities": {capability: {}}})

    server = memory(default_tools=False)
    server.tool(by_request)
    server.tool(by_error)
    server.tool(lambda call: asking(call.params, {"method": method}), name="by_result")
    with server.client() as client:
        for name in server.definitions:
            with pytest.raises(MCPToolExecutionError, match=f"capability '{capability}'.*{remedy}"):
                client.call_tool(name)
