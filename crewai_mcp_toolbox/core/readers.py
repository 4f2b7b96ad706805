"""What a reader of a tool source overrides, to shape its calls and to follow a client."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..settings import ServerSpec
from ..transports.base import Relay
from ..values.events import Event
from ..values.results import Content, ToolResult
from .catalog import Tool
from .source import Request

if TYPE_CHECKING:
    from .call import Call


class Requester:
    """Whoever an adapter makes calls for, such as one run of an agent. An adapter overrides what it needs."""

    agent: Any = None
    task: Any = None
    page_chars: int | None = None
    """How much of a result its model can take at once. A program has no limit, and is shown no references."""

    def __init__(self) -> None:
        self.calls: set[Call] = set()  # those under way
        self._reason: str | None = None

    @property
    def relay(self) -> Relay | None:
        """What takes the server's questions about its calls, in the place of ``on_elicit``."""
        return None

    def cancel(self, reason: str = "its run was given up") -> None:
        """From any thread: end its calls and their questions, and refuse later ones."""
        self._reason = self._reason or reason
        for call in self.calls.copy():
            call.cancel(reason)

    def why_given_up(self) -> str | None:
        """Why no more is to be sent, if so. It is also asked on the worker, so it must not block."""
        return self._reason

    def offer(self, tools: Sequence[Tool]) -> None:
        """A result points the model to these unlisted tools: what a search has found, or the reader of pages."""

    def reader_name(self) -> str:
        """The name under which its model has the reader of this view's pages."""
        return "read_mcp_result"

    def defer(self, fit: Callable[[str], str]) -> bool:
        """Whether it will page the result itself with ``fit``, once its framework's hooks have seen the whole text."""
        return False

    def takes_file(self, pdf: Content) -> bool:
        """Whether its model will get this PDF itself, and so needs no text of it."""
        return False

    def around(self, request: Request, proceed: Callable[[], Awaitable[ToolResult]]) -> Awaitable[ToolResult]:
        """Runs around each call to a real tool, above all middleware. Its own time counts against no timeout."""
        return proceed()


class Subscriber:
    """Follows a client's servers and calls. It must not raise, block, or hold the client."""

    def server_event(self, spec: ServerSpec, event: Event) -> None:
        """In order, on a thread of ours. It also gets ``AttemptBegan`` and ``AttemptFailed``."""

    def server_notified(self, method: str, params: dict[str, Any]) -> None:
        """On the same thread: a server says that its prompts or resources have changed."""

    def stopped(self) -> None:
        """The servers have stopped, because the client was closed or collected, or failed to start."""

    def call_began(self, request: Request) -> None:
        """In the caller's context, above all middleware and pins, for a tool that has a server."""

    def call_ended(self, request: Request, outcome: ToolResult | BaseException) -> None: ...
