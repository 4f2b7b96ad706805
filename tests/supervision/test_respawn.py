"""The budget, the respawn and the table of states, with no process."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest

from crewai_mcp_toolbox import MCPConnectionError, OAuth, ServerState
from crewai_mcp_toolbox.settings import read_options
from crewai_mcp_toolbox.supervision import respawn
from crewai_mcp_toolbox.supervision.respawn import Budget
from crewai_mcp_toolbox.supervision.states import TRANSITIONS, Trigger


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(respawn, "monotonic", lambda: clock.now)
    return clock


def policy(target="server", **options):
    return respawn.policy_for(read_options(target, None, options).servers[0])


def retries(policy, clock, *, until, has_tools=True):
    """When a server that stays down is retried in the background."""
    times = []
    while True:
        clock.now += policy.pause(SimpleNamespace(attempt_number=len(times) + 1), has_tools=has_tools)
        if clock.now > until:
            return times
        assert policy.may_retry(None, has_tools=has_tools) and policy.take_attempt(None)
        times.append(clock.now)


def test_a_budget_frees_each_respawn_a_window_after_it():
    budget = Budget(2, 10)
    budget.spend(0), budget.spend(4)
    assert (budget.has_room(5), budget.seconds_until_room(5), budget.seconds_until_room(5, reserve=1)) == (False, 5, 9)
    assert (budget.has_room(10), budget.used(10), budget.used(14)) == (True, 1, 0)


def test_a_budget_with_no_window_is_only_renewed():
    budget = Budget(1, None)
    budget.spend(0)
    assert budget.seconds_until_room(1e9) == Budget(0, 10).seconds_until_room(0) == math.inf
    budget.renew()
    assert budget.has_room(0)


def test_by_default_a_short_outage_is_outlasted_and_a_respawn_is_left_for_a_call(clock):
    respawn = policy()
    assert respawn.take_attempt("lost")
    (retry,) = retries(respawn, clock, until=599)
    assert 2 < retry < 9
    clock.now = 599
    assert not respawn.may_retry(None, has_tools=True)
    assert respawn.take_attempt(None) and not respawn.take_attempt(None)


def test_steady_calls_do_not_spend_the_budget_within_a_short_outage(clock):
    respawn, attempts = policy(), []
    while respawn.take_attempt(None):
        clock.now = max(clock.now, respawn.not_before)
        attempts.append(clock.now)
        respawn.failed()
    assert len(attempts) == 3 and attempts[1] < 0.2 and 2 < attempts[2] < 9


@pytest.mark.parametrize("most", [1, 2, 3, 10])
@pytest.mark.parametrize("has_tools", [True, False])
def test_retries_stay_within_the_budget_and_resume_in_each_window(clock, most, has_tools):
    times = retries(policy(config={"max_respawns": most}), clock, until=6000, has_tools=has_tools)
    in_a_window = max(sum(start <= time < start + 600 for time in times) for start in times)
    assert in_a_window == (most - 1 if has_tools and most > 1 else most)
    assert times[-1] >= 5400


def test_no_budget_means_no_retry(clock):
    assert retries(policy(config={"max_respawns": 0}), clock, until=1e9) == []


def test_a_url_is_retried_for_ever_with_a_capped_pause(clock):
    times = retries(policy("http://127.0.0.1:1/mcp", config={"max_respawns": 0}), clock, until=20_000)
    assert times[0] < 1 and max(b - a for a, b in pairwise(times)) < 6


def test_a_failed_sign_in_does_not_open_the_browser_again_and_again():
    reconnect = policy("http://127.0.0.1:1/mcp", auth=OAuth())
    assert not reconnect.may_retry(MCPConnectionError("", status_code=401), has_tools=True)
    assert reconnect.may_retry(MCPConnectionError("", status_code=503), has_tools=True)


def test_every_state_is_reached_and_can_be_stopped():
    assert {state for state, _ in TRANSITIONS.values()} == set(ServerState)
    assert {state for state, trigger in TRANSITIONS if trigger is Trigger.STOP} == {*ServerState} - {"STOPPED"}
