"""What a server lists or returns is checked where it enters."""

import pytest

from crewai_mcp_toolbox import MCPClient, MCPConnectionError, MCPToolError, MCPToolExecutionError
from memory import Fail


def nested(levels, inner="bottom"):
    for _ in range(levels):
        inner = {"items": inner}
    return inner


def test_a_tool_that_is_nested_too_deeply_is_left_out_with_one_warning(memory, caplog):
    server = memory(default_tools=False)
    for levels in (90, 150, 600):
        server.tool(lambda call: "done", name=f"deep{levels}", schema={"properties": {"a": nested(levels, {})}})
    with server.client() as client:
        client.list_tools(refresh=True)
        assert [tool.name for tool in client.list_tools()] == ["deep90"]
        assert client.call_tool("deep90", {}).text == "done"
    warnings = [record.message for record in caplog.records if "is left out" in record.message]
    assert len(warnings) == 2 and all("more than 100 levels" in each for each in warnings)


def test_members_of_a_wrong_type_cost_no_other_tool(memory):
    server = memory()
    odd = {"name": "odd", "description": 7, "inputSchema": [], "outputSchema": "x", "annotations": 1, "_meta": []}
    server.methods["tools/list"] = lambda call: {"tools": [None, {"name": 7}, {"name": ""}, odd, {"name": "echo"}]}
    with server.client() as client:
        assert [(tool.name, tool.description) for tool in client.list_tools()] == [("odd", ""), ("echo", "")]
        assert client.call_tool("echo", {}).text == "{}"


def test_a_reply_is_whole_up_to_the_limit_and_refused_past_it(memory):
    server = memory()
    server.tool(lambda call: {"structuredContent": nested(call.arguments["levels"])}, name="result")

    @server.tool
    def error(call):
        raise Fail("no", 1, nested(call.arguments["levels"]))

    with server.client() as client:
        assert client.call_tool("result", {"levels": 198}).structured == nested(198)
        for tool in ("result", "error"):
            with pytest.raises(MCPConnectionError, match="more than 200 levels") as caught:
                client.call_tool(tool, {"levels": 600})
            assert caught.value.sent
    assert server.launches == 1


@pytest.mark.parametrize(
    "result",
    [
        {"output": "42"},
        {"content": None, "error": "42"},
        {"resultType": "later", "content": [], "at": 42},
        {"task": 42},
    ],
)
def test_a_result_of_an_unknown_shape_is_an_error_that_quotes_it(memory, result):
    server = memory()
    server.tool(lambda call: result, name="odd")
    with server.client() as client, pytest.raises(MCPToolExecutionError, match=r"unknown shape.*42") as caught:
        client.call_tool("odd")
    assert caught.value.result.structured == result and len(server.calls()) == 1


def test_an_answer_outside_the_content_is_kept_and_an_empty_result_is_still_one(memory):
    server = memory()
    server.tool(lambda call: call.arguments, name="give")
    with server.client() as client:
        assert client.call_tool("give", {"toolResult": [42]}).text == "[42]"
        assert client.call_tool("give", {"content": [], "rows": [42]}).text == '{"rows": [42]}'
        for empty in ({}, {"content": []}, {"content": None, "isError": False, "_meta": {}}):
            assert "no content" in client.call_tool("give", empty).text
        with pytest.raises(MCPToolExecutionError, match="broke"):
            client.call_tool("give", {"content": [{"type": "text", "text": "broke"}], "is_error": True})


def test_other_results_of_an_unknown_shape_are_errors_too(memory):
    server = memory()
    server.greeting["capabilities"].update(resources={}, prompts={})
    server.methods = dict.fromkeys(["resources/read", "prompts/get", "resources/list"], lambda call: {"items": [42]})
    with server.client() as client:
        for ask in (lambda: client.read_resource("a://b"), lambda: client.get_prompt("p"), client.list_resources):
            with pytest.raises(MCPToolExecutionError, match=r"unknown shape.*42"):
                ask()
    server.methods["tools/list"] = lambda call: {"tools": {"echo": {}}}
    with pytest.raises(MCPToolError, match="unknown shape"):
        server.client().start()


@pytest.mark.parametrize(("capabilities", "count"), [({"tools": {}}, 1), ({}, 1), ({"resources": {}}, 0)])
def test_a_server_with_no_tools_is_pointed_out_once(memory, caplog, capabilities, count):
    server = memory(default_tools=False)
    server.greeting["capabilities"] = capabilities
    with MCPClient(servers={"gateway": server.entry}) as client:
        client.restart()
    assert sum("'gateway' lists no tools" in record.message for record in caplog.records) == count


@pytest.mark.parametrize(
    ("greeting", "reported"),
    [
        ({"serverInfo": {"name": "notes", "version": 2}}, ("notes", "2")),
        ({"_meta": {"io.modelcontextprotocol/serverInfo": {"name": "notes", "version": "1.0"}}}, ("notes", "1.0")),
        ({"serverInfo": {"name": "as hunter-key", "version": {}}}, ("as [secret:API_KEY]", None)),
        ({"serverInfo": "notes"}, (None, None)),
    ],
)
def test_status_has_the_name_and_version_that_the_server_reports(memory, greeting, reported):
    server = memory()
    server.greeting = greeting
    with server.client(env={"API_KEY": "hunter-key"}) as client:
        assert (client.status()[0].server_name, client.status()[0].server_version) == reported
