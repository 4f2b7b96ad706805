"""What servers offer and answer, as frozen values that do not depend on the SDK's types."""

import hashlib
import json
from dataclasses import MISSING, dataclass, field, fields
from typing import Any


class Growable:
    """For values that have gained fields: a pickle from before gets their defaults."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        cls: Any = type(self)
        vars(self).update(
            {f.name: f.default_factory() for f in fields(cls) if f.default_factory is not MISSING}, **state
        )


@dataclass(frozen=True)
class ToolSpec(Growable):
    """A tool. ``name`` includes any prefix; the rest is as the server sent it, and ``meta`` is its ``_meta``."""

    name: str
    server: str
    description: str = ""
    input_schema: dict[str, Any] = field(default_factory=dict, hash=False)
    output_schema: dict[str, Any] | None = field(default=None, hash=False)
    annotations: dict[str, Any] = field(default_factory=dict, hash=False)
    title: str | None = None
    meta: dict[str, Any] = field(default_factory=dict, hash=False)


def digest(spec: ToolSpec) -> bytes:
    """Equal for equal definitions. Python's own comparison would take ``true`` for ``1``."""
    return hashlib.sha256(json.dumps(vars(spec), sort_keys=True).encode()).digest()


@dataclass(frozen=True)
class Content:
    """One content block. ``data`` holds decoded binary content and ``raw`` the block as it came."""

    type: str
    text: str | None = None
    data: bytes | None = field(default=None, repr=False)
    mime_type: str | None = None
    uri: str | None = None
    raw: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)


@dataclass(frozen=True)
class ToolResult(Growable):
    """A tool's answer. ``text`` renders every block as text; ``meta`` is the server's ``_meta``."""

    text: str
    content: tuple[Content, ...] = ()
    structured: Any = field(default=None, hash=False)
    meta: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Resource:
    uri: str
    name: str
    server: str
    description: str = ""
    mime_type: str | None = None


@dataclass(frozen=True)
class ResourceTemplate:
    uri_template: str
    name: str
    server: str
    description: str = ""
    mime_type: str | None = None


@dataclass(frozen=True)
class ResourceResult:
    text: str
    content: tuple[Content, ...] = ()


@dataclass(frozen=True)
class PromptArgument:
    name: str
    description: str = ""
    required: bool = False


@dataclass(frozen=True)
class Prompt:
    name: str
    server: str
    description: str = ""
    arguments: tuple[PromptArgument, ...] = ()


@dataclass(frozen=True)
class PromptMessage:
    role: str
    text: str
    content: Content


@dataclass(frozen=True)
class PromptResult:
    text: str
    messages: tuple[PromptMessage, ...] = ()
    description: str = ""
