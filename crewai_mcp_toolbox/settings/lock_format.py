"""What a lock file holds. Its models are slow to import, so only reading a lock file imports them."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Tool(_Strict):
    description: str = ""
    title: str | None = None
    inputSchema: dict[str, Any]
    outputSchema: dict[str, Any] | None = None
    annotations: dict[str, Any] = {}
    meta: dict[str, Any] = {}  # only what says whether the model may see the tool


class _Server(_Strict):
    prefix: str
    instructions: str
    capabilities: list[str]
    masked: bool = False  # a secret or a path was taken out, so this cannot stand in for the server's own listing
    tools: dict[str, _Tool]


class LockFile(_Strict):
    """The format. A change to it needs a new version, and a migration from this one."""

    version: int
    servers: dict[str, _Server]
