"""Ranking, and the two tools that stand in for a catalog."""

import asyncio
import json

import pytest

from crewai_mcp_toolbox import CallFinished, MCPConfigError, ToolSpec
from crewai_mcp_toolbox.layers.ranking import Index

DESCRIPTIONS = {
    "createIssue": "Open a new ticket in a GitHub repository.",
    "list_issues": "The tickets of a repository.",
    "add_comment": "Comment on an issue.",
    "scroll_up": "Move the page.",
    "scroll_down": "Move the page.",
    "tianqi": "查询城市的天气预报",
}
WEATHER = {
    "name": "forecast",
    "description": "The weather.",
    "inputSchema": {"properties": {"days": {"type": "integer"}}},
}


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("creating issues", "createIssue"),
        ("github", "createIssue"),
        ("list the issue", "list_issues"),
        ("scroll down", "scroll_down"),
        ("明天的天气", "tianqi"),
        ("ADD_COMMENT", "add_comment"),
        ("the of", None),
        ("", None),
        ("zebra", None),
    ],
)
def test_ranking(query, best):
    found = Index([ToolSpec(name, "s", words) for name, words in DESCRIPTIONS.items()]).search(query, 1)
    assert [spec.name for spec in found] == ([best] if best else [])


def test_an_empty_catalog_finds_nothing():
    assert Index([]).search("x", 5) == Index([ToolSpec("_", "")]).search("x", 5) == []


def test_a_crew_searches_then_calls_and_the_checks_see_the_real_tool(faulty, llm):
    seen, events = [], []
    options = {
        "approve": lambda call: not seen.append(("approve", call.tool.name, call.arguments)),
        "middleware": [lambda call, proceed: seen.append(("middleware", call.tool.name)) or proceed(call)],
        "on_event": events.append,
    }
    server = faulty({"tools": [WEATHER, "echo", "relist"]})
    llm.steps = [
        [("search_mcp_tools", {"query": "weather"})],
        [("call_mcp_tool", {"name": "forecast", "arguments": '{"days": "2"}'})],
        [("call_mcp_tool", {"name": "forecast", "arguments": {"days": "many"}})],
    ]
    with server.toolset(**options) as tools:
        few = tools.searchable(always=["echo"])
        assert [tool.name for tool in few] == ["echo", "search_mcp_tools", "call_mcp_tool"]
        llm.crew(few).kickoff()
        tools.client.call_tool("relist", {"tools": ["translate"]})
        assert [spec.name for spec in tools.client.search_tools("translating")] == ["translate"]
        assert "translate" in few["search_mcp_tools"].run(query="translating")
    found, answer, refusal = llm.results()
    assert [(each["name"], each["input_schema"]["properties"]) for each in json.loads(found)] == [
        ("forecast", {"days": {"type": "integer"}})
    ]
    assert answer == '{"days": 2}' and "days: expected integer" in refusal
    assert seen[:2] == [("middleware", "forecast"), ("approve", "forecast", {"days": 2})]
    assert [e.tool for e in events if isinstance(e, CallFinished) and e.sent] == ["forecast", "relist"]


def test_embed_adds_meaning_and_is_asked_only_for_what_is_new(faulty):
    asked = []

    async def embed(texts):
        asked.append(texts)
        return [[1.0, 0.0] if "weather" in text or "rain" in text else [0.0, 1.0] for text in texts]

    with faulty({"tools": ["echo", WEATHER, "relist"]}).client() as client:
        view = client.searchable(embed=embed, limit=1)
        assert client.search_tools("rain") == []
        assert json.loads(view.call_tool("search_mcp_tools", {"query": "rain"}).text)[0]["name"] == "forecast"
        client.call_tool("relist", {"tools": [WEATHER, "fresh"]})
        assert asyncio.run(view.asearch_tools("rain", 1))[0].name == "forecast"
        assert [len(texts) for texts in asked] == [3, 1, 1, 1]
        with pytest.raises(MCPConfigError, match="one vector"):
            client.searchable(embed=lambda texts: [[1.0]]).search_tools("rain")


def test_a_request_stays_small_whatever_the_catalog(faulty, llm):
    with faulty({"tools": [f"tool_{n}" for n in range(1000)]}).toolset() as tools:
        llm.crew(tools.searchable()).kickoff()
    assert len(json.dumps(llm.requests[0]["tools"])) < 1500  # 500 tokens, at three characters each
