"""A web page for an MCP server: pick a tool, fill in its form, and watch the server's status.

With no server named it runs the calculator. Needs the gradio extra. It listens on loopback only.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from crewai_mcp_toolbox import MCPToolError, MCPToolSet, ToolSpec

try:
    import gradio as gr
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
except ImportError:
    sys.exit("This example needs Gradio. Run `pip install gradio`.")

sys.path.insert(0, str(Path(__file__).resolve().parent))  # for a program that imports this file from elsewhere

from web_page.board import Board
from web_page.chat import MODEL_TIMEOUT, a_crew_is_running, add_question_box
from web_page.forms import HIDE_OTHER_FORMS, add_description, add_form
from web_page.markup import status_card

CALCULATOR = Path(__file__).with_name("calculator_server.py")
PARTS = Path(__file__).resolve().with_name("web_page")
CSS = (PARTS / "page.css").read_text(encoding="utf-8")
SCRIPT = (PARTS / "page.js").read_text(encoding="utf-8")


def build_page(toolset: MCPToolSet, model: str | None, model_timeout: float = MODEL_TIMEOUT) -> gr.Blocks:
    client = toolset.client

    def statuses() -> str:
        return "".join(map(status_card, client.status()))

    def follow_tools(shown: list[ToolSpec], chosen: str | None, edition: int) -> Any:
        """Keeps the list up to date, and draws the form anew if its tool has changed."""
        tools = client.list_tools()
        if tools == shown:
            return gr.skip()
        names = [tool.name for tool in tools]
        changed = any(tool.name == chosen and tool not in tools for tool in shown)
        value = chosen if chosen in names else next(iter(names), None)
        return tools, gr.Dropdown(choices=names, value=value), edition + (changed and value == chosen)

    def restart() -> str:
        try:
            client.restart()
        except MCPToolError:
            gr.Warning("It did not start. Its status says why.")
        return statuses()

    def form(name: str | None) -> None:
        if tool := next((tool for tool in client.list_tools() if tool.name == name), None):
            add_form(client, tool, picker, results)
        else:
            add_description(name or "", f"There is no tool {name!r}." if name else "Pick a tool.")

    page = gr.Blocks(title="MCP toolbox", analytics_enabled=False)
    with page:
        gr.Markdown("# MCP toolbox")
        if model:  # first, so that nothing which grows can move it
            add_question_box(toolset, model, model_timeout)
        results, tools, edition = Board("Result", lines=6, max_lines=24), gr.State([]), gr.State(0)
        with gr.Row():
            with gr.Column():
                # The client, not this list, judges a name: the tools may change while the page is open.
                picker = gr.Dropdown([], label="Tool", interactive=True, allow_custom_value=True)
                picker.change(None, picker, js=HIDE_OTHER_FORMS)
                with gr.Column(elem_id="form"):
                    gr.render(picker, [picker.change, edition.change], show_progress="hidden")(form)

            with gr.Column():
                status = gr.HTML(elem_id="status", padding=False)
                gr.Button("Restart server", size="sm", elem_classes="sends").click(restart, None, status)
                results.render(pictures_id="pictures")
        ticks = [page.load, gr.Timer(1).tick]
        gr.on(ticks, statuses, None, status, show_progress="hidden")
        gr.on(ticks, follow_tools, [tools, picker, edition], [tools, picker, edition], show_progress="hidden")
        page.load(None, js=SCRIPT)
    return page


def make_toolset(options: argparse.Namespace) -> MCPToolSet:
    if options.config:
        return MCPToolSet.from_file(options.config)
    if options.server or options.directory:
        return MCPToolSet(options.server, directory_path=options.directory)
    return MCPToolSet(sys.executable, [CALCULATOR])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-s", "--server", help="a command, in quotes, or a URL")
    where.add_argument("--directory", help="serve this directory's files, through npx")
    where.add_argument("--config", help="the config file of Claude, Cursor, VS Code or another host")
    parser.add_argument("--model", help="add a question box, answered by a crew with this model")
    parser.add_argument(
        "--model-timeout", type=float, default=MODEL_TIMEOUT, help="seconds for each reply of the model"
    )
    parser.add_argument("--port", type=int, default=7860)
    options = parser.parse_args()
    if not 0 < options.model_timeout < 1e6:
        parser.error("--model-timeout takes a positive number of seconds")
    try:
        toolset = make_toolset(options)
        with toolset.client:  # entering the toolset itself would import CrewAI
            build_page(toolset, options.model, options.model_timeout).launch(
                server_name="127.0.0.1",
                server_port=options.port,
                share=False,
                ssr_mode=False,
                # Without this, another site could reach the page by pointing its own name at loopback.
                app_kwargs={"middleware": [Middleware(TrustedHostMiddleware, ["127.0.0.1", "localhost"])]},
                theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
                css=CSS,
                footer_links=[],
            )
    except MCPToolError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: cannot serve on port {options.port}; choose another with --port. {error}")
    # The servers have stopped, but Python would wait for CrewAI's threads, and so for the model.
    if a_crew_is_running():
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
