"""What a server lists or returns is checked where it enters."""

import pytest

from crewai_mcp_toolbox import MCPConnectionError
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
