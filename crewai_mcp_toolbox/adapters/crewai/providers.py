"""Where the providers behind CrewAI's LLMs differ: their limits, and how each takes a tool and an image."""

import base64
import io
import json
import re
from functools import cache
from typing import Any

from ...helpers.log import alert
from ...layers.paging import PAGE_CHARS
from ..base import MOST_TOOLS, warn_of_count
from ..images import PDF, Illustrator, Image, takes_images
from . import private
from .tool import MCPTool

_MOST_TOOLS = {"anthropic": None, "bedrock": None, "ollama": None, "gemini": 512, "vertex_ai": 512}
_MOST_STRICT_TOOLS = 20  # at Anthropic
_LONGEST_AZURE_DESCRIPTION = 1024
_MOST_PDF_PAGES, _MOST_PDF_BYTES = 20, 4_000_000  # four such files are within every provider's limits for a request
_TAKING_PDFS = re.compile(r"gpt-(4o|4\.1|[5-9])(?!.*(audio|search))|claude-(?!2|3-[hos]|instant)|gemini")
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
    plain["parameters"] = json.loads(tool.shown_parameters)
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


def page_chars(llm: Any) -> int:
    """About a quarter of the model's window, at three characters a token."""
    return int(min(PAGE_CHARS, llm.get_context_window_size() * 3 // 4))


def takes(llm: Any, image: Image) -> bool:
    if image.mime_type == "image/gif" and _provider(llm) in ("gemini", "vertex_ai"):
        return False
    # CrewAI's classes say False of every model that they do not know, so there the name decides.
    unsure = type(llm).__module__.startswith("crewai.") and _provider(llm) != "snowflake"
    return image.is_forced or takes_images(llm.model, bool(llm.supports_multimodal()) or (None if unsure else False))


def takes_pdf(llm: Any, data: bytes) -> bool:
    """Only at the model's own maker. A file that is refused would fail this request and every later one."""
    import pypdf  # here, since most programs never get a PDF

    is_known = type(llm).__module__.startswith("crewai.") and _provider(llm) in ("openai", "anthropic", "gemini")
    if not is_known or not _TAKING_PDFS.search(llm.model) or len(data) > _MOST_PDF_BYTES:
        return False
    try:
        file = pypdf.PdfReader(io.BytesIO(data), strict=True)
        return not file.is_encrypted and 0 < len(file.pages) <= _MOST_PDF_PAGES
    except Exception:  # pypdf raises many kinds for a broken file
        return False


class CrewIllustrator(Illustrator[dict[str, Any]]):
    """CrewAI translates OpenAI's chat format only for Anthropic's images, and LiteLLM does for all."""

    def __init__(self, llm: Any) -> None:
        super().__init__(llm.model, sees=True)  # only what ``takes`` has passed comes here
        self._format = "responses" if private.uses_responses_api(llm) else None if llm.is_litellm else _provider(llm)
        self.needs_bridge |= self._format == "bedrock"  # its roles must alternate, and a result is a user's turn

    def role(self, message: dict[str, Any]) -> str:
        return str(message.get("role"))

    def without_thoughts(self, message: dict[str, Any]) -> dict[str, Any]:
        return message  # CrewAI keeps none in its messages

    def showing(self, images: list[Image]) -> dict[str, Any]:
        return {"role": "user", "content": [block for image in images for block in self._blocks(image)]}

    def saying(self, text: str) -> dict[str, Any]:
        return {"role": "assistant", "content": text}

    def _blocks(self, image: Image) -> list[dict[str, Any]]:
        is_pdf, file = image.mime_type == PDF, {"filename": "result.pdf", "file_data": image.url}
        if self._format == "gemini":
            return [{"text": image.caption}, {"inlineData": {"mimeType": image.mime_type, "data": image.base64}}]
        if self._format == "bedrock":
            kind, source = image.mime_type.removeprefix("image/"), {"bytes": base64.b64decode(image.base64)}
            return [{"text": image.caption}, {"image": {"format": kind, "source": source}}]
        if self._format == "responses":
            block = {"type": "input_file", **file} if is_pdf else {"type": "input_image", "image_url": image.url}
            return [{"type": "input_text", "text": image.caption}, block]
        caption = {"type": "text", "text": image.caption}
        if is_pdf and self._format == "anthropic":
            return [
                caption,
                {"type": "document", "source": {"type": "base64", "media_type": PDF, "data": image.base64}},
            ]
        if is_pdf:
            return [caption, {"type": "file", "file": file}]
        return [caption, {"type": "image_url", "image_url": {"url": image.url}}]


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
