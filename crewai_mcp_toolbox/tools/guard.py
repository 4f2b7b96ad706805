"""Holds a run's servers to a lock file, and says once what it withholds."""

from ..helpers.log import alert
from ..settings.lock_file import Lock, Recorder
from ..supervision import Server
from ..values.events import LockMismatch
from ..values.results import ToolSpec


class Guard:
    def __init__(self, lock: Lock) -> None:
        self._lock = lock
        self._recorders: dict[str, Recorder] = {}
        # By server, what it offered last and how that differed: its tools by name, and its instructions under None.
        self._verdicts: dict[str, dict[str | None, tuple[object, str | None]]] = {}

    def change(self, server: Server, tool: ToolSpec) -> str | None:
        """How the tool differs from the lock file, in words."""
        return self._recorder(server).tool_change(tool, self._lock.get(server.name))

    def withheld(self, server: Server, tools: list[ToolSpec]) -> dict[str | None, str]:
        """The changes, by the tool's name, or under ``None`` for the instructions. Each new one is announced."""
        if server.tools is None:
            return {}
        before, verdicts = self._verdicts.get(server.name, {}), {}
        offers: dict[str | None, ToolSpec | str] = {None: server.instructions, **{tool.name: tool for tool in tools}}
        for name, offer in offers.items():
            known = before.get(name)
            verdicts[name] = known if known and known[0] == offer else (offer, self._judge(server, offer))
        self._verdicts[server.name] = verdicts
        return {name: change for name, (_, change) in verdicts.items() if change}

    def forget(self, server: Server) -> None:
        self._recorders.pop(server.name, None)
        self._verdicts.pop(server.name, None)

    def _recorder(self, server: Server) -> Recorder:
        if server.name not in self._recorders:
            self._recorders[server.name] = Recorder(server.spec, server.redact)
        return self._recorders[server.name]

    def _judge(self, server: Server, offer: ToolSpec | str) -> str | None:
        if isinstance(offer, str):
            change = self._recorder(server).instructions_change(offer, self._lock.get(server.name))
            tool, subject = None, f"Server {server.name!r}"
        else:
            change, tool = self.change(server, offer), server.spec.prefix + offer.name
            subject = f"Tool {tool!r} of server {server.name!r}"
        if change is not None:
            reason = f"{subject} {change}"
            alert(
                "{reason} since the lock file was written. That is withheld: see `crewai-mcp lock --check`",
                reason=reason,
                server=server.name,
            )
            server.emit(LockMismatch(server=server.name, tool=tool, reason=reason))
        return change
