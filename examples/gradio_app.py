"""A web page for an MCP server: pick a tool, fill in its form, and watch the server's status.

With no server named it runs the calculator. Needs the gradio extra. It listens on loopback only.
"""

import argparse
import base64
import json
import re
import sys
from pathlib import Path
from typing import Any

from crewai_mcp_toolbox import MCPClient, MCPToolError, MCPToolSet, ServerStatus, ToolResult, ToolSpec
from crewai_mcp_toolbox.schema import Parameter, Schema, fit, parameters

try:
    import gradio as gr
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
except ImportError:
    sys.exit("This example needs Gradio. Run `pip install gradio`.")

CALCULATOR = Path(__file__).with_name("calculator_server.py")
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
CSS = """
.gradio-container { max-width: 1100px !important; width: 100%; margin: auto }
.server { border: 1px solid var(--border-color-primary); border-radius: 8px; padding: 10px 14px }
.state { border-radius: 10px; padding: 2px 10px; margin-left: 8px; color: white !important; background: #b45309 }
.state.READY { background: #15803d }
.state.FAILED { background: #b91c1c }
.detail { color: var(--block-label-text-color) !important; white-space: pre-wrap; margin-top: 6px }
.html-container { padding: 0 !important }
.heading { margin-bottom: -5px }
#description { white-space: pre-wrap }
#result textarea { font-family: var(--font-mono) }
"""


def as_text(words: str) -> str:
    """Entities for all punctuation, so that neither the browser nor Gradio's templates act on a server's words."""
    return re.sub(r"[!-/:-@\[-`{-~]", lambda found: f"&#{ord(found[0])};", words)


def status_card(status: ServerStatus) -> str:
    facts = [f"pid {status.pid}"] if status.pid else []
    facts += [] if status.uptime is None else [f"up {status.uptime:.0f} s"]
    facts += [f"calls {status.calls}", f"failed {status.failed_calls}", f"respawns {status.respawns}"]
    details = [" · ".join(facts), *([f"Last error: {status.last_error}"] if status.last_error else [])]
    heading = f'<b>{as_text(status.name)}</b><span class="state {status.state}">{status.state}</span>'
    lines = "".join(f'<div class="detail">{as_text(detail)}</div>' for detail in details)
    return f'<div class="server">{heading}{lines}</div>'


def choices_of(schema: Schema, name: str) -> list[Any]:
    """Every value that the parameter can take, or none if they cannot be listed."""
    values: list[Any] = []
    for shape in schema.shapes.of(schema.shapes.arguments()["properties"][name]):
        if "enum" in shape or shape.get("type") == "boolean":
            values += shape.get("enum", [True, False])
        elif shape.get("type") != "null":
            return []
    return values


def field_for(schema: Schema, parameter: Parameter) -> gr.Dropdown | gr.Textbox:
    facts = [parameter.type, "required" if parameter.required else "optional"]
    facts += [f"default {json.dumps(value)}" for value in parameter.default]
    # Not the field's own `info`, which Gradio reads as Markdown.
    heading = f'<b>{as_text(parameter.name)}</b> <span class="detail">{as_text(" · ".join(facts))}</span>'
    gr.HTML(f"{heading}<div>{as_text(parameter.description)}</div>", elem_classes="heading", padding=False)
    bare = {"label": parameter.name, "show_label": False, "container": False, "interactive": True}
    if values := choices_of(schema, parameter.name):
        options = [(value if isinstance(value, str) else json.dumps(value), json.dumps(value)) for value in values]
        return gr.Dropdown([("(left out)", ""), *options], value="", **bare)
    if parameter.type.startswith(("object", "array", "[")):
        return gr.Textbox(lines=3, placeholder="JSON", **bare)
    return gr.Textbox(max_lines=12, **bare)


def read_form(schema: Schema, entries: tuple[str | None, ...]) -> dict[str, Any]:
    """An empty field is left out, and the schema converts the rest."""
    given = {
        parameter.name: json.loads(entry) if choices_of(schema, parameter.name) else entry
        for parameter, entry in zip(parameters(schema), entries, strict=True)
        if entry
    }
    return fit(schema, given, drop_nulls=False)[0]


def pictures_of(result: ToolResult) -> str:
    return "".join(
        f'<img alt="The tool\'s picture" src="data:{block.mime_type};base64,{base64.b64encode(block.data).decode()}">'
        for block in result.content
        if block.data and block.mime_type in PICTURES
    )


def add_form(client: MCPClient, tool: ToolSpec, result: gr.Textbox, pictures: gr.HTML) -> None:
    schema = Schema(tool.input_schema)
    gr.HTML(as_text(tool.description.strip()), elem_id="description", padding=False)
    fields = [field_for(schema, parameter) for parameter in parameters(schema)]

    def call(*entries: str | None) -> tuple[str, str]:
        try:
            answer = client.call_tool(tool.name, read_form(schema, entries))
        except MCPToolError as error:
            return f"Error: {error}", ""
        return answer.text, pictures_of(answer)

    gr.Button("Call", variant="primary").click(call, fields, [result, pictures], show_progress_on=result)


def add_question_box(toolset: MCPToolSet, model: str) -> None:
    from crewai import LLM, Agent, Crew, Task

    def ask(question: str) -> str:
        if not question.strip():
            return "Type a question first."
        try:
            agent = Agent(
                role="Assistant",
                goal="Answer with the tools",
                backstory="Careful.",
                llm=LLM(model),
                tools=toolset.tools,
                max_retry_limit=0,  # a retry starts the task again, and may repeat its calls
            )
            task = Task(description=question, expected_output="A short answer.", agent=agent)
            return str(Crew(agents=[agent], tasks=[task]).kickoff())
        except Exception as error:  # a provider's message may quote the key
            return f"Error: the model {model} did not answer ({type(error).__name__}). Check its name and API key."

    question = gr.Textbox(label="Question", placeholder=f"Answered by a crew, with {model} and these tools")
    button = gr.Button("Ask")
    gr.on([button.click, question.submit], ask, question, gr.Textbox(label="Answer", lines=2, interactive=False))


def build_page(toolset: MCPToolSet, model: str | None) -> gr.Blocks:
    client = toolset.client

    def statuses() -> str:
        return "".join(map(status_card, client.status()))

    def follow_tools(shown: list[str], chosen: str | None) -> Any:
        names = [tool.name for tool in client.list_tools()]
        if names == shown:
            return gr.skip()
        return names, gr.Dropdown(choices=names, value=chosen if chosen in names else next(iter(names), None))

    def restart() -> str:
        try:
            client.restart()
        except MCPToolError:
            gr.Warning("It did not start. Its status says why.")
        return statuses()

    with gr.Blocks(title="MCP toolbox", analytics_enabled=False) as page:
        gr.Markdown("# MCP toolbox")
        result = gr.Textbox(label="Result", lines=8, max_lines=24, interactive=False, elem_id="result", render=False)
        pictures = gr.HTML(elem_id="pictures", padding=False, render=False)
        with gr.Row():
            with gr.Column():
                # The client, not this list, judges a name: the tools may change while the page is open.
                picker = gr.Dropdown([], label="Tool", interactive=True, allow_custom_value=True)

                @gr.render(inputs=picker, triggers=[picker.change], show_progress="hidden")
                def form(name: str | None) -> None:
                    for tool in client.list_tools():
                        if tool.name == name:
                            add_form(client, tool, result, pictures)

            with gr.Column():
                status = gr.HTML(elem_id="status", padding=False)
                gr.Button("Restart server", size="sm").click(restart, None, status)
                result.render()
                pictures.render()
                if model:
                    add_question_box(toolset, model)
        names, ticks = gr.State([]), [page.load, gr.Timer(1).tick]
        gr.on(ticks, statuses, None, status, show_progress="hidden")
        gr.on(ticks, follow_tools, [names, picker], [names, picker], show_progress="hidden")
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
    where.add_argument("--config", help="a Claude Desktop, Cursor or VS Code file")
    parser.add_argument("--model", help="add a question box, answered by a crew with this model")
    parser.add_argument("--port", type=int, default=7860)
    options = parser.parse_args()
    try:
        toolset = make_toolset(options)
        with toolset.client:  # entering the toolset itself would import CrewAI
            build_page(toolset, options.model).launch(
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


if __name__ == "__main__":
    main()
