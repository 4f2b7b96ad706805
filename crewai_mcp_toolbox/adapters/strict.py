"""Turns off strict tool calling on a CrewAI LLM. It imports nothing of CrewAI, but leans on a private method."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..exceptions import MCPConfigError

LLM = TypeVar("LLM")
Tools = list[dict[str, Any]]

_CONVERTER = "_convert_tools_for_interference"


def relax_strict_tools(llm: LLM) -> LLM:
    """Stop this one LLM from marking tools strict, which Anthropic refuses past 20 tools. Returns the LLM."""
    if not hasattr(llm, _CONVERTER) or getattr(llm, "is_litellm", False):
        raise MCPConfigError(
            "relax_strict_tools needs a crewai.LLM with a native provider, such as LLM(model='anthropic/...'); "
            f"got {'one that goes through LiteLLM' if hasattr(llm, _CONVERTER) else type(llm).__name__}."
        )
    vars(llm)[_CONVERTER] = partial(_relaxed, getattr(llm, _CONVERTER))  # in vars(), so that CrewAI's copies keep it
    return llm


def _relaxed(convert: Callable[[Tools], Any], tools: Tools) -> Any:
    # Anthropic's converter reads the flag; OpenAI's sets it anew.
    return [_without_flag(tool) for tool in convert([_without_flag(tool) for tool in tools])]


def _without_flag(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    return {key: _without_flag(value) if key == "function" else value for key, value in tool.items() if key != "strict"}
