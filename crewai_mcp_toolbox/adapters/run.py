"""One run of an agent: a task from its first attempt to its last. It knows no framework.

A framework starts a task again after an LLM error or a failed guardrail, with a model that remembers nothing. The run
tells that model what was already done, and answers a repeated write from its record.
"""

import copy
import json
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ..core.readers import Requester
from ..core.source import Request
from ..exceptions import MCPConnectionError, MCPToolExecutionError
from ..helpers.text import cut
from ..schema.values import leaves
from ..values.results import ToolResult

_RECAP = (
    "This task was interrupted, and is starting again. These tool calls were already made, and their effects remain. "
    "Do not make them again:"
)
MOST_OF_A_CALL = 1000  # characters of its arguments, and of its result
_MOST_OF_A_RECAP = 16_000


@dataclass
class Exchange:
    """A call that may have run, as the model wrote it and read it."""

    tool: str
    arguments: dict[str, Any]
    text: str
    writes: bool


@dataclass(frozen=True)
class _Write:
    key: Hashable  # equal for identical calls
    server: Hashable
    is_idempotent: bool
    texts: frozenset[int]  # hashes of the texts among its arguments, such as a path
    outcome: ToolResult | MCPToolExecutionError | None  # None if no answer came


class AgentRun(Requester):
    """``parent`` is the run that delegated to this one, whose end is this one's too."""

    def __init__(self, agent: Any = None, task: Any = None, parent: "AgentRun | None" = None) -> None:
        super().__init__()
        self.agent, self.task, self.parent = agent, task, parent
        self.pause: Exception | None = None  # the framework's own, once a callback has raised it
        self.exchanges: list[Exchange] = []
        self._earlier: list[Exchange] = []
        self._writes: list[_Write] = []
        self._answers: dict[Hashable, deque[_Write]] = {}

    def why_given_up(self) -> str | None:
        if self.pause is not None:
            return "its run is waiting for a person"
        return super().why_given_up() or (self.parent.why_given_up() if self.parent else None)

    def restart(self) -> None:
        """Begin another attempt. Each write so far will answer one identical call."""
        self._earlier = self.exchanges.copy()
        self._answers = defaultdict(deque)
        built_on: dict[Hashable, set[int]] = defaultdict(set)
        for write in reversed(self._writes):
            # An idempotent write is sent again, unless that would undo a later write that will not be.
            # Writing a file anew, for one, would lose the edit that followed.
            if not write.is_idempotent or write.texts & built_on[write.server]:
                self._answers[write.key].appendleft(write)
                built_on[write.server] |= write.texts

    def recap(self) -> str:
        """What a new attempt's model is told of the earlier ones. If that is too much, it gets the latest writes."""
        lines: dict[int, str] = {}
        room = _MOST_OF_A_RECAP
        for number, call in sorted(enumerate(self._earlier), key=lambda each: (not each[1].writes, -each[0])):
            arguments = cut(json.dumps(call.arguments, ensure_ascii=False, default=str), MOST_OF_A_CALL)
            line = f"- {call.tool} {arguments}\n  Result: {call.text}"
            if (room := room - len(line)) < 0:
                break
            lines[number] = line
        more = [f"- ({count} other calls are not shown.)"] if (count := len(self._earlier) - len(lines)) else []
        return "\n".join([_RECAP, *more, *map(lines.__getitem__, sorted(lines))]) if lines else ""

    async def send_once(
        self, view: Hashable, request: Request, send: Callable[[], Awaitable[ToolResult]]
    ) -> ToolResult:
        """Send the call, unless an earlier attempt's identical one can answer it. Views differ in what they pin."""
        tool = request.tool
        if tool.is_read_only:
            return await send()
        key = (view, tool.spec.name, _canonical(request.arguments))
        if answers := self._answers.get(key):
            return _replayed(answers.popleft(), tool.spec.server)
        texts = frozenset(hash(leaf) for leaf in leaves(request.arguments) if isinstance(leaf, str))
        outcome: ToolResult | MCPToolExecutionError | None = None
        try:
            return (outcome := await send())
        except MCPToolExecutionError as error:
            outcome = copy.copy(error)  # without its traceback
            raise
        finally:
            if request.call.sent:
                is_idempotent = tool.spec.annotations.get("idempotentHint") is True
                self._writes.append(_Write(key, tool.server, is_idempotent, texts, outcome))


def _replayed(write: _Write, server: str) -> ToolResult:
    if isinstance(write.outcome, ToolResult):
        return write.outcome
    raise copy.copy(write.outcome) or MCPConnectionError(
        "This call was sent before the task started again, and may have run, though no answer came. It was not sent "
        "again now. Check whether it took effect; if it did not, repeat the call to send it.",
        server=server,
        sent=True,
    )


def _canonical(value: Any) -> Hashable:
    """Equal for arguments that mean the same, whatever the order of their keys and the nulls that a model adds."""
    if isinstance(value, dict):
        return frozenset((key, _canonical(item)) for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return tuple(map(_canonical, value))
    return isinstance(value, bool), value
