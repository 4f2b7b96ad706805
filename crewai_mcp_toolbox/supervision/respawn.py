"""Whether, and how soon, each kind of target is started again.

A loss brings one attempt at once, and so does a call that finds the server down. Besides those, a server is retried
in the background, so that it heals with no call.
"""

import asyncio
import contextvars
import math
import random
from abc import ABC, abstractmethod
from collections import deque
from time import monotonic
from typing import Any, Protocol

from tenacity import AsyncRetrying, RetryCallState, retry_if_result, wait_exponential, wait_random

from ..exceptions import MCPToolError
from ..helpers.log import log
from ..runtime.tasks import Tasks
from ..settings import Program, Remote, ServerSpec
from ..settings.auth import OAuth

_RECONNECT = wait_exponential(multiplier=0.25, max=5) + wait_random(0, 0.25)
_RESPAWN = wait_exponential(multiplier=2, max=60)
_LAST_TRY = 4.0  # seconds at least before the last try that the budget allows, so that it outlasts a short outage


class Budget:
    """How many respawns a window of time allows."""

    def __init__(self, most: int, window: float | None) -> None:
        self.most = most
        self._window = math.inf if window is None else window
        self._spent: deque[float] = deque()

    def used(self, now: float) -> int:
        while self._spent and now - self._spent[0] >= self._window:
            self._spent.popleft()
        return len(self._spent)

    def has_room(self, now: float) -> bool:
        return self.used(now) < self.most

    def seconds_until_room(self, now: float, *, reserve: int = 0) -> float:
        """The time until more than ``reserve`` respawns are free. It may be infinite."""
        excess = self.used(now) - (self.most - reserve)
        if excess < 0:
            return 0.0
        return self._spent[excess] + self._window - now if excess < len(self._spent) else math.inf

    def spend(self, now: float) -> None:
        self._spent.append(now)

    def renew(self) -> None:
        self._spent.clear()


class Policy(ABC):
    is_spent = False

    def __init__(self, spec: ServerSpec) -> None:
        self.not_before = 0.0  # for the next attempt, whoever asks for it
        self._log = log.bind(server=spec.name)
        self._failures, self._first_failure = 0, 0.0  # of this outage

    def failed(self) -> None:
        """Note a failed attempt. The pause before the next is brief, since a call may be waiting for it."""
        if not self._failures:
            self._first_failure = monotonic()
        self.not_before = monotonic() + min(0.5, 0.05 * 2 ** min(self._failures, 4)) + random.uniform(0, 0.05)
        self._failures += 1

    def recovered(self) -> None:
        self._failures, self.not_before = 0, 0.0

    @abstractmethod
    def take_attempt(self, reason: str | None) -> bool:
        """Whether one more attempt may be made now. It is counted and logged."""

    @abstractmethod
    def pause(self, retry: RetryCallState, *, has_tools: bool) -> float:
        """Seconds before the next retry in the background."""

    @abstractmethod
    def may_retry(self, error: MCPToolError | None, *, has_tools: bool) -> bool:
        """Whether a retry in the background is in order now."""

    def renew(self) -> None:
        self.recovered()


class _Respawn(Policy):
    """A process is retried within its budget. The last respawn of a window is left for a call."""

    def __init__(self, spec: ServerSpec) -> None:
        super().__init__(spec)
        self._budget = Budget(spec.config.max_respawns, spec.config.respawn_window)
        self._longest = (spec.config.respawn_window or math.inf) / 2

    @property
    def is_spent(self) -> bool:  # type: ignore[override]
        return not self._budget.has_room(monotonic())

    def failed(self) -> None:
        super().failed()
        # Steady calls would otherwise spend the whole budget in the first moment of an outage.
        if self._failures > 1 and self._budget.most - self._budget.used(monotonic()) == 1:
            self.not_before = max(self.not_before, self._first_failure + min(_LAST_TRY, self._longest))

    def take_attempt(self, reason: str | None) -> bool:
        if self.is_spent:
            return False
        self._budget.spend(now := monotonic())
        self._log.warning(
            "MCP stdio server lost ({reason}); restarting ({respawn}/{max_respawns})",
            reason=reason or "still down",
            respawn=self._budget.used(now),
            max_respawns=self._budget.most,
        )
        return True

    def pause(self, retry: RetryCallState, *, has_tools: bool) -> float:
        now, reserve, seconds = monotonic(), self._reserve(has_tools), _RESPAWN(retry)
        if self._budget.most - reserve - self._budget.used(now) == 1:
            seconds = max(seconds, _LAST_TRY)
        return max(min(seconds, self._longest), self._budget.seconds_until_room(now, reserve=reserve))

    def may_retry(self, error: MCPToolError | None, *, has_tools: bool) -> bool:
        return self._budget.seconds_until_room(monotonic(), reserve=self._reserve(has_tools)) == 0

    def renew(self) -> None:
        super().renew()
        self._budget.renew()

    def _reserve(self, has_tools: bool) -> int:
        return int(has_tools and self._budget.most > 1)  # with no tools listed, no call can come


class _Reconnect(Policy):
    """A URL is retried for as long as it takes."""

    def __init__(self, spec: ServerSpec, remote: Remote) -> None:
        super().__init__(spec)
        self._needs_person = isinstance(remote.auth, OAuth) and remote.auth.grant == "authorization_code"

    def take_attempt(self, reason: str | None) -> bool:
        if reason:
            self._log.warning("MCP remote server lost ({reason}); reconnecting", reason=reason)
        return True

    def pause(self, retry: RetryCallState, *, has_tools: bool) -> float:
        return _RECONNECT(retry)

    def may_retry(self, error: MCPToolError | None, *, has_tools: bool) -> bool:
        # Each retry after a failed sign-in would open the browser again.
        return not (self._needs_person and getattr(error, "status_code", None) in (401, 403))


def policy_for(spec: ServerSpec) -> Policy:
    return _Respawn(spec) if isinstance(spec.target, Program) else _Reconnect(spec, spec.target)


class Healed(Protocol):
    attempt: asyncio.Task[Any] | None
    error: MCPToolError | None

    @property
    def is_down(self) -> bool: ...
    @property
    def has_tools(self) -> bool: ...
    def revive(self) -> None: ...


class Healing:
    """Brings a server back with no call, for as long as it is down and its policy allows."""

    def __init__(self, server: Healed, policy: Policy, opener: contextvars.Context) -> None:
        self._server, self._policy = server, policy
        self._tasks = Tasks(opener)

    def begin(self) -> None:
        """Start over from the shortest pause."""
        retrying = AsyncRetrying(
            retry=retry_if_result(bool),
            wait=lambda retry: self._policy.pause(retry, has_tools=self._server.has_tools),
            sleep=self._sleep_then_retry,
        )
        self.cancel()
        self._tasks.start(retrying(self._is_still_down))

    def cancel(self) -> None:
        self._tasks.cancel()

    async def _is_still_down(self) -> bool:
        while self._server.attempt is not None:
            await asyncio.wait([self._server.attempt])
        return self._server.is_down

    async def _sleep_then_retry(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        server = self._server
        if server.is_down and self._policy.may_retry(server.error, has_tools=server.has_tools):
            server.revive()
