"""Whatever stands in an argument or in a config file works, or is refused with our own error."""

import contextlib
import copy
import sys
import threading
from dataclasses import fields
from pathlib import Path

import pytest
from test_hosts import HOSTS, SAMPLES

from crewai_mcp_toolbox import MCPClient, MCPConfig, MCPConfigError, MCPPool, OAuth
from crewai_mcp_toolbox.serving import asgi_app
from crewai_mcp_toolbox.settings import config_file, read_options
from crewai_mcp_toolbox.settings.documents import parse_document
from crewai_mcp_toolbox.settings.options import KEYS

IN_FILES = [None, True, -1, 10**400, "", "\0", [], [7], [[]], {}, {"cls": {}}]
IN_CODE = [*IN_FILES, float("nan"), b"x", {7: 7}, {"x"}, object(), print, Path(), -(10**5000), [10**5000]]


@pytest.mark.parametrize("target", [{"command": "run"}, {"url": "http://127.0.0.1"}, {}], ids=str)
def test_any_value_of_any_argument(target):
    for odd in IN_CODE:
        changes = [{key: odd} for key in (*KEYS, "restrictions", "tool_filter")]
        changes += [{"config": {field.name: odd}} for field in fields(MCPConfig)]
        for change in changes:
            for options in ({**target, **change}, {"servers": {"a": {**target, **change}}}):
                with contextlib.suppress(MCPConfigError):
                    assert read_options(None, None, options).servers
        for field in fields(OAuth):
            with contextlib.suppress(MCPConfigError):
                OAuth(**{field.name: odd})
        with pytest.raises(MCPConfigError):
            MCPClient.from_file(odd)


@pytest.mark.parametrize("odd", [-1, -(10**5000), [10**5000], object()], ids=["small", "huge", "list", "object"])
def test_a_wrong_value_beyond_the_constructor(memory, odd):
    client = memory().client()
    for attempt in (
        lambda: client.searchable(limit=odd),
        lambda: MCPPool(print, max_size=odd),
        lambda: asgi_app(client, token="t0ken", hosts=odd),
        lambda: asgi_app(client, token="t0ken", drain=odd),
    ):
        with pytest.raises(MCPConfigError):
            attempt()


def places(value):
    """Each object or list within the value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("sample", HOSTS)
@pytest.mark.slow
def test_any_value_anywhere_in_a_file(sample, monkeypatch, tmp_path):
    document = parse_document((SAMPLES / sample).read_text("utf-8"), Path(sample))
    monkeypatch.setenv("NOTES_TOKEN", "t0ken")
    monkeypatch.setattr(config_file, "parse_document", lambda *_: document)
    monkeypatch.setattr(config_file, "read_text", str)
    for holder, key in list(places(document)):
        right = holder[key]
        for odd in IN_FILES:
            holder[key] = copy.deepcopy(odd)
            with contextlib.suppress(MCPConfigError):
                assert config_file.read_file(tmp_path / HOSTS[sample][0], {}, {"token": "t0ken"}).servers
        holder[key] = right


@pytest.mark.parametrize("seconds", [sys.maxsize, 10**400, 1e308], ids=["maxsize", "whole", "float"])
def test_a_huge_number_of_seconds_means_for_ever(memory, seconds):
    config = {
        field.name: seconds for field in fields(MCPConfig) if field.name.endswith(("timeout", "interval", "window"))
    }
    assert 86400 < MCPConfig(**config).shutdown_timeout < threading.TIMEOUT_MAX
    with memory().client(config=config, tailor={"echo": {"timeout": seconds}}) as client:
        assert client.call_tool("echo", {"a": 1}).text
