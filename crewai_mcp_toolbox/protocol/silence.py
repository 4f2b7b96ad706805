"""Whether a call explains why a server says nothing."""

from collections.abc import Callable, Iterable

from ..runtime.deadline import Deadline


class Silence:
    """Tells the health check whether a silent server may simply be busy with a call.

    A server that runs a blocking tool answers nothing, not even a probe. So its silence is excused until the deadline
    of each call that was sent to it, even of a call that its caller has cancelled, since the tool may still be running.

    With that rule alone, steady traffic would excuse a frozen server for ever, because each new call brings a new
    deadline. So when the first call times out or is cancelled, the server is probed at once. If it does not answer,
    only the calls that were sent by then count. Later calls are queued behind the probe, so the server cannot be busy
    with them. Any message from the server starts all of this afresh.
    """

    def __init__(self, sent_calls: Callable[[], Iterable[Deadline]]) -> None:
        self.messages = 0
        self.on_first_give_up: Callable[[], object] | None = None
        self.on_speaks_again: Callable[[], object] | None = None
        self._sent_calls = sent_calls
        self._latest: Deadline | None = None  # the last deadline to pass among the calls that ended and still count
        self._closed = False

    @property
    def follows_give_up(self) -> bool:
        """Whether the server has said nothing since a call was given up, so that it may be frozen."""
        return self._latest is not None

    def end(self) -> None:
        """The server has spoken."""
        self.messages += 1
        if self._latest is not None:
            self._latest, self._closed = None, False
            if self.on_speaks_again is not None:
                self.on_speaks_again()

    def call_given_up(self, deadline: Deadline) -> None:
        if self._latest is None:
            self._latest = deadline
            if self.on_first_give_up is not None:
                self.on_first_give_up()
        elif not self._closed:
            self._latest = max(self._latest, deadline, key=Deadline.remaining)

    def close_list(self) -> None:
        """Count no further calls, because the probe went unanswered."""
        self._latest, self._closed = max(self._deadlines(), key=Deadline.remaining, default=None), True

    def is_explained(self) -> bool:
        return any(deadline.remaining() > 0 for deadline in self._deadlines())

    def _deadlines(self) -> list[Deadline]:
        return [*filter(None, [self._latest]), *(() if self._closed else self._sent_calls())]
