"""Deadlines and the rules of a silence, on a clock of our own."""

import pytest

from crewai_mcp_toolbox import MCPConfig
from crewai_mcp_toolbox.protocol.connection import Silence
from crewai_mcp_toolbox.runtime import deadline as module
from crewai_mcp_toolbox.runtime.deadline import Deadline


@pytest.fixture
def wait(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(module, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_progress_renews_the_servers_share_and_not_the_whole(wait):
    config = MCPConfig(per_call_timeout=10, tool_execution_timeout=25)
    share = Deadline.of_call(config, None).for_request(config)
    wait(9)
    share.renew()
    assert share.remaining() == 10 and "per_call_timeout" in str(share.error("s", "x", ""))
    wait(9)
    share.renew()
    assert share.remaining() == 7 and "tool_execution_timeout" in str(share.error("s", "x", ""))
    own = Deadline.of_call(config, 30).for_request(config)
    wait(9)
    own.renew()
    assert own.remaining() == 21


def test_pauses_nest_and_stop_the_whole_calls_clock_too(wait):
    whole = Deadline.of_call(MCPConfig(), None)
    share = whole.for_request(MCPConfig())
    with share.paused():
        with share.paused():
            wait(100)
        wait(100)
    wait(1)
    assert (share.remaining(), whole.remaining()) == (59, 89)


def test_a_long_call_explains_a_silence_beside_a_short_one(wait):
    short, long = Deadline(1, ""), Deadline(60, "")
    silence = Silence(lambda: [long])
    wait(1)
    silence.call_given_up(short)
    silence.close_list()
    wait(58)
    assert silence.is_explained()
    wait(2)
    assert not silence.is_explained()


def test_calls_behind_an_unanswered_probe_explain_nothing_until_the_server_speaks(wait):
    calls, probes = [], []
    silence = Silence(lambda: calls)
    silence.on_first_give_up = lambda: probes.append(1)
    silence.call_given_up(Deadline(0, ""))
    silence.close_list()
    calls.append(Deadline(60, ""))
    silence.call_given_up(Deadline(60, ""))
    assert not silence.is_explained() and probes == [1]
    silence.end()
    assert silence.is_explained()
