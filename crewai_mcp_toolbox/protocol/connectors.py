"""How each kind of target is reached, and how a failure to reach it is told."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import replace

from ..exceptions import (
    STDERR_HEADING,
    MCPConfigError,
    MCPProcessError,
    MCPTimeoutError,
    MCPToolError,
    ProgramNotFoundError,
    StartupTimeoutError,
)
from ..helpers.redaction import secrets_in
from ..process import LaunchError
from ..runtime.deadline import Deadline
from ..runtime.dispatch import ask
from ..settings import Program, ServerSpec
from ..settings.targets import with_env
from ..transports.base import Receiver, Transport
from ..transports.stdio import StdioTransport
from .connection import Connection

_TAIL_LINES, _TAIL_CHARS = 20, 4000


class Connector(ABC):
    kinds: list[str]
    """The transports to try, likeliest first."""

    def __init__(self, spec: ServerSpec) -> None:
        self.spec = spec
        self.redact = spec.redactor()

    async def prepare(self, deadline: Deadline) -> None:
        """Before each start. Raises MCPToolError."""
        return None

    @abstractmethod
    def transport(self, kind: str, receiver: Receiver) -> Transport: ...

    @abstractmethod
    def explain(self, error: Exception, connection: Connection | None) -> MCPToolError:
        """A failed start, as the user is to read it."""

    def stderr_tail(self, connection: Connection | None) -> str:
        child = connection and connection.transport.child
        lines = self.redact(child.stderr).rstrip().splitlines() if child else []
        return "\n".join(lines[-_TAIL_LINES:])[-_TAIL_CHARS:]

    def process_error(
        self, words: str, connection: Connection | None, kind: type[MCPProcessError] = MCPProcessError
    ) -> MCPProcessError:
        child, tail = connection and connection.transport.child, self.stderr_tail(connection)
        message = words + STDERR_HEADING + tail if tail else words
        return kind(message, server=self.spec.name, exit_code=child.exit_code if child else None, stderr_tail=tail)


def connector_for(spec: ServerSpec, cwd: str | None) -> Connector:
    """``cwd`` is the host's directory now, so that a respawn still works after the host has moved."""
    if isinstance(spec.target, Program):
        return _ProgramConnector(spec, replace(spec.target, cwd=spec.target.cwd or cwd))
    from .remote_connector import RemoteConnector

    return RemoteConnector(spec, spec.target)


class _ProgramConnector(Connector):
    def __init__(self, spec: ServerSpec, program: Program) -> None:
        super().__init__(spec)
        self.kinds = ["stdio"]
        self._program = program
        self._env_source = program.env_source

    async def prepare(self, deadline: Deadline) -> None:
        if self._env_source is None:
            return
        name = self.spec.name
        try:
            self._program = with_env(self._program, await asyncio.wait_for(ask(self._env_source), deadline.remaining()))
        except Exception as error:
            why = str(error).removesuffix(".") if isinstance(error, MCPConfigError) else type(error).__name__
            if deadline.remaining() <= 0:
                why = "no answer within worker_startup_timeout"
            words = f"Server {name!r} could not start: its env function failed ({why}). Make it return a dict."
            raise MCPProcessError(words, server=name) from None
        self.redact.learn(secrets_in(self._program.env))
        self.redact.given = dict(self._program.env)

    def transport(self, kind: str, receiver: Receiver) -> Transport:
        return StdioTransport(receiver, self._program, self.spec.config)

    def explain(self, error: Exception, connection: Connection | None) -> MCPToolError:
        name = self.spec.name
        if isinstance(error, MCPTimeoutError):
            limit = self.spec.config.worker_startup_timeout
            words = (
                f"Timed out: server {name!r} did not start within worker_startup_timeout ({limit:g} s). "
                "Check that it is an MCP server on stdio, or raise the limit for a first download."
            )
            return self.process_error(words, connection, StartupTimeoutError)
        if connection is not None and connection.lost is not None:
            words = f"Server {name!r} stopped while starting ({connection.lost}). Check its command and env."
            child = connection.transport.child
            return self.process_error(words + (child.hint if child else ""), connection)
        kind = ProgramNotFoundError if isinstance(error, LaunchError) and error.missing else MCPProcessError
        words = self.redact(str(error) or type(error).__name__).removesuffix(".")
        return self.process_error(f"Server {name!r} could not start: {words}.", connection, kind)
