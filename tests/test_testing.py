"""testing.fake: the real layers over canned results, with no process."""

import asyncio
import datetime
import json

import psutil
import pytest

from crewai_mcp_toolbox import (
    MCPConfigError,
    MCPTimeoutError,
    MCPToolDeniedError,
    MCPToolExecutionError,
    MCPToolInputError,
    ToolResult,
)
from crewai_mcp_toolbox.settings.lock_file import read_lock, write_lock
from crewai_mcp_toolbox.testing import fake
from support import ROOT

LOCK = ROOT / "tests" / "stored" / "0.2.0" / "mcp.lock.json"
PAIR = {"a": 25, "b": 16}


async def multiply(a, b):
    return a * b


def test_a_crew_runs_with_no_server(llm):
    llm.steps = [[("multiply", PAIR)]]
    toolset, before = fake(LOCK, {"multiply": lambda a, b: a * b}), psutil.Process().children()
    with toolset as tools:
        assert toolset.ready() and set(psutil.Process().children()) <= set(before)
        assert "400" in llm.crew(tools).kickoff().raw
    assert [(call.tool.name, call.arguments) for call in toolset.calls] == [("multiply", PAIR)]


@pytest.mark.parametrize(
    ("canned", "text", "structured"),
    [
        (400, "400", {"result": 400}),
        ({"result": 1}, '{"result": 1}', {"result": 1}),
        (ToolResult("text alone"), "text alone", None),
        (ToolResult("whole", structured={"result": 1}), "whole", {"result": 1}),
        (multiply, "400", {"result": 400}),
        (lambda **arguments: len(arguments), "2", {"result": 2}),
        (lambda call: call.arguments["a"], "25", {"result": 25}),
    ],
)
def test_kinds_of_result(canned, text, structured):
    with fake(LOCK, {"multiply": canned}).client as client:
        results = client.call_tool("multiply", PAIR), asyncio.run(client.acall_tool("multiply", PAIR))
    assert [(result.text, result.structured) for result in results] == [(text, structured)] * 2


def test_failures():
    toolset = fake(LOCK, {"add": MCPTimeoutError("slow"), "divide": ZeroDivisionError, "multiply": object()})
    with toolset.client as client:
        outcomes = client.call_many([(name, PAIR) for name in ("add", "divide", "multiply", "subtract")])
    assert list(map(type, outcomes)) == [MCPTimeoutError, ZeroDivisionError, MCPConfigError, MCPToolExecutionError]
    assert "Add it to results" in str(outcomes[-1])


def test_validation_pins_and_approval_are_real():
    options = {"tailor": {"add": {"pin": {"b": 7}}}, "approve": lambda call: call.arguments["a"] > 0}
    toolset = fake(LOCK, {"add": lambda a, b: a + b}, **options)
    with toolset.client as client:
        refused = client.call_many([("add", {"a": "one"}), ("add", {"a": -1})])
        assert list(map(type, refused)) == [MCPToolInputError, MCPToolDeniedError] and not toolset.calls
        assert client.call_tool("add", {"a": 1}).text == "8" and toolset.calls[0].arguments == {"a": 1, "b": 7}


def test_tools_keep_their_prefixes_and_a_misspelt_one_is_named(tmp_path):
    record = read_lock(LOCK)["calc"]
    write_lock(tmp_path / "lock", {"x": {**record, "prefix": "x_"}, "y": {**record, "prefix": "", "masked": True}})
    with pytest.raises(MCPConfigError, match="Did you mean 'x_add'"):
        fake(tmp_path / "lock", {"x_ad": 1})
    with fake(tmp_path / "lock", {"x_add": 1, "add": 2}).client as client:
        assert [client.call_tool(name, PAIR).text for name in ("x_add", "add")] == ["1", "2"]


def test_a_result_must_fit_the_output_schema(tmp_path):
    record = read_lock(LOCK)["calc"]
    shapes = {"read": {"content": {"type": "string"}}, "day": {"on": {"type": "string"}, "n": {"type": "integer"}}}
    tools = {
        name: {**record["tools"]["add"], "outputSchema": {"type": "object", "properties": each, "required": list(each)}}
        for name, each in shapes.items()
    }
    write_lock(lock := tmp_path / "lock", {"x": {**record, "tools": tools}})
    for results in ({"read": 1}, {"day": "text"}, {"day": {"on": "x"}}, {"day": ToolResult("", structured={})}):
        with pytest.raises(MCPConfigError, match="does not fit its output schema"):
            fake(lock, results)
    with fake(lock, {"read": "text", "day": lambda a, b: {"on": datetime.date(2020, 1, 2), "n": a}}).client as client:
        assert client.call_tool("read", PAIR).structured == {"content": "text"}
        assert client.call_tool("day", PAIR).structured == {"on": "2020-01-02", "n": 25}
        with pytest.raises(MCPConfigError, match=r"\$\.n: 0.5 is not of type 'integer'"):
            client.call_tool("day", {"a": 0.5, "b": 1})


@pytest.mark.parametrize(
    "server",
    [
        {"command": "${NOT_SET}", "env": {"KEY": "${input:key}"}, "envFile": "absent", "sandbox": {"read": ["absent"]}},
        {"type": "http", "url": "${NOT_SET}", "headers": {"Key": "${NOT_SET}"}, "oauth": {"client_id": "${NOT_SET}"}},
    ],
)
def test_a_config_files_rules_apply_without_its_servers_keys(tmp_path, server):
    entry = {**server, "tailor": {"add": {"name": "plus", "pin": {"b": 7}}}, "disabledTools": ["divide"]}
    document = {"mcpServers": {"calc": {**entry, "exclude": ["subtract"]}}, "tailor": {"multiply": {"name": "times"}}}
    (file := tmp_path / "mcp.json").write_text(json.dumps(document))
    with fake(LOCK, {"plus": lambda a, b: a + b, "multiply": 6}, config_file=file).client as client:
        shown = {tool.name: list(tool.input_schema["properties"]) for tool in client.list_tools()}
        assert shown == {"plus": ["a"], "times": ["a", "b"]}
        assert (client.call_tool("plus", {"a": 1}).text, client.call_tool("times", PAIR).text) == ("8", "6")
    file.write_text(json.dumps({"other": server}))
    with pytest.raises(MCPConfigError, match="'other' is not in the lock file"):
        fake(LOCK, config_file=file)
