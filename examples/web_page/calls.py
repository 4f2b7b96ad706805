"""A call that a visitor has made."""

from concurrent.futures import Future
from typing import Any

from crewai_mcp_toolbox import MCPClient, MCPToolError, MCPToolExecutionError, Progress, ToolResult

from .board import Job
from .markup import pictures_of, shorten
from .parameters import as_json


class Call(Job):
    def __init__(self, client: MCPClient, tool: str, arguments: Any) -> None:
        super().__init__(tool, shorten(as_json(arguments), 300))
        self._future: Future[ToolResult] | None = None
        try:
            self._future = client.submit(tool, arguments, on_progress=self._report)
        except MCPToolError as error:
            self.fail(str(error))
        else:
            self._future.add_done_callback(self._settle)

    def cancel(self) -> None:
        if self._future is not None:
            self._future.cancel()

    def _report(self, progress: Progress) -> None:
        self.progress = progress

    def _settle(self, future: Future[ToolResult]) -> None:
        if future.cancelled():
            self.end("CANCELLED", "Cancelled. The tool may have run.")
        elif isinstance(error := future.exception(), MCPToolExecutionError):
            self.end("FAILED", f"Error: {error}", pictures_of(error.result))
        elif error is not None:
            self.fail(str(error))
        else:
            self.end("DONE", text_of(future.result()), pictures_of(future.result()))


def text_of(result: ToolResult) -> str:
    """``result.text``, without the structured data that only repeat an empty file or a picture's base64."""
    is_blank = all(block.type == "text" and not block.text for block in result.content)
    if is_blank and result.structured in (None, {"content": ""}, {"result": ""}):
        return ""
    if result.structured == {"content": [block.raw for block in result.content if block.data]}:
        return result.text.partition('\n{"content"')[0]
    return result.text
