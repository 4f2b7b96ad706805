"""Every place that takes a tool's name takes the server's spelling and the framework's."""

import random

import pytest

from crewai_mcp_toolbox import MCPToolNotFoundError
from crewai_mcp_toolbox.helpers.names import safe_names, snake_case


@pytest.fixture
def server(memory):
    server = memory(default_tools=False)
    for name in ("deleteFile", "read-file"):
        server.tool(lambda call: repr(call.arguments), name=name, schema={"type": "object", "properties": {"a": {}}})
    return server


def names(view):
    return [tool.name for tool in view.list_tools()]


@pytest.mark.parametrize("pattern", ["deleteFile", "delete_file", "delete_*", "*File"])
def test_filters_and_rules_take_either_spelling(server, pattern):
    with server.client(exclude=[pattern]) as client:
        assert names(client) == ["read-file"]
        with pytest.raises(MCPToolNotFoundError):
            client.call_tool("delete_file")
    with server.client(include=[pattern], tailor={pattern: {"pin": {"a": 1}}}) as client:
        assert names(client) == ["deleteFile"] and client.call_tool("delete_file").text == "{'a': 1}"
    with server.client() as client:
        assert names(client.select(pattern)) == ["deleteFile"] and names(client.select(exclude=pattern)) == [
            "read-file"
        ]
        assert names(client.searchable(always=pattern))[0] == "deleteFile"


def test_a_tool_that_is_really_called_so_is_the_one_meant(server):
    server.tool(lambda call: "exact", name="delete_file")
    with server.client() as client:
        assert client.call_tool("delete_file").text == "exact" and names(client.select("delete_file")) == [
            "delete_file"
        ]


def test_a_restriction_that_matches_nothing_is_visible_without_logging(server, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])
    with pytest.warns(UserWarning, match="matches no tool") as said, server.client(exclude=["delete_files"]) as client:
        client.select(exclude="raed_file")
    assert "Did you mean 'deleteFile'" in str(said[0].message) and "'read-file'" in str(said[1].message)


def test_crewai_leaves_our_spelling_of_any_name_as_it_is():
    from crewai.utilities.string_utils import sanitize_tool_name

    chance = random.Random(0)
    raw = {"".join(chance.choices("aB1_-. é'/HT", k=chance.choice([1, 4, 12, 90]))) for _ in range(500)}
    given = safe_names(raw, snake_case)
    assert len(set(given.values())) == len(raw)
    assert [name for name in given.values() if sanitize_tool_name(name) != name] == []
