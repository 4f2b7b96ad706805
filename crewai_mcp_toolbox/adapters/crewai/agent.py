"""``MCPAgent``: CrewAI's ``mcps=``, served by supervised servers."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from crewai import Agent, Task
from crewai.tools import BaseTool
from pydantic import ConfigDict, Field, PrivateAttr, ValidationInfo, field_validator
from typing_extensions import Self

from ...exceptions import MCPConfigError
from ...helpers.text import encodable
from ..patch import Patch
from . import events
from .entries import Entry, Reference, entry_of, is_reference, stored_form
from .factory import named_apart
from .private import AgentWithInstructions
from .tool import MCPTool

_PLACEHOLDER = re.compile(r"\{(input|tools|tool_names|role|goal|backstory)\}")  # CrewAI fills these in a prompt


class MCPAgent(AgentWithInstructions):
    """An ``Agent`` whose ``mcps`` are supervised servers, which last from call to call and from kickoff to kickoff.

    They start on first use, are shared by copies and by agents with equal entries, and stop some time after the last
    of those is gone.

    Args:
        mcps: CrewAI's own objects and dicts, commands, URLs, paths of config files, toolsets, clients and views.
            A single word names a server of CrewAI's hosted catalog, and is left to CrewAI.

    Raises:
        pydantic.ValidationError: An entry is malformed.
        MCPProcessError, MCPConnectionError: From a kickoff, if a required server does not start.
    """

    model_config = ConfigDict(hide_input_in_errors=True)  # an entry may hold a secret

    mcps: list[Any] | None = Field(default=None, description="The MCP servers whose tools this agent has.")
    _mcp_tools: list[BaseTool] = PrivateAttr(default_factory=list)
    _instructions: str = PrivateAttr(default="")

    @field_validator("mcps")
    @classmethod
    def validate_mcps(cls, mcps: list[Any] | None, info: ValidationInfo) -> list[Any] | None:  # type: ignore[override]
        """Check each entry now, and start none."""
        stored = []
        for position, given in enumerate(mcps or ()):
            try:
                stored.append(stored_form(given, (info.data.get("role"), position)))
            except MCPConfigError as error:
                raise MCPConfigError(f"mcps[{position}]: {error}", server=error.server) from None
            if isinstance(stored[-1], Reference):
                _RESTORED_AGENTS.hold_while_alive(stored[-1])
        return stored if mcps else mcps

    def get_mcp_tools(self, mcps: list[Any]) -> list[BaseTool]:
        """The current tools of these entries. First use starts their servers, and raises if one does not start."""
        self.tools = self._own_tools()
        entries = [entry_of(stored) for stored in mcps]
        hosted = [stored for stored, entry in zip(mcps, entries, strict=True) if entry is None]
        theirs = super().get_mcp_tools(hosted) if hosted else []
        ours, self._instructions = _tools_of(self, filter(None, entries), [*self.tools, *theirs])
        self._mcp_tools = [*ours, *theirs]
        return list(self._mcp_tools)

    def create_agent_executor(self, tools: list[BaseTool] | None = None, task: Task | None = None) -> None:
        """As an ``Agent``'s. A delegated task, for which no crew gathers the servers' tools, gets them too."""
        if task is not None and self.mcps and not any(map(self._is_from_mcps, tools or ())):
            tools = [*(self._own_tools() if tools is None else tools), *self.get_mcp_tools(self.mcps)]
        super().create_agent_executor(tools, task)
        if task is None and self.mcps and getattr(self.crew, "planning", False):
            served = self.get_mcp_tools(self.mcps)  # the crew's planner comes next, and looks only at ``tools``
            self.tools = [*self._own_tools(), *served]

    def copy(self) -> Self:  # type: ignore[override]
        """A copy with the same servers. CrewAI's own has none."""
        copied = super().copy()
        copied.tools, copied.mcps = self._own_tools(), self.mcps and list(self.mcps)
        return copied

    def _more_backstory(self) -> str:
        return self._instructions if self.mcps else ""

    def _own_tools(self) -> list[BaseTool]:
        """``kickoff`` adds the servers' tools to ``tools`` each time."""
        return [tool for tool in self.tools or () if not self._is_from_mcps(tool)]

    def _is_from_mcps(self, tool: BaseTool) -> bool:
        return any(tool is each for each in self._mcp_tools)


def _tools_of(agent: Agent, given: Iterable[Entry], others: Sequence[BaseTool]) -> tuple[list[BaseTool], str]:
    """The entries' tools, named apart from the ``others``, and their servers' instructions."""
    entries = list(given)
    with ExitStack() as opening:
        starts = []
        for entry in entries:  # all boot at once
            opening.enter_context(events.announce(entry.view).opening())
            gateway = entry.view.__gateway__()
            starts.append(gateway.detach(gateway.settled_catalog))
        for start in starts:
            start.result()
    tools: dict[tuple[object, str], MCPTool] = {}  # two entries may give the same tool
    notes = []
    for entry in entries:
        offered = entry.tools(agent)
        tools.update({(entry.view.__gateway__(), tool.mcp_name): tool for tool in offered})
        if offered:
            notes += [f"The MCP server {name} says: {text}" for name, text in entry.view.instructions().items()]
    instructions = _PLACEHOLDER.sub(r"{ \1 }", encodable("\n\n".join(dict.fromkeys(notes))))
    return [*named_apart(list(tools.values()), others)], instructions


def _following_references(get_mcp_tools: Callable[..., list[BaseTool]], agent: Agent, mcps: list[Any]) -> Any:
    if not any(map(is_reference, mcps)):
        return get_mcp_tools(agent, mcps)
    rest = [stored for stored in mcps if not is_reference(stored)]
    theirs = get_mcp_tools(agent, rest) if rest else []
    own = [tool for tool in agent.tools or () if not isinstance(tool, MCPTool)]
    entries = filter(None, map(entry_of, filter(is_reference, mcps)))
    return [*_tools_of(agent, entries, [*own, *theirs])[0], *theirs]


# CrewAI restores every agent of a checkpoint as a plain Agent, and has no hook between that and its use of `mcps`.
_RESTORED_AGENTS = Patch(Agent, "get_mcp_tools", _following_references)
