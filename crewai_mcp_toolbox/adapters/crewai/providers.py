"""Where the providers behind CrewAI's LLMs differ: their limits, and how each takes a tool and an image."""

import base64
from functools import cache
from typing import Any

from ...helpers.log import alert
from ...schema import Schema
from ..base import MOST_TOOLS, plain_parameters, warn_of_count
from ..images import Image, takes_images
from . import private
from .tool import MCPTool

_MOST_TOOLS = {"anthropic": None, "bedrock": None, "ollama": None, "gemini": 512, "vertex_ai": 512}
_MOST_STRICT_TOOLS = 20  # at Anthropic
_LONGEST_AZURE_DESCRIPTION = 1024
_ALIASES = {
    "claude": "anthropic",
    "google": "gemini",
    "aws": "bedrock",
    "azure_openai": "azure",
    "ollama_chat": "ollama",
}


def sends_plain(llm: Any, tool: MCPTool) -> bool:
    """Whether the tool's optional properties can stay optional. CrewAI by itself makes every tool strict."""
    if not tool.mcp_strict_schemas and not private.can_send_plain(llm):
        warn_of_fallback()
    return not tool.mcp_strict_schemas and private.can_send_plain(llm)


def definition(llm: Any, tool: MCPTool, crewais: dict[str, Any]) -> dict[str, Any]:
    """What this LLM is to get in place of CrewAI's definition of the tool."""
    function = crewais["function"]
    if not sends_plain(llm, tool):
        return {**crewais, "function": _fitted(llm, function)}
    plain = {key: function[key] for key in ("name", "description")}
    plain["parameters"] = plain_parameters(Schema(tool.mcp_schema))
    return private.PlainTool(type="function", function=_fitted(llm, plain))


def check_count(llm: Any, tools: list[Any]) -> None:
    """Warn, once for each provider, if it will refuse so many tools."""
    provider = _provider(llm)
    limit = _MOST_TOOLS.get(provider, MOST_TOOLS)
    if limit is not None and len(tools) > limit and provider not in _warned:
        _warned.add(provider)
        warn_of_count(len(tools), limit, provider)
    if provider == "anthropic" and sum("strict" in tool["function"] for tool in tools) > _MOST_STRICT_TOOLS:
        _warn_of_strict_count()


_warned: set[str] = set()


def _fitted(llm: Any, function: dict[str, Any]) -> dict[str, Any]:
    """The definition, with what is too much for its description moved to that of its parameters."""
    words = function["description"]
    if _provider(llm) != "azure" or len(words) <= _LONGEST_AZURE_DESCRIPTION:
        return function
    end = words.rfind(" ", 1, _LONGEST_AZURE_DESCRIPTION)
    end = end if end > 0 else _LONGEST_AZURE_DESCRIPTION
    parameters = {**function["parameters"], "description": words[end:].lstrip()}
    return {**function, "description": words[:end], "parameters": parameters}


def takes(llm: Any, image: Image) -> bool:
    if image.mime_type == "image/gif" and _provider(llm) in ("gemini", "vertex_ai"):
        return False
    # CrewAI's classes say False of every model that they do not know, so there the name decides.
    unsure = type(llm).__module__.startswith("crewai.") and _provider(llm) != "snowflake"
    return takes_images(llm.model, bool(llm.supports_multimodal()) or (None if unsure else False))


def image_message(llm: Any, images: list[Image]) -> dict[str, Any]:
    return {"role": "user", "content": [block for image in images for block in _blocks(llm, image)]}


def _blocks(llm: Any, image: Image) -> list[dict[str, Any]]:
    """CrewAI translates OpenAI's chat format only for Anthropic, and LiteLLM does for all."""
    native = None if llm.is_litellm else _provider(llm)
    if native == "gemini":
        return [{"text": image.caption}, {"inlineData": {"mimeType": image.mime_type, "data": image.base64}}]
    if native == "bedrock":
        source = {"bytes": base64.b64decode(image.base64)}
        return [
            {"text": image.caption},
            {"image": {"format": image.mime_type.removeprefix("image/"), "source": source}},
        ]
    if private.uses_responses_api(llm):
        return [{"type": "input_text", "text": image.caption}, {"type": "input_image", "image_url": image.url}]
    return [{"type": "text", "text": image.caption}, {"type": "image_url", "image_url": {"url": image.url}}]


def _provider(llm: Any) -> str:
    prefix, slash, _ = llm.model.partition("/")
    name = str(prefix if llm.is_litellm and slash else llm.provider).lower()
    return _ALIASES.get(name, name)


@cache
def _warn_of_strict_count() -> None:
    alert(
        "Anthropic takes at most {limit} strict tools in one request. Leave strict_schemas off, "
        "or give the model searchable() in their place.",
        limit=_MOST_STRICT_TOOLS,
    )


@cache
def warn_of_fallback() -> None:
    alert(
        "This release or executor of CrewAI lacks what the toolbox needs to follow an agent's run. Tools are sent as "
        "with strict_schemas=True, and a task that starts again may repeat a write. Upgrade crewai-mcp-toolbox."
    )
