"""A time limit that knows the name of its setting, and can be paused."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic

from ..exceptions import MCPTimeoutError
from ..settings.config import MCPConfig

_SAME_MOMENT = 0.001  # seconds


class Deadline:
    """``limit`` is a wider deadline that this one cannot outlast, such as its batch's."""

    __slots__ = ("_lock", "_paused_at", "_pauses", "began", "limit", "seconds", "setting")

    def __init__(self, seconds: float, setting: str, limit: "Deadline | None" = None) -> None:
        self.seconds, self.setting, self.limit = seconds, setting, limit
        self.began = monotonic()  # moved on by each pause
        self._lock = threading.Lock()
        self._pauses = 0
        self._paused_at: float | None = None

    @classmethod
    def of_call(cls, config: MCPConfig, timeout: float | None, limit: "Deadline | None" = None) -> "Deadline":
        deadline = cls(0, "", limit)
        deadline.allow(config, timeout)
        return deadline

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    def allow(self, config: MCPConfig, timeout: float | None) -> None:
        """Set the time for the whole call. What it has used so far still counts."""
        if timeout is None:
            self.seconds, self.setting = config.tool_execution_timeout, "tool_execution_timeout"
        else:
            self.seconds, self.setting = timeout, "timeout"

    def for_request(self, config: MCPConfig) -> "Deadline":
        """The server's share of a call's time. A caller's own timeout replaces both settings."""
        if self.setting == "timeout" or config.per_call_timeout >= self.remaining():
            return self
        return Deadline(config.per_call_timeout, "per_call_timeout", self)

    def renew(self) -> None:
        """The server has reported progress. Its share of the time begins again, but never the whole call's."""
        if self.setting == "per_call_timeout" and self.limit is not None:
            self.began = self._paused_at or monotonic()

    def remaining(self) -> float:
        own = self.seconds - ((self._paused_at or monotonic()) - self.began)
        return own if self.limit is None else min(own, self.limit.remaining())

    def narrowed(self, seconds: float, setting: str) -> "Deadline":
        """This deadline or one ``seconds`` from now, whichever comes first."""
        return Deadline(seconds, setting) if seconds < self.remaining() else self

    def pause(self) -> None:
        """Stop this clock until ``resume``. Its limit runs on."""
        with self._lock:
            self._pauses += 1
            if self._pauses == 1:
                self._paused_at = monotonic()

    def resume(self) -> None:
        with self._lock:
            self._pauses -= 1
            if self._pauses == 0 and self._paused_at is not None:
                self.began += monotonic() - self._paused_at
                self._paused_at = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop this clock and its limits, while a person is asked or a server first starts."""
        self.pause()
        try:
            with nullcontext() if self.limit is None else self.limit.paused():
                yield
        finally:
            self.resume()

    def error(self, server: str, what: str, outcome: str) -> MCPTimeoutError:
        """It names the setting that ran out first."""
        if self.limit is not None and self.limit.remaining() <= self.remaining() + _SAME_MOMENT:
            return self.limit.error(server, what, outcome)
        return MCPTimeoutError(
            f"Timed out: server {server!r} {what} within {self.setting} ({self.seconds:g} s). {outcome} "
            f"Raise {self.setting} if it needs longer.",
            server=server,
        )
