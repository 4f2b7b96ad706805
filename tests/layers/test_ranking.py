"""The ranking of tools for a task's text, which names values."""

import pytest

from crewai_mcp_toolbox import ToolSpec
from crewai_mcp_toolbox.layers import ranking
from crewai_mcp_toolbox.layers.ranking import Index

DESCRIPTIONS = {
    "fetch": "Fetch a URL.",
    "read_file": "Read the file at a path.",
    "read_pdf": "Read the PDF file at a path.",
    "list_directory": "List what is at a path.",
    "get_issue": "Get an issue by its key, with all its fields, links and dates.",
    "get_issue_history": "Get an issue's history.",
    "send_message": "Send a message to an email address.",
    "delete_weather_news": "Delete the weather news.",
    "get_weather_news": "Get the weather news.",
    "list_weather_news": "List the weather news.",
}


@pytest.mark.parametrize(
    ("task", "best"),
    [
        ("Fetch https://weather.example/news", "fetch"),
        ("Read /srv/weather/news.txt.", "read_file"),
        ("Read weather-news.pdf", "read_pdf"),
        ("List C:\\weather\\news", "list_directory"),
        ("Show NEWS-12.", "get_issue"),
        ("Send 'delete the weather news' to weather@news.example", "send_message"),
        ("Remove the weather news", "delete_weather_news"),
        ("Let's see what's in the weather news, and delete it", "delete_weather_news"),
        ('"list weather"', "list_weather_news"),
    ],
)
def test_a_value_counts_by_its_kind_more_than_by_its_words(task, best):
    index = Index([ToolSpec(name, "s", words) for name, words in DESCRIPTIONS.items()])
    assert index.search(task, 1)[0].name == best


def test_searchable_views_of_the_same_tools_share_one_index(memory, monkeypatch):
    built, server = [], memory()
    monkeypatch.setattr(ranking, "Index", lambda specs: built.append(len(specs)) or Index(specs))
    with server.client() as client:
        for limit in (1, 2):
            assert client.searchable(limit=limit).search_tools("echo")[0].name == "echo"
        server.remove_tool("echo")
        client.list_tools(refresh=True)
        assert client.searchable().search_tools("echo") == []
    assert built == [3, 2]
