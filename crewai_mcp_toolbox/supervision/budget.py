"""Whether, and how soon, a server may be started again. No I/O."""

from collections import deque

from tenacity import RetryCallState, Retrying, wait_exponential, wait_random

_BACKOFF = wait_exponential(multiplier=0.05, max=0.5) + wait_random(0, 0.05)


class Budget:
    def __init__(self, most: int, window: float | None) -> None:
        self._most = most
        self._window = window
        self._spent: deque[float] = deque()

    def used(self, now: float) -> int:
        while self._spent and self._window is not None and now - self._spent[0] >= self._window:
            self._spent.popleft()
        return len(self._spent)

    def has_room(self, now: float) -> bool:
        return self.used(now) < self._most

    def spend(self, now: float) -> None:
        self._spent.append(now)

    def renew(self) -> None:
        self._spent.clear()


def backoff(failures: int) -> float:
    """Seconds to leave after that many failed starts in a row. Short, since a call is waiting."""
    state = RetryCallState(Retrying(), None, (), {})
    state.attempt_number = failures
    return _BACKOFF(state)
